package run

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/queue/torchenv"
)

// with returns env with each NAME=value in place of any earlier value.
func with(env []string, assignments ...string) []string {
	for _, a := range assignments {
		prefix := a[:strings.IndexByte(a, '=')+1]
		env = append(slices.DeleteFunc(env, func(old string) bool { return strings.HasPrefix(old, prefix) }), a)
	}
	return env
}

// visibility returns the assignments that show a child the given devices and no others.
func visibility(devices []driver.Device, indices bool) ([]string, error) {
	if devices[0].Info().Kind != driver.CUDA {
		return []string{"CUDA_VISIBLE_DEVICES="}, nil
	}
	// The driver's own order is not always known from inside a narrower view.
	byBus := indices && slices.ContainsFunc(devices, func(d driver.Device) bool { return locate(d).Number < 0 })
	names := make([]string, len(devices))
	for i, d := range devices {
		if names[i] = d.Info().UUID; !indices {
			continue
		}
		n := locate(d).Number
		if byBus {
			n = locate(d).BusNumber
		}
		if n < 0 {
			return nil, fmt.Errorf("%s has no number in CUDA_VISIBLE_DEVICES, as is so for a MIG slice; drop --indices, or leave it out with --devices", deviceName(d))
		}
		names[i] = strconv.Itoa(n)
	}
	vars := []string{"CUDA_VISIBLE_DEVICES=" + strings.Join(names, ",")}
	if byBus {
		vars = append(vars, "CUDA_DEVICE_ORDER=PCI_BUS_ID")
	}
	return vars, nil
}

// allocator returns the assignment that carries the options for PyTorch, if any.
// One fraction serves all of a job's GPUs, so it is taken of the largest, whose
// size is total.
func (r *runner) allocator(total int64) []string {
	s := torchenv.Settings{Expandable: r.Expandable}
	if r.Cap && total > 0 {
		s.Claim, s.Total = r.claim.bytes, total
	}
	name, value := s.Assignment(r.allotted.Env.Lookup)
	if name == "" {
		return nil
	}
	return []string{name + "=" + value}
}
