package ledger

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/size"
)

const (
	MiB = size.MiB
	GiB = size.GiB
)

// A card is a device whose memory and processes a test sets.
type card struct {
	mu    sync.Mutex
	total int64
	used  map[int]int64 // by pid
	quirk string
	load  float64
}

func (c *card) set(pid int, n int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.used[pid] = n; n == 0 {
		delete(c.used, pid)
	}
}

func (c *card) memory() (total, free int64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.quirk == "broken" {
		return 0, 0, errors.New("fell off the bus")
	}
	free = c.total
	for _, n := range c.used {
		free -= n
	}
	return c.total, free, nil
}

func (c *card) processes() (list []driver.Process, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for pid, n := range c.used {
		switch c.quirk {
		case "nopids":
			continue
		case "hostpids":
			pid += 1 << 28 // above any real pid
		case "nobytes":
			n = -1
		}
		list = append(list, driver.Process{PID: pid, Bytes: n, Graphics: c.quirk == "desktop", Server: c.quirk == "server"})
	}
	slices.SortFunc(list, func(a, b driver.Process) int { return a.PID - b.PID })
	return list, nil
}

func newCards(totals ...int64) (cards []*card, devices []Device) {
	for i, total := range totals {
		c := &card{total: total, used: map[int]int64{}}
		cards = append(cards, c)
		devices = append(devices, Device{UUID: fmt.Sprint("GPU-", i), Name: fmt.Sprint("cuda:", i), Memory: c.memory, Processes: c.processes, Load: func() float64 { return c.load }})
	}
	return cards, devices
}

func gpus(totals ...int64) []Device {
	_, devices := newCards(totals...)
	return devices
}

func newLedger(t testing.TB) *Ledger { return New(filepath.Join(t.TempDir(), "ledger"), nil) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func take(t testing.TB, l *Ledger, r Request) *Lease {
	t.Helper()
	lease, err := l.TryAcquire(r)
	check(t, err)
	t.Cleanup(lease.Release)
	return lease
}

func survey(t testing.TB, l *Ledger, devices []Device) Survey {
	t.Helper()
	s, err := l.Survey(devices, 0)
	check(t, err)
	return s
}

func wantAvailable(t testing.TB, l *Ledger, devices []Device, want int64) {
	t.Helper()
	if got := survey(t, l, devices).Devices[0].Available; got != want {
		t.Fatalf("available is %s; want %s", size.Format(got), size.Format(want))
	}
}

// idle starts a process that lives until the test ends or stop is called.
func idle(t testing.TB, inherit ...*os.File) (pid int, stop func()) {
	t.Helper()
	cmd := exec.Command("cat")
	cmd.ExtraFiles = inherit
	_, err := cmd.StdinPipe()
	check(t, err)
	check(t, cmd.Start())
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	t.Cleanup(stop)
	return cmd.Process.Pid, stop
}

type outcome struct {
	lease *Lease
	err   error
}

// enqueue returns once the request is in line.
func enqueue(ctx context.Context, t testing.TB, l *Ledger, r Request) <-chan outcome {
	t.Helper()
	inLine, done := make(chan struct{}), make(chan outcome, 1)
	joined := sync.OnceFunc(func() { close(inLine) })
	r.Waiting = func(Status) { joined() }
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		lease, err := l.Acquire(ctx, r)
		done <- outcome{lease, err}
	})
	select {
	case <-inLine:
	case o := <-done:
		t.Fatalf("the request did not wait: %+v", o)
	}
	return done
}

func await[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(time.Minute):
		t.Fatal("gave up waiting")
		panic("unreachable")
	}
}

// files lists what is in the ledger, but for folders and the record of past use.
func files(t testing.TB, l *Ledger) (names []string) {
	t.Helper()
	check(t, filepath.WalkDir(l.path, func(path string, d os.DirEntry, err error) error {
		if err == nil && !d.IsDir() && d.Name()[0] != kindUsage {
			names = append(names, path)
		}
		return err
	}))
	return names
}
