//go:build !berth_static

package metal

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/drivertest"
	"github.com/berth/berth/internal/driver/host"
)

const mib = 1 << 20

func find(t *testing.T, f *fake) driver.Device {
	t.Helper()
	all, err := discover(f.start(t), host.New())
	if err != nil {
		t.Fatal(err)
	}
	return all[0]
}

func conform(t *testing.T, d driver.Device) {
	var skipped []string
	for _, c := range drivertest.Checks() {
		if err := c.Run(d, nil); errors.Is(err, errors.ErrUnsupported) {
			skipped = append(skipped, c.Name)
		} else if err != nil {
			t.Errorf("%s: %v", c.Name, err)
		}
	}
	if got := strings.Join(skipped, ","); got != "strided copy,peer copy,map pages,move pages,events,staging" {
		t.Errorf("skipped %s", got)
	}
}

var realDevices = sync.OnceValues(Devices)

func TestThisMachine(t *testing.T) {
	all, err := realDevices()
	if errors.Is(err, driver.ErrAbsent) {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	conform(t, all[0])
}

func TestConformanceOnAFakeRuntime(t *testing.T) {
	for _, f := range []*fake{{}, {noDefault: true}} {
		d := find(t, f)
		if got, want := d.Info(), (driver.Info{Kind: driver.MPS, Name: "Fake M1", UUID: "METAL-abc", Unified: true}); got != want {
			t.Errorf("got %+v; want %+v", got, want)
		}
		conform(t, d)
		if got := f.alive(); got != "device" {
			t.Errorf("alive at the end: %s", got)
		}
	}
}

func TestUnavailable(t *testing.T) {
	for want, f := range map[string]*fake{
		"offers this process no GPU": {noDefault: true, noDevices: true},
		"refused a buffer":           {answersNil: "newBufferWithBytesNoCopy:length:options:deallocator:"},
		"does not share":             {answersNil: "contents"},
		"no command queue":           {answersNil: "newCommandQueue"},
		"status 5: GPU hang":         {commandFails: true},
		"wrong bytes":                {answersNil: "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:"},
	} {
		all, err := discover(f.start(t), host.New())
		if all != nil || !strings.Contains(fmt.Sprint(err), want) || errors.Is(err, driver.ErrAbsent) != f.noDevices {
			t.Errorf("got %v; want %q", err, want)
		}
		if got := f.alive(); got != "" {
			t.Errorf("%s: alive at the end: %s", want, got)
		}
	}
}

type fixedMemory struct {
	driver.Device
	free int64
}

func (m fixedMemory) Memory() (total, free int64, err error) { return 1 << 40, m.free, nil }

func TestMemoryFigures(t *testing.T) {
	for _, c := range []struct{ allocated, hostFree, want int64 }{
		{10 * mib, 1 << 30, workingSet - 10*mib},
		{10 * mib, 5 * mib, 5 * mib},
		{workingSet + 1, 1 << 30, 0},
	} {
		f := &fake{}
		d := find(t, f).(*device)
		f.allocated, d.host = uintptr(c.allocated), fixedMemory{d.host, c.hostFree}
		if total, free, err := d.Memory(); total != workingSet || free != c.want || err != nil {
			t.Errorf("%+v: %d free of %d, %v", c, free, total, err)
		}
	}
}

func TestLimits(t *testing.T) {
	ctx, err := find(t, &fake{}).Open()
	if err != nil {
		t.Fatal(err)
	}
	defer ctx.Close()
	for _, step := range []struct {
		n    int64
		want string
	}{
		{maxBuffer + 1, "more than the largest buffer, 64.0 MiB"},
		{maxBuffer, ""},
		{maxBuffer, "32.0 MiB left of the working set of 96.0 MiB"},
	} {
		_, err := ctx.Alloc(step.n)
		if step.want == "" && err != nil || step.want != "" && (!errors.Is(err, driver.ErrOutOfMemory) || !strings.Contains(err.Error(), step.want)) {
			t.Errorf("%d bytes: %v; want %q", step.n, err, step.want)
		}
	}
}
