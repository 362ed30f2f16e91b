package drivertest

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
	"github.com/berth/berth/internal/driver/virtual"
)

// outcome runs the suite and returns the checks that were skipped and that failed.
func outcome(t *testing.T, d, peer driver.Device) (skipped, failed []string) {
	for _, c := range Checks() {
		if err := c.Run(d, peer); errors.Is(err, errors.ErrUnsupported) {
			skipped = append(skipped, c.Name)
		} else if err != nil {
			t.Logf("%s: %v", c.Name, err)
			failed = append(failed, c.Name)
		}
	}
	return skipped, failed
}

func TestHost(t *testing.T) {
	skipped, failed := outcome(t, host.New(), nil)
	if failed != nil || strings.Join(skipped, ",") != "strided copy,peer copy,events,staging" {
		t.Errorf("skipped %q and failed %q", skipped, failed)
	}
}

func TestVirtual(t *testing.T) {
	d, peer := virtual.New(0, 64*mib), virtual.New(1, 64*mib)
	skipped, failed := outcome(t, d, peer)
	if failed != nil || strings.Join(skipped, ",") != "host view" {
		t.Errorf("skipped %q and failed %q", skipped, failed)
	}
	if d.Usage() != (virtual.Usage{}) || peer.Usage() != (virtual.Usage{}) {
		t.Errorf("left %+v and %+v", d.Usage(), peer.Usage())
	}
}

// faulty is a device whose contexts are wrapped.
type faulty struct {
	driver.Device
	wrap func(full) driver.Context
}

type full interface {
	driver.Context
	driver.Mapper
	driver.Stager
	driver.Zeroer
}

func (f faulty) Open() (driver.Context, error) {
	ctx, err := f.Device.Open()
	return f.wrap(ctx.(full)), err
}

type (
	shortZero  struct{ full }
	earlyEvent struct{ full }
	wideUnmap  struct{ full }
)

func (c shortZero) Zero(a driver.Addr, n int64) error { return c.full.Zero(a, n&^3) }
func (earlyEvent) Wait(driver.Event) error            { return nil }
func (c wideUnmap) Unmap(a driver.Addr, n int64) error {
	_ = c.Zero(a+driver.Addr(n), 16)
	return c.full.Unmap(a, n)
}

func TestSuiteCatchesFaults(t *testing.T) {
	for want, wrap := range map[string]func(full) driver.Context{
		"zero":       func(c full) driver.Context { return shortZero{c} },
		"staging":    func(c full) driver.Context { return earlyEvent{c} },
		"move pages": func(c full) driver.Context { return wideUnmap{c} },
	} {
		c := Checks()[slices.IndexFunc(Checks(), func(c Check) bool { return c.Name == want })]
		if err := c.Run(faulty{virtual.New(0, 64*mib), wrap}, nil); err == nil || !strings.Contains(err.Error(), "should be") {
			t.Errorf("%s on a device that breaks it: %v", want, err)
		}
	}
}
