package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

func newDoctor(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what berth sees on this machine and what to fix",
		Long: `Doctor checks the drivers, CUDA_VISIBLE_DEVICES against the real cards, NCCL, ONNX
Runtime, the ledger, the PID namespace and this process's limits, and says whether each
GPU counts as idle. Each probe runs in a child process under a time limit, so a hung
driver cannot hang it.

With --test it also runs berth's conformance checks on each device, page moves
included, and measures copy bandwidth and the cost of allocating. That claims 768 MiB
of a GPU for a moment, and passes over a GPU that has no room.

The exit status is 1 if a check failed, and 0 if there were at most warnings. A
machine without a GPU is a healthy machine.`,
		Example: `  berth doctor
  berth doctor --test
  berth doctor --test --device cuda:1 --json`,
		Args: cobra.NoArgs,
	}
	test := cmd.Flags().Bool("test", false, "test and measure the devices")
	only := cmd.Flags().String("device", "", "test only this `DEVICE`, such as 1 or cuda:1; implies --test")
	timeout := new(20 * time.Second)
	cmd.Flags().Var((*durationValue)(timeout), "timeout", "give up on a probe when one of its steps takes this long")
	probe := cmd.Flags().String("probe", "", "")
	cmd.Flags().Lookup("probe").Hidden = true
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *probe != "" {
			return doctor.Serve(*probe)
		}
		selection, err := doctorSelection(*only)
		if *timeout <= 0 {
			err = errors.New("--timeout must be above zero")
		}
		if err != nil {
			return usageError(cmd, err)
		}
		self, err := os.Executable()
		if err != nil {
			return err
		}
		o := doctor.Options{Command: []string{self, "doctor", "--probe"}, Timeout: *timeout}
		report := doctor.Examine(cmd.Context(), o)
		var missing error
		if *test || selection != nil {
			var devices []doctor.Device
			devices, missing = report.Testable(selection)
			for _, d := range devices {
				if isTerminal(a.err) {
					a.notef("testing %s", d.Device)
				}
				report.Tests = append(report.Tests, doctor.TestDevice(cmd.Context(), o, d))
			}
		}
		if *asJSON {
			err = a.printJSON(doctorJSON(report, missing == nil))
		} else {
			err = a.printDoctor(report)
		}
		err = cmp.Or(err, missing)
		if err == nil && report.Count(doctor.Fail) > 0 {
			return exitError{code: 1}
		}
		return err
	}
	return cmd
}

// doctorSelection returns the devices that --device names, or nil if it names none.
func doctorSelection(typed string) (*platform.Selection, error) {
	if typed == "" {
		return nil, nil
	}
	selection, err := platform.Parse(typed)
	if err != nil {
		return nil, fmt.Errorf("--device: %w", err)
	}
	return &selection, nil
}

func (a *app) printDoctor(r *doctor.Report) error {
	err := a.printf("berth %s (%s, %s/%s)\n\n", buildVersion(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	section := func(t text.Table) {
		if len(t.Rows) > 0 {
			err = cmp.Or(err, a.printTable(t), a.printf("\n"))
		}
	}
	section(doctorDevices(r.Devices))
	checks := text.Table{Header: []string{"CHECK", "STATUS", "DETAIL"}}
	addFindings(&checks, r.Findings)
	section(checks)
	for _, t := range r.Tests {
		table := text.Table{Header: []string{"TEST " + t.Device + simulatedMark(t.Simulated), "STATUS", "DETAIL"}}
		addFindings(&table, t.Findings)
		section(table)
	}
	section(doctorSpeeds(r.Tests))
	summary := "Nothing failed"
	if n := r.Count(doctor.Fail); n > 0 {
		summary = text.Count(n, "check") + " failed"
	}
	if n := r.Count(doctor.Warn); n > 0 {
		summary += "; " + text.Count(n, "warning")
	}
	return cmp.Or(err, a.printf("%s.\n", summary))
}

func simulatedMark(simulated bool) string {
	if simulated {
		return " (simulated)"
	}
	return ""
}

func addFindings(t *text.Table, findings []doctor.Finding) {
	for _, f := range findings {
		status := string(f.Status)
		if f.Status == doctor.Fail || f.Status == doctor.Warn {
			status = strings.ToUpper(status)
		}
		t.Add(f.Check, status, strings.ReplaceAll(f.Detail, "\n", "; "))
		if f.Fix != "" {
			t.Add("", "", "fix: "+f.Fix)
		}
	}
}

func doctorDevices(devices []doctor.Device) text.Table {
	t := text.Table{Header: []string{"DEVICE", "SMI", "NAME", "TOTAL", "FREE", "UUID"}, Right: []int{1, 3, 4}}
	for _, d := range devices {
		smi, total, free := "-", "-", "-"
		if d.SMIIndex >= 0 {
			smi = strconv.Itoa(d.SMIIndex)
		}
		if d.Total > 0 {
			total = size.Format(d.Total)
			free = size.Format(d.Free)
		}
		name := deviceName(berth.DeviceInfo{Name: d.Name, Simulated: d.Simulated})
		t.Add(cmp.Or(d.Device, "hidden"), smi, name, total, free, d.UUID)
	}
	return t
}

func doctorSpeeds(tests []doctor.Test) text.Table {
	t := text.Table{
		Header: []string{"SPEED", "WRITE", "READ", "LOCKED WRITE", "LOCKED READ", "COPY", "BERTH ALLOC", "DRIVER ALLOC"},
		Right:  []int{1, 2, 3, 4, 5, 6, 7},
	}
	rate := func(bytesPerSecond float64) string {
		if bytesPerSecond == 0 {
			return "-"
		}
		return size.Format(int64(bytesPerSecond)) + "/s"
	}
	for _, test := range tests {
		if s := test.Speed; s != (doctor.Speed{}) {
			t.Add(test.Device+simulatedMark(test.Simulated), rate(s.Write), rate(s.Read), rate(s.StagedWrite), rate(s.StagedRead),
				rate(s.Copy), fmt.Sprintf("%.0f ns", s.PoolAlloc), fmt.Sprintf("%.0f ns", s.DriverAlloc))
		}
	}
	return t
}

type doctorReportJSON struct {
	OK       bool               `json:"ok"`
	Version  string             `json:"version"`
	Platform string             `json:"platform"`
	Devices  []doctorDeviceJSON `json:"devices"`
	Checks   []doctorCheckJSON  `json:"checks"`
	Tests    []doctorTestJSON   `json:"tests"`
}

type doctorDeviceJSON struct {
	Device    *string `json:"device"`
	Name      string  `json:"name"`
	UUID      string  `json:"uuid"`
	Total     *int64  `json:"total_bytes"`
	Free      *int64  `json:"free_bytes"`
	SMIIndex  *int    `json:"smi_index"`
	Simulated bool    `json:"simulated"`
	Idle      *bool   `json:"idle"`
}

type doctorCheckJSON struct {
	Check  string        `json:"check"`
	Status doctor.Status `json:"status"`
	Detail *string       `json:"detail"`
	Fix    *string       `json:"fix"`
}

type doctorTestJSON struct {
	Device      string            `json:"device"`
	Simulated   bool              `json:"simulated"`
	Checks      []doctorCheckJSON `json:"checks"`
	Write       *float64          `json:"write_bytes_per_second"`
	Read        *float64          `json:"read_bytes_per_second"`
	StagedWrite *float64          `json:"locked_write_bytes_per_second"`
	StagedRead  *float64          `json:"locked_read_bytes_per_second"`
	Copy        *float64          `json:"copy_bytes_per_second"`
	PoolAlloc   *float64          `json:"berth_alloc_ns"`
	DriverAlloc *float64          `json:"driver_alloc_ns"`
}

func doctorJSON(r *doctor.Report, complete bool) doctorReportJSON {
	checks := func(findings []doctor.Finding) []doctorCheckJSON {
		rows := []doctorCheckJSON{}
		for _, f := range findings {
			rows = append(rows, doctorCheckJSON{f.Check, f.Status, nullIfZero(f.Detail), nullIfZero(f.Fix)})
		}
		return rows
	}
	out := doctorReportJSON{
		OK:       complete && r.Count(doctor.Fail) == 0,
		Version:  buildVersion(),
		Platform: runtime.GOOS + "/" + runtime.GOARCH,
		Devices:  []doctorDeviceJSON{},
		Checks:   checks(r.Findings),
	}
	for _, d := range r.Devices {
		row := doctorDeviceJSON{Device: nullIfZero(d.Device), Name: d.Name, UUID: d.UUID, Simulated: d.Simulated, Idle: d.Idle}
		if d.Total > 0 {
			row.Total, row.Free = &d.Total, &d.Free
		}
		if d.SMIIndex >= 0 {
			row.SMIIndex = &d.SMIIndex
		}
		out.Devices = append(out.Devices, row)
	}
	figure := func(v float64) *float64 { return nullIfZero(math.Ceil(v)) }
	for _, t := range r.Tests {
		s := t.Speed
		out.Tests = append(out.Tests, doctorTestJSON{t.Device, t.Simulated, checks(t.Findings), figure(s.Write), figure(s.Read),
			figure(s.StagedWrite), figure(s.StagedRead), figure(s.Copy), figure(s.PoolAlloc), figure(s.DriverAlloc)})
	}
	return out
}
