package cuda

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/drivertest"
	"github.com/berth/berth/internal/testenv"
)

// hardwareVariable makes TestOnHardware use the machine's own driver. The hardware kit sets it.
const hardwareVariable = "BERTH_TEST_HARDWARE"

// TestOnHardware holds what must be true of any driver, real or simulated.
func TestOnHardware(t *testing.T) {
	if os.Getenv(hardwareVariable) == "" && !simulate(t, "CUDASIM_QUIRKS=nopeer") {
		return
	}
	all := devices(t)
	first, last := all[0], all[len(all)-1]
	// Keeping these open spares each test the making of a context.
	contexts := []driver.Context{open(t, first), open(t, last)}
	var peer driver.Device
	if last != first {
		peer = last
	}
	for _, c := range drivertest.Checks() {
		t.Run(c.Name, func(t *testing.T) {
			err := c.Run(first, peer)
			if errors.Is(err, errors.ErrUnsupported) {
				t.Skip(err)
			}
			check(t, err)
		})
	}
	t.Run("goroutines on two devices", func(t *testing.T) { testGoroutines(t, contexts) })
	t.Run("the caller's context and stream", func(t *testing.T) { testCallersStream(t, contexts[0], contexts[1]) })
	t.Run("NVML and CUDA agree", func(t *testing.T) {
		for _, d := range all {
			d.(driver.Disconnecter).Disconnect()
			total, _, err := d.Memory()
			check(t, err)
			// CUDA leaves out what the driver keeps.
			if info := d.Info(); !info.Unified && (info.Physical > total || info.Physical < total*9/10) {
				t.Errorf("%s has %d bytes by CUDA and %d by NVML", info.UUID, info.Physical, total)
			}
			if d.(*device).card == nil && thisMachine().nvmlErr == nil {
				t.Errorf("NVML does not know %s", d.Info().UUID)
			}
		}
	})
}

// The simulator refuses a fill unless the right device's context is current.
func testGoroutines(t *testing.T, contexts []driver.Context) {
	rounds := 25
	if testenv.Long() {
		rounds = 2500
	}
	var wg sync.WaitGroup
	for g := range 32 {
		wg.Go(func() {
			for i := range rounds {
				ctx, got := contexts[(g+i)%2], make([]byte, 2)
				a, err := ctx.Alloc(2)
				runtime.Gosched()
				err = errors.Join(err, ctx.Write(a, []byte{byte(g), 9}), ctx.(driver.Zeroer).Zero(a+1, 1), ctx.Read(got, a), ctx.Free(a))
				if err != nil || got[0] != byte(g) || got[1] != 0 {
					t.Errorf("read %v: %v", got, err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func unwrap(ctx driver.Context) *gpuContext {
	if m, ok := ctx.(mapper); ok {
		return m.gpuContext
	}
	return ctx.(*gpuContext)
}

// The caller's context stays current, and an event is pending until the stream's work has run.
func testCallersStream(t *testing.T, berths, callers driver.Context) {
	ctx, own := unwrap(berths), unwrap(callers)
	a := testenv.Must(ctx.Alloc(mib))
	var stream, current uintptr
	check(t, ctx.within(func() error {
		return errors.Join(ctx.lib.call("cuStreamCreate", uintptr(unsafe.Pointer(&stream)), streamNonBlocking),
			ctx.lib.call("cuMemsetD8Async", uintptr(a), 7, mib, stream))
	}))
	check(t, own.within(func() error {
		e := testenv.Must(ctx.Record(driver.Stream(stream)))
		// A real card may have finished by now. The simulator never has.
		if done, err := ctx.Done(e); (done && ctx.dev.info.Simulated) || err != nil {
			t.Errorf("Done = %v, %v with work queued", done, err)
		}
		check(t, ctx.Wait(e))
		return ctx.lib.call("cuCtxGetCurrent", uintptr(unsafe.Pointer(&current)))
	}))
	if current != own.handle {
		t.Error("the caller's context is no longer current")
	}
	got := []byte{0}
	if check(t, ctx.Read(got, a+mib-1)); got[0] != 7 {
		t.Errorf("read %d after the wait; want 7", got[0])
	}
}
