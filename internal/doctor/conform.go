package doctor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/drivertest"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text/size"
)

const (
	testPrefix = "test:"
	// testClaim covers a large context and the test's own blocks.
	testClaim = 768 * size.MiB
)

// testDevice is the probe behind [TestDevice].
func testDevice(r reporter, name string) {
	r.step("finding " + name)
	devices := []driver.Device{platform.Host()}
	var err error
	if name != platform.Name(devices[0]) {
		devices, err = platform.GPUs(platform.Real())
	}
	i := slices.Index(platform.Names(devices), name)
	if i < 0 {
		r.find("open", Fail, fmt.Sprintf("%s has gone: %v", name, err), "")
		return
	}
	release, err := claim(devices[i])
	if err != nil {
		r.find("open", Warn, "not tested, because other jobs need its memory: "+err.Error(), "try again when `berth top` shows room")
		return
	}
	defer release()
	var peer driver.Device
	for _, other := range slices.Concat(devices[i+1:], devices[:i]) {
		if release, err := claim(other); err == nil {
			defer release()
			peer = other
			break
		}
	}
	conform(r, devices[i], peer)
}

// claim keeps a test from running a queued job out of memory. It fails only if
// the device is busy: a broken ledger is another probe's finding.
func claim(d driver.Device) (release func(), err error) {
	if d.Info().Kind != driver.CPU {
		lease, err := ledger.New(ledger.DefaultDir(), nil).TryAcquire(ledger.Request{
			Devices: ledger.Devices(d), Bytes: testClaim, Name: "berth doctor", Parent: os.Getenv(ledger.EnvLease),
		})
		if err == nil {
			return lease.Release, nil
		}
		if errors.Is(err, ledger.ErrBusy) {
			return nil, err
		}
	}
	return func() {}, nil
}

// conform runs every check and, if all pass, measures the device.
func conform(r reporter, d, peer driver.Device) {
	r.step("opening " + platform.Name(d))
	// Keeping both open spares each check the making of a context.
	ctx, err := d.Open()
	if err != nil {
		r.find("open", Fail, err.Error(), "")
		return
	}
	defer r.close(ctx)
	if peer != nil {
		if other, err := peer.Open(); err == nil {
			defer r.close(other)
		} else {
			peer = nil // its own test says why
		}
	}

	var failed error
	check := func(name string, run func() error) {
		r.step("checking " + name)
		switch err := run(); {
		case err == nil:
			r.find(name, OK, "", "")
		case errors.Is(err, errors.ErrUnsupported):
			r.find(name, None, err.Error(), "")
		default:
			failed = err
			r.find(name, Fail, err.Error(), "")
		}
	}
	for _, c := range drivertest.Checks() {
		check(c.Name, func() error { return c.Run(d, peer) })
		// After a fault that sticks, every later check would only repeat it.
		if failed != nil && ctx.Sync() != nil {
			return
		}
	}
	check("pool", func() error { return checkPool(d, ctx) })
	if w, ok := d.(driver.Watcher); ok {
		r.findSelf(w)
	}
	if failed != nil {
		return
	}
	speed, err := measure(r, d, ctx)
	if err != nil {
		r.find("measure", Fail, err.Error(), "")
	}
	r(event{Speed: &speed})
}

// findSelf looks for this process, which has the device open, in the driver's
// list. The ledger learns what a job uses in the same way.
func (r reporter) findSelf(w driver.Watcher) {
	const check = "own process"
	r.step("listing processes")
	all, err := w.Processes()
	i := slices.IndexFunc(all, func(p driver.Process) bool { return p.PID == os.Getpid() })
	switch {
	case err != nil:
		r.find(check, Warn, err.Error()+countsTwice, "")
	case i < 0:
		fix := sharePIDs
		if proc.OnHost() {
			fix = ""
		}
		r.find(check, Warn, "the driver does not list this process by its pid"+countsTwice, fix)
	case all[i].Bytes < 0:
		r.find(check, Warn, "the driver gives no memory figure for this process"+countsTwice, "")
	default:
		r.find(check, OK, "listed with "+size.Format(all[i].Bytes), "")
	}
}

func (r reporter) close(ctx driver.Context) {
	r.step("closing the device")
	if err := ctx.Close(); err != nil {
		r.find("close", Fail, err.Error(), "")
	}
}

// checkPool drives the real allocator. It leaves holes between live blocks and
// then asks for more than any hole holds, which makes the pool move pages.
func checkPool(d driver.Device, ctx driver.Context) (err error) {
	const n, blockSize = 6, 8 * size.MiB
	pool := alloc.New(alloc.Config{Context: ctx, Memory: d.Memory})
	defer func() { err = errors.Join(err, pool.Close()) }()
	if _, ok := ctx.(driver.Mapper); ok {
		if err := pool.SetLimit((n + 1) * blockSize); err != nil {
			return err
		}
	}
	live := map[byte]alloc.Block{}
	add := func(id byte, n int64) error {
		b, err := pool.Alloc(n)
		if err != nil {
			return err
		}
		live[id] = b
		return ctx.Write(b.Addr, bytes.Repeat([]byte{id}, int(n)))
	}
	for id := range byte(n) {
		if err := add(id, blockSize); err != nil {
			return err
		}
	}
	for id := byte(0); id < n; id += 2 {
		pool.Free(live[id])
		delete(live, id)
	}
	if err := add(n, 2*blockSize); err != nil {
		return err
	}
	got := make([]byte, blockSize)
	for id, b := range live {
		if err := ctx.Read(got, b.Addr); err != nil {
			return err
		}
		if bytes.Count(got, []byte{id}) != len(got) {
			return errors.New("a live block changed while the pool reused the memory around it")
		}
		pool.Free(b)
	}
	if err := pool.Trim(); err != nil {
		return err
	}
	if left := pool.Stats().Reserved; left != 0 {
		return fmt.Errorf("the pool still holds %s after emptying its cache", size.Format(left))
	}
	return nil
}
