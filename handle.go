package berth

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/brief"
	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/queue/ledger"
)

// A Handle is one device of a Manager, with the same methods for every kind. It is an
// [Allocator] whose tensors the caller frees. It comes from [Manager.Handle] and needs no
// closing; a nil or zero Handle counts as that of a closed Manager.
type Handle struct {
	m      *Manager
	dev    driver.Device
	shared ledger.Device // dev, as the ledger knows it
	device Device
	info   DeviceInfo

	opening sync.Mutex // guards the opening of the device, and fixedSegments
	opened  atomic.Pointer[openDevice]
	limit   atomic.Int64
	// fixedSegments is a setting made before the device was opened.
	fixedSegments bool

	placing sync.Mutex // makes a look for room and the allocations after it one step

	ooms, leaks, overdrafts atomic.Int64

	mu      brief.Mutex // innermost: nothing is locked or called under it
	present storageList
	spilled storageList
	users   int // storages, calls in progress, and the Manager itself until Close
	lastID  uint64
	closed  bool
}

func newHandle(m *Manager, dev driver.Device) *Handle {
	info := dev.Info()
	return &Handle{
		m: m, dev: dev, shared: ledger.Devices(dev)[0], device: nameOf(dev), users: 1,
		info: DeviceInfo{Name: info.Name, UUID: info.UUID, Simulated: info.Simulated, Unified: info.Unified},
	}
}

// valid reports whether h came from a Manager.
func (h *Handle) valid() bool { return h != nil && h.m != nil }

// DeviceInfo describes a device.
type DeviceInfo struct {
	Name      string
	UUID      string // the same in every process on the machine
	Simulated bool   // it is a virtual device, or its driver is a simulation
	Unified   bool   // it is a GPU whose memory is the host's
}

// Memory is a device's memory at one moment. On the CPU, Total and Free respect the
// cgroup, and reclaimable page cache counts as free.
type Memory struct {
	Total, Free Size

	// Available is what Send and Place could put there: free and cached memory, less
	// headroom and what other jobs have leased, and within the limit.
	Available Size
}

// Stats describes one Manager's use of one device.
type Stats struct {
	Live, PeakLive         Size // in tensors
	Reserved, PeakReserved Size // held from the driver: live or cached
	Spilled                Size // in tensors that are on the host for now, and live there
	Limit                  Size // zero for none

	Tensors     int64 // storages that are live or spilled; views do not count
	Allocs      int64 // blocks handed out so far
	DriverCalls int64 // calls that took, mapped or gave back memory
	PageMoves   int64 // idle pages moved to where they were needed
	OOMs        int64 // allocations that failed for lack of room
	Leaks       int64 // tensors and borrows that were dropped without being freed
	Overdrafts  int64 // allocations by Handle.Overdraft that went past the limit or the ledger
}

// Device returns the device's canonical name.
func (h *Handle) Device() Device {
	if h == nil {
		return Device{}
	}
	return h.device
}

// Info describes the device, without opening it.
func (h *Handle) Info() DeviceInfo {
	if h == nil {
		return DeviceInfo{}
	}
	return h.info
}

func (h *Handle) isHost() bool { return h.device.kind == KindCPU }

// Memory asks the driver and the ledger for the device's figures. It does not open the
// device, except on a CUDA machine that has no NVML.
func (h *Handle) Memory() (Memory, error) {
	if !h.valid() {
		return Memory{}, errNoAllocator
	}
	r, err := h.room(h.m.settings.Load())
	return Memory{Total: Size(r.total), Free: Size(r.free), Available: Size(r.available)}, err
}

// Stats returns the current figures. It calls no driver.
func (h *Handle) Stats() Stats {
	if h == nil {
		return Stats{}
	}
	s := Stats{Limit: Size(h.limit.Load()), OOMs: h.ooms.Load(), Leaks: h.leaks.Load(), Overdrafts: h.overdrafts.Load()}
	if o := h.opened.Load(); o != nil {
		p := o.pool.Stats()
		s.Live, s.PeakLive, s.Reserved, s.PeakReserved = Size(p.Live), Size(p.PeakLive), Size(p.Reserved), Size(p.PeakReserved)
		s.Allocs, s.DriverCalls, s.PageMoves = p.Allocs, p.DriverCalls, p.PageMoves
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	s.Tensors, s.Spilled = h.present.count+h.spilled.count, Size(h.spilled.bytes)
	return s
}

// ResetPeaks lowers PeakLive and PeakReserved to the current figures.
func (h *Handle) ResetPeaks() {
	if h == nil {
		return
	}
	if o := h.opened.Load(); o != nil {
		o.pool.ResetPeaks()
	}
}

// Synchronize waits for all work queued on the device.
func (h *Handle) Synchronize() error {
	return h.ifOpen("wait for", func(o *openDevice) error { return o.ctx.Sync() })
}

// EmptyCache gives the driver all memory that no tensor needs, after waiting for
// streams that still use freed blocks. It works on the CPU too.
func (h *Handle) EmptyCache() error {
	return h.ifOpen("empty the cache of", func(o *openDevice) error { return o.pool.Trim() })
}

// WithEmptyCache calls fn with a new scope. It collects garbage and empties the cache
// before, and again after closing the scope, on a panic too. In a hot loop use
// [NewScope], which does neither.
func (h *Handle) WithEmptyCache(fn func(*Scope) error) error {
	if fn == nil {
		return nilArgument("function")
	}
	collectGarbage()
	if err := h.EmptyCache(); err != nil {
		return err
	}
	s := NewScope(h)
	return finally(func() error { return fn(s) }, func() error {
		err := s.Close()
		collectGarbage()
		return also(err, h.EmptyCache())
	})
}

// SetLimit bounds the memory that the Manager reserves on the device; zero removes the
// bound. Cached memory above a new limit goes back at once. Live tensors stay, and
// allocations fail until enough of them are freed. Memory is reserved in whole pages,
// so leave a few MiB beyond the tensors' own size.
func (h *Handle) SetLimit(n Size) error {
	if n < 0 {
		return fmt.Errorf("berth: the limit is %s; it cannot be negative, and zero means none", n)
	}
	if !h.valid() {
		return errNoAllocator
	}
	h.opening.Lock()
	defer h.opening.Unlock()
	h.limit.Store(int64(n))
	return h.ifOpen("limit", func(o *openDevice) error { return o.pool.SetLimit(int64(n)) })
}

// SetExpandableSegments chooses where new tensors go: into pages that the pool maps
// and moves as needed, which is the default, or into plain allocations from the driver,
// which sharing between processes needs. Turning it on gives
// [errors.ErrUnsupported] if the device is in use and has no virtual memory.
func (h *Handle) SetExpandableSegments(on bool) error {
	if !h.valid() {
		return errNoAllocator
	}
	h.opening.Lock()
	defer h.opening.Unlock()
	h.fixedSegments = !on
	return h.ifOpen("switch the segments of", func(o *openDevice) error { return o.pool.SetExpandable(on) })
}

// A Handle opens its device when it first needs memory, and closes it when its last
// user leaves. The users are the Manager until Close, each storage, and each call that
// is about to reach the driver. So a borrow that outlasts Close keeps the device open,
// and nothing reaches a closed context.

// An openDevice is what a Handle has once its device is open.
type openDevice struct {
	ctx    driver.Context
	fencer driver.Fencer // may be nil
	pool   *alloc.Pool
	port   *transfer.Port
}

// open returns the open device. Unless the caller is a user, only its pool may be
// called, which refuses once it is closed.
func (h *Handle) open() (*openDevice, error) {
	if o := h.opened.Load(); o != nil {
		return o, nil
	}
	if err := h.enter(); err != nil {
		return nil, err
	}
	o, err := h.openOnce()
	return o, errors.Join(err, h.leave())
}

func (h *Handle) openOnce() (*openDevice, error) {
	h.opening.Lock()
	defer h.opening.Unlock()
	if o := h.opened.Load(); o != nil {
		return o, nil
	}
	ctx, err := h.dev.Open()
	if errors.Is(err, driver.ErrOutOfMemory) {
		return nil, errorf(ErrOutOfMemory, "%s is too full to be opened (%w); choose another device, or wait for room with Manager.Acquire", h.device, err)
	}
	if err != nil {
		return nil, errorf(ErrUnavailable, "cannot open %s: %w", h.device, err)
	}
	o := &openDevice{ctx: ctx, port: transfer.New(ctx)}
	o.fencer, _ = ctx.(driver.Fencer)
	memory := h.dev.Memory
	if h.isHost() {
		memory = alloc.Seldom(memory, time.Now) // it reads several files
	}
	o.pool = alloc.New(alloc.Config{Context: ctx, Memory: memory, Gate: h.gate()})
	err = o.pool.SetLimit(h.limit.Load())
	if err == nil && h.fixedSegments {
		err = o.pool.SetExpandable(false)
	}
	if err != nil {
		return nil, h.failed("set up", errors.Join(err, ctx.Close()))
	}
	h.opened.Store(o)
	return o, nil
}

// ifOpen calls fn as a user of the device, unless it has never been opened.
func (h *Handle) ifOpen(verb string, fn func(*openDevice) error) (err error) {
	if !h.valid() {
		return errNoAllocator
	}
	if err := h.enter(); err != nil {
		return err
	}
	if o := h.opened.Load(); o != nil {
		err = h.failed(verb, fn(o))
	}
	return errors.Join(err, h.leave())
}

// failed words a driver's error, if there is one.
func (h *Handle) failed(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("berth: cannot %s %s: %w", verb, h.device, err)
}

// enter adds a user, unless the Manager is closed.
func (h *Handle) enter() error {
	h.mu.Enter()
	defer h.mu.Leave()
	if h.closed {
		return errManagerClosed
	}
	h.users++
	return nil
}

// leave removes a user, and closes the device after the last.
func (h *Handle) leave() error {
	h.mu.Enter()
	return h.dropUsers(1)
}

// dropUsers is leave for n users. h.mu must have been entered, and is left.
func (h *Handle) dropUsers(n int) error {
	h.users -= n
	last := h.users == 0
	h.mu.Leave()
	if last {
		return h.closeDevice()
	}
	return nil
}

func (h *Handle) closeDevice() error {
	o := h.opened.Load()
	if o == nil {
		return nil
	}
	return h.failed("close", errors.Join(o.pool.Close(), o.ctx.Close()))
}

func (h *Handle) refuseNewWork() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
}

func (h *Handle) isClosed() bool {
	h.mu.Enter()
	defer h.mu.Leave()
	return h.closed
}

func (h *Handle) span(b alloc.Block, n int64) transfer.Span {
	return transfer.Span{Port: h.opened.Load().port, Addr: b.Addr, Len: n}
}
