package cuda

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/drivertest"
)

func TestConformance(t *testing.T) {
	for name, env := range map[string]string{
		"plain":    "CUDASIM_QUIRKS=",
		"novmm":    "CUDASIM_QUIRKS=novmm",
		"nopeer":   "CUDASIM_QUIRKS=nopeer",
		"unified":  "CUDASIM_QUIRKS=unified",
		"wsl":      "CUDASIM_QUIRKS=wsl",
		"wddm":     "CUDASIM_QUIRKS=wddm",
		"hostpids": "CUDASIM_QUIRKS=hostpids",
		"nopids":   "CUDASIM_QUIRKS=nopids",
		"mig":      "CUDASIM_DEVICES=80GiB:20GiB+40GiB",
		"nonvml":   "CUDASIM_FAIL=nvmlInit:1+:LIB_RM_VERSION_MISMATCH",
	} {
		t.Run(name, func(t *testing.T) {
			if !simulate(t, env) {
				return
			}
			all := devices(t)
			for _, c := range drivertest.Checks() {
				skips := c.Name == "host view" || name == "novmm" && strings.HasSuffix(c.Name, " pages")
				if err := c.Run(all[1], all[0]); skips != errors.Is(err, errors.ErrUnsupported) || !skips && err != nil {
					t.Errorf("%s: %v", c.Name, err)
				}
				checkNoLeak(t)
			}
		})
	}
}

// A failure must surface with its cause, and leave nothing behind once the
// context is closed. The counts put it in the middle of a series.
func TestInjectedFailure(t *testing.T) {
	for _, c := range []struct{ check, call string }{
		{"round trip", "cuDevicePrimaryCtxRetain:1"},
		{"round trip", "cuCtxPushCurrent:3"},
		{"round trip", "cuMemAlloc:2"},
		{"round trip", "cuMemFree:1"},
		{"round trip", "cuMemcpyHtoD:2"},
		{"round trip", "cuMemcpyDtoH:2"},
		{"zero", "cuMemsetD8:1"},
		{"copy", "cuMemcpyDtoD:1"},
		{"peer copy", "cuMemcpyPeerAsync:2"},
		{"map pages", "cuMemGetAllocationGranularity:2"},
		{"map pages", "cuMemAddressReserve:1"},
		{"map pages", "cuMemCreate:2"},
		{"map pages", "cuStreamSynchronize:1"},
		{"map pages", "cuMemRelease:2"},
		{"move pages", "cuMemMap:3"},
		{"move pages", "cuMemSetAccess:2"},
		{"move pages", "cuMemUnmap:1"},
		{"move pages", "cuMemAddressFree:1"},
		{"events", "cuEventCreate:2"},
		{"events", "cuEventQuery:1"},
		{"events", "cuEventDestroy:1"},
		{"staging", "cuMemHostAlloc:2"},
		{"staging", "cuStreamCreate:1"},
		{"staging", "cuEventRecord:2"},
		{"staging", "cuEventSynchronize:1"},
		{"staging", "cuMemcpyDtoHAsync:2"},
		{"close", "cuCtxSynchronize:1"},
	} {
		t.Run(c.call, func(t *testing.T) {
			if !simulate(t, "CUDASIM_FAIL="+c.call+":OPERATING_SYSTEM") {
				return
			}
			all := devices(t)
			// Another library keeps the primary context alive, so releasing it frees nothing.
			var other driver.Context
			if !strings.HasPrefix(c.call, "cuDevicePrimaryCtx") {
				other = open(t, all[0])
			}
			var err error
			for _, check := range drivertest.Checks() {
				if check.Name == c.check {
					err = check.Run(all[0], all[1])
				}
			}
			symbol, _, _ := strings.Cut(c.call, ":")
			if text := fmt.Sprint(err); !strings.Contains(text, symbol) || !strings.Contains(text, "CUDA_ERROR_OPERATING_SYSTEM") {
				t.Errorf("got %v; want the injected failure", err)
			}
			for what, n := range readReport(t).Live {
				if n != 0 && (what != "contexts" || other == nil) {
					t.Errorf("leaked %d %s", n, what)
				}
			}
		})
	}
}

func TestFailedMapCanBeRepeated(t *testing.T) {
	if !simulate(t, "CUDASIM_FAIL=cuMemMap:3:OUT_OF_MEMORY,cuMemSetAccess:1:OUT_OF_MEMORY") {
		return
	}
	ctx := open(t, devices(t)[0])
	m := ctx.(driver.Mapper)
	a, err := m.Reserve(6 * mib)
	check(t, err)
	pages := make([]driver.Page, 3)
	for i := range pages {
		pages[i], err = m.NewPage(2 * mib)
		check(t, err)
	}
	for range 2 {
		if err := m.Map(a, pages); !errors.Is(err, driver.ErrOutOfMemory) {
			t.Fatalf("got %v; want out of memory", err)
		}
		if n := readReport(t).Live["mapped_bytes"]; n != 0 {
			t.Fatalf("a failed Map left %d bytes mapped", n)
		}
	}
	check(t, m.Map(a, pages))
	check(t, ctx.Write(a, make([]byte, 6*mib)))
	if m.Unmap(a, 3*mib) == nil {
		t.Error("unmapping half a page succeeded")
	}
}

func TestStickyFaultSaysToRestart(t *testing.T) {
	if !simulate(t, "CUDASIM_FAIL=cuMemAlloc:2:ILLEGAL_ADDRESS") {
		return
	}
	ctx := open(t, devices(t)[0])
	a, err := ctx.Alloc(mib)
	check(t, err)
	_, err = ctx.Alloc(mib)
	for _, err := range []error{err, ctx.Write(a, []byte{1}), ctx.Close()} {
		if text := fmt.Sprint(err); !strings.HasPrefix(text, "cuda:0: ") || !strings.Contains(text, "until the process restarts") {
			t.Errorf("got %v", err)
		}
	}
	checkNoLeak(t)
	if _, err := ctx.Alloc(1); !errors.Is(err, errClosed) {
		t.Errorf("after Close: %v", err)
	}
}

func TestPeerAccessIsEnabledOnce(t *testing.T) {
	for quirk, want := range map[string]int{"none": 2, "nopeer": 0} {
		t.Run(quirk, func(t *testing.T) {
			if !simulate(t, "CUDASIM_QUIRKS="+quirk) {
				return
			}
			all := devices(t)
			from, to := open(t, all[0]), open(t, all[1])
			m := from.(driver.Mapper)
			src, err := m.Reserve(2 * mib)
			check(t, err)
			page, err := m.NewPage(2 * mib)
			check(t, err)
			check(t, m.Map(src, []driver.Page{page}))
			dst, err := to.Alloc(mib)
			check(t, err)
			for range 3 {
				check(t, to.(driver.Copier).Copy(dst, from, src, mib))
			}
			if got := readReport(t).Calls["cuCtxEnablePeerAccess"]; got != want {
				t.Errorf("enabled %d times; want %d", got, want)
			}
			if want > 0 { // the peer reaches a page that was mapped before they met
				check(t, to.(driver.Zeroer).Zero(src, mib))
			}
		})
	}
}
