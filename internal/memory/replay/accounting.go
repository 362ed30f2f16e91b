package replay

import (
	"errors"
	"math"

	"github.com/berth/berth/internal/driver"
)

// granularity is CUDA's, for pages and for plain allocations.
const granularity = 2 << 20

// An accountant is a device that counts bytes and has no memory behind its
// addresses. Only its one pool calls it, under the pool's lock.
type accountant struct {
	capacity, used int64
	leastRefused   int64 // the least capacity at which a refused call would have passed
	next           driver.Addr
	segments       map[driver.Addr]int64
}

func newAccountant(capacity int64) *accountant {
	if capacity == 0 {
		capacity = math.MaxInt64 / 2
	}
	return &accountant{capacity: capacity, leastRefused: math.MaxInt64, next: 1 << 40, segments: map[driver.Addr]int64{}}
}

func roundUp(n int64) int64 { return (n + granularity - 1) / granularity * granularity }

func (a *accountant) memory() (total, free int64, err error) {
	return a.capacity, a.capacity - a.used, nil
}

func (a *accountant) take(n int64) error {
	if n > a.capacity-a.used {
		a.leastRefused = min(a.leastRefused, a.used+n)
		return driver.ErrOutOfMemory
	}
	a.used += n
	return nil
}

func (a *accountant) Reserve(n int64) (driver.Addr, error) {
	if a.next > math.MaxInt64/2 {
		return 0, driver.ErrOutOfMemory
	}
	addr := a.next
	a.next += driver.Addr(n)
	return addr, nil
}

func (a *accountant) Alloc(n int64) (driver.Addr, error) {
	n = roundUp(n)
	addr, err := a.Reserve(n)
	if err == nil {
		err = a.take(n)
	}
	if err != nil {
		return 0, err
	}
	a.segments[addr] = n
	return addr, nil
}

func (a *accountant) Free(addr driver.Addr) error {
	a.used -= a.segments[addr]
	delete(a.segments, addr)
	return nil
}

func (a *accountant) NewPage(n int64) (driver.Page, error) {
	return driver.Page{Size: n}, a.take(n)
}

func (a *accountant) FreePage(p driver.Page) error {
	a.used -= p.Size
	return nil
}

func (*accountant) Granularity() int64                   { return granularity }
func (*accountant) Unreserve(driver.Addr) error          { return nil }
func (*accountant) Map(driver.Addr, []driver.Page) error { return nil }
func (*accountant) Unmap(driver.Addr, int64) error       { return nil }
func (*accountant) Write(driver.Addr, []byte) error      { return errors.ErrUnsupported }
func (*accountant) Read([]byte, driver.Addr) error       { return errors.ErrUnsupported }
func (*accountant) Sync() error                          { return nil }
func (*accountant) Close() error                         { return nil }
