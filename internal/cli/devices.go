package cli

import (
	"github.com/spf13/cobra"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
)

type deviceJSON struct {
	Device    berth.Device `json:"device"`
	Name      string       `json:"name"`
	UUID      string       `json:"uuid"`
	Total     *berth.Size  `json:"total_bytes"`
	Free      *berth.Size  `json:"free_bytes"`
	Simulated bool         `json:"simulated"`
	Unified   bool         `json:"unified"`
}

func newDevices(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List the devices that this process may use",
		Long: `List the GPUs that this process may use, numbered as PyTorch would number them, and
the CPU. A star marks the default. It opens no context, so it takes no GPU memory.`,
		Example: "  berth devices\n  berth devices --json | jq -r .default",
		Args:    cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		return a.withManager(func(m *berth.Manager) error { return a.listDevices(m, *asJSON) })
	}
	return cmd
}

func (a *app) listDevices(m *berth.Manager, asJSON bool) error {
	var rows []deviceJSON
	best := m.Select()
	table := text.Table{Header: []string{"DEVICE", "NAME", "TOTAL", "FREE", "UUID"}, Right: []int{2, 3}}
	for _, d := range m.Devices() {
		h, err := m.Handle(d)
		if err != nil {
			return err
		}
		info := h.Info()
		row := deviceJSON{Device: d, Name: info.Name, UUID: info.UUID, Simulated: info.Simulated, Unified: info.Unified}
		name := d.String()
		total, free := "-", "-"
		if mem, err := h.Memory(); err != nil {
			a.notef("%v", err)
		} else {
			row.Total, row.Free = &mem.Total, &mem.Free
			total = mem.Total.String()
			free = mem.Free.String()
		}
		if d == best {
			name += " *"
		}
		rows = append(rows, row)
		table.Add(name, deviceName(info), total, free, info.UUID)
	}
	if asJSON {
		return a.printJSON(map[string]any{"default": best, "devices": rows})
	}
	return a.printTable(table)
}
