package cuda

// Most drivers refuse memory that they do not have. With unified memory the machine
// freezes instead, and under WSL the memory spills to the host and the work crawls. On
// those devices every growth is first held against what is free.

import (
	"fmt"
	"sync"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
	"github.com/berth/berth/internal/text/size"
)

// A tally counts what all the contexts of this process hold of one device.
type tally struct {
	growing sync.Mutex // held from a check until its memory is taken; before mu

	mu       sync.Mutex
	held     int64
	mostFree int64 // the highest reading of the host since nothing was held
}

func (t *tally) add(n int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.held += n
}

// hostMemory returns the figures of a device whose memory is the host's. A cgroup is not
// charged for what CUDA takes, so its free figure does not fall, and what is held must come
// off it. The machine's own figure does fall, and must not lose the same bytes twice.
func (t *tally) hostMemory() (total, free int64, err error) {
	total, free, err = host.Shared().Memory()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held == 0 || free > t.mostFree {
		t.mostFree = free
	}
	return total, max(0, min(free, t.mostFree-t.held)), err
}

// grow runs take, which gets n bytes from the driver, unless they are not free.
func (d *device) grow(n int64, take func() error) error {
	if !d.info.Overcommits {
		return take()
	}
	d.tally.growing.Lock()
	defer d.tally.growing.Unlock()
	_, free, err := d.memory()
	if err != nil {
		return fmt.Errorf("cannot tell whether %s is free: %w", size.Format(n), err)
	}
	if n > free {
		return fmt.Errorf("%s is more than the %s free: %w", size.Format(n), size.Format(free), driver.ErrOutOfMemory)
	}
	if err := take(); err != nil {
		return err
	}
	d.tally.add(n)
	return nil
}

// shrunk notes that n bytes have gone back to the driver.
func (d *device) shrunk(n int64) {
	if d.info.Overcommits {
		d.tally.add(-n)
	}
}
