package host

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/testenv"
)

func TestUnmapReturnsRAM(t *testing.T) {
	c := open(t, New())
	a := testenv.Must(c.Reserve(2 * hugePage))
	if err := c.Map(a, []driver.Page{testenv.Must(c.NewPage(hugePage)), testenv.Must(c.NewPage(hugePage))}); err != nil {
		t.Fatal(err)
	}
	view := c.Bytes(a, 2*hugePage)
	view[0], view[hugePage] = 1, 2
	if err := c.Unmap(a, hugePage); err != nil {
		t.Fatal(err)
	}
	// Only a page that the kernel has dropped reads as zero.
	if view[0] != 0 || view[hugePage] != 2 {
		t.Error("exactly the first page should have gone")
	}
}

func TestUnderAddressLimit(t *testing.T) {
	if !testenv.InChild(t) {
		return
	}
	// The race detector has mapped terabytes, so the limit goes on top of what is there.
	var used uint64
	_, after, _ := strings.Cut(string(testenv.Must(os.ReadFile("/proc/self/status"))), "VmSize:")
	testenv.Must(fmt.Sscan(after, &used))
	limit := used<<10 + 4<<30
	if err := unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
		t.Fatal(err)
	}
	c := open(t, New())
	for _, n := range []int64{8 << 30, int64(limit) / 2} {
		if _, err := c.Reserve(n); !errors.Is(err, driver.ErrOutOfMemory) {
			t.Errorf("reserving %d bytes: %v", n, err)
		}
	}
	// Far more in turn than the limit allows at once.
	for range 200 {
		if err := c.Free(testenv.Must(c.Alloc(64 * mib))); err != nil {
			t.Fatal(err)
		}
	}
}

func TestUntouchedMemoryCountsAsUsed(t *testing.T) {
	free := int64(100 * mib)
	d := &device{newRoom(func() (int64, int64, error) { return 1024 * mib, free, nil })}
	wantFree := func(want int64) {
		t.Helper()
		if _, got, err := d.Memory(); got != want || err != nil {
			t.Fatalf("%d MiB are free (%v); want %d", got/mib, err, want/mib)
		}
	}
	first, second := open(t, d), open(t, d)
	a := testenv.Must(first.Alloc(60 * mib))
	wantFree(40 * mib)
	if _, err := second.Alloc(60 * mib); !errors.Is(err, driver.ErrOutOfMemory) {
		t.Fatalf("a second untouched block passed the free memory: %v", err)
	}

	// Touched memory is in the kernel's figure, and must not count twice.
	clear(first.Bytes(a, 20*mib))
	free -= 20 * mib
	wantFree(40 * mib)

	if err := first.Free(a); err != nil {
		t.Fatal(err)
	}
	free += 20 * mib
	wantFree(100 * mib)
}
