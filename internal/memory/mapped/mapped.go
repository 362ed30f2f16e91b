// Package mapped maps files into memory, and makes it safe to touch them.
//
// The pages of a mapping are the file's own. If another program rewrites the file
// they change, and if it cuts the file, touching them raises SIGBUS. So code that
// is about to touch memory which may be a mapping runs under [Guard]. That asks the
// mapping's [Checker] first, and turns a fault that still happens into an error.
//
// As with the host's own memory, a slice that is kept past its borrow must not
// fault. So a range of addresses is never unmapped: its last user puts untouched
// anonymous pages in the file's place, and leaves the range for a later mapping.
package mapped

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Checker knows whether a mapping still holds what its file held.
type Checker interface {
	// Check is called before and after n bytes at an offset are touched. It may read
	// data, which is the whole mapping.
	Check(data []byte, offset, n int64) error
	// Close is called when the mapping has no user left.
	Close() error
}

// A Mapping is a whole file in memory, copy-on-write.
type Mapping struct {
	addresses
	size    int64 // of the file
	checker Checker
	users   atomic.Int64
}

type addresses struct {
	start  unsafe.Pointer
	length int64
}

var registry struct {
	sync.RWMutex
	live  []*Mapping  // by rising address
	spare []addresses // by rising length
}

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	private   = unix.MAP_PRIVATE | unix.MAP_NORESERVE
)

// Map maps the first size bytes of a file. The Mapping has one user, and closes
// checker after the last.
func Map(file syscall.Conn, size int64, checker Checker) (*Mapping, error) {
	conn, err := file.SyscallConn()
	if err != nil {
		return nil, err
	}
	m := &Mapping{addresses: takeSpare(size), size: size, checker: checker}
	flags := private
	if m.start != nil {
		flags |= unix.MAP_FIXED
	}
	var mapErr error
	err = conn.Control(func(fd uintptr) {
		m.start, mapErr = unix.MmapPtr(int(fd), 0, m.start, uintptr(size), readWrite, flags)
	})
	if err = errors.Join(err, mapErr); err != nil {
		// A failed mmap may have left a hole, so the range is not used again.
		return nil, fmt.Errorf("cannot map the file, so read it instead: %w", err)
	}
	m.users.Store(1)
	registry.Lock()
	defer registry.Unlock()
	i, _ := searchLocked(m.Addr())
	registry.live = slices.Insert(registry.live, i, m)
	return m, nil
}

// takeSpare returns the shortest spare range of n bytes or more, or a nil start.
func takeSpare(n int64) addresses {
	registry.Lock()
	defer registry.Unlock()
	i := slices.IndexFunc(registry.spare, func(a addresses) bool { return a.length >= n })
	if i < 0 {
		return addresses{length: n}
	}
	a := registry.spare[i]
	registry.spare = slices.Delete(registry.spare, i, i+1)
	return a
}

// Addr returns the address of the file's first byte.
func (m *Mapping) Addr() uintptr { return uintptr(m.start) }

// Retain adds a user.
func (m *Mapping) Retain() { m.users.Add(1) }

// Release removes a user. After the last, the addresses no longer show the file.
func (m *Mapping) Release() {
	if m.users.Add(-1) > 0 {
		return
	}
	_ = m.checker.Close() // it has only read
	_, err := unix.MmapPtr(-1, 0, m.start, uintptr(m.size), readWrite, private|unix.MAP_ANON|unix.MAP_FIXED)

	registry.Lock()
	defer registry.Unlock()
	registry.live = slices.DeleteFunc(registry.live, func(other *Mapping) bool { return other == m })
	if err == nil {
		i, _ := slices.BinarySearchFunc(registry.spare, m.length, func(a addresses, n int64) int { return cmp.Compare(a.length, n) })
		registry.spare = slices.Insert(registry.spare, i, m.addresses)
	}
}

// searchLocked returns the place in registry.live of the mapping that holds addr,
// or where one would go.
func searchLocked(addr uintptr) (int, bool) {
	return slices.BinarySearchFunc(registry.live, addr, func(m *Mapping, addr uintptr) int {
		if addr >= m.Addr() && addr < m.Addr()+uintptr(m.size) {
			return 0
		}
		return cmp.Compare(m.Addr(), addr)
	})
}

// find returns the mapping that holds addr, or nil.
func find(addr uintptr) *Mapping {
	registry.RLock()
	defer registry.RUnlock()
	if i, ok := searchLocked(addr); ok {
		return registry.live[i]
	}
	return nil
}

func (m *Mapping) check(addr uintptr, n int64) error {
	return m.checker.Check(unsafe.Slice((*byte)(m.start), m.size), int64(addr-m.Addr()), n)
}
