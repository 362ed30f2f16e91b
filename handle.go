package berth

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/brief"
	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/callsite"
)

// A Handle opens its device when it first needs memory, and closes it when its last
// user leaves. The users are the Manager until Close, each storage, and each call that
// is about to reach the driver. So a borrow that outlasts Close keeps the device open,
// and nothing reaches a closed context.
//
// It lists the storages whose home it is, for Live, Close and the spiller. Each is on one
// of two lists, present or spilled.
//
// Its other methods are in handle_alloc.go (making tensors), handle_reserve.go (waiting
// for room) and handle_room.go (how much room there is).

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

	budget    budget
	collector collector

	views, charged, ooms, leaks, overdrafts atomic.Int64

	mu      brief.Mutex // innermost: nothing is locked or called under it
	present storageList
	spilled storageList
	users   int         // storages, calls in progress, and the Manager itself until Close
	closed  atomic.Bool // set under mu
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
// cgroup, and reclaimable page cache counts as free. Tensors count as used even before
// they are first touched.
type Memory struct {
	Total, Free Size

	// Available is what Send and Place could put there: free and cached memory, less
	// headroom, reservations and other jobs' leases, and within the limit.
	Available Size
}

// Stats describes one Manager's use of one device.
type Stats struct {
	Live, PeakLive         Size // in tensors and charges
	Reserved, PeakReserved Size // held from the driver: live or cached
	Spilled                Size // in tensors that are on the host for now, and live there
	Limit                  Size // zero for none
	Charged                Size // the part of Live and Reserved that is from Scope.Charge
	SetAside               Size // by Reserve and TryReserve, and not yet used; not part of Live or Reserved
	KeptFree               Size // as given to KeepFree

	Tensors     int64 // storages that are live or spilled; views do not count
	Views       int64 // that are not freed; if it only grows, see Scope.View
	Waiting     int64 // calls of Reserve that are in line
	Allocs      int64 // blocks handed out so far
	DriverCalls int64 // calls that took, mapped or gave back memory
	PageMoves   int64 // idle pages moved to where they were needed
	OOMs        int64 // allocations that failed for lack of room
	Leaks       int64 // tensors, borrows, reservations and models that were dropped without being freed
	Overdrafts  int64 // overdrafts, charges and reserved tensors that went past the limit or the ledger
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
	r, err := h.placementRoom(h.m.settings.Load())
	return Memory{Total: Size(r.total), Free: Size(r.free), Available: Size(r.available)}, err
}

// Stats returns the current figures. It calls no driver.
func (h *Handle) Stats() Stats {
	if h == nil {
		return Stats{}
	}
	pool := h.poolStats()
	h.mu.Lock()
	defer h.mu.Unlock()
	return Stats{
		Live: Size(pool.Live), PeakLive: Size(pool.PeakLive), Reserved: Size(pool.Reserved), PeakReserved: Size(pool.PeakReserved),
		Spilled: Size(h.spilled.bytes), Limit: Size(h.limit.Load()), Charged: Size(h.charged.Load()),
		SetAside: Size(h.budget.setAside.Load()), KeptFree: Size(h.budget.keptFree.Load()),
		Tensors: h.present.count + h.spilled.count, Views: h.views.Load(), Waiting: h.budget.waiting.Load(),
		Allocs: pool.Allocs, DriverCalls: pool.DriverCalls, PageMoves: pool.PageMoves,
		OOMs: h.ooms.Load(), Leaks: h.leaks.Load(), Overdrafts: h.overdrafts.Load(),
	}
}

func (h *Handle) poolStats() alloc.Stats {
	if o := h.opened.Load(); o != nil {
		return o.pool.Stats()
	}
	return alloc.Stats{}
}

// ReportLeak logs that n bytes were dropped without being freed, and counts that in
// [Stats.Leaks]. It is for the cleanup of a [Holder], such as a model, that was never closed.
func (h *Handle) ReportLeak(what string, n Size) {
	if h.valid() {
		h.reportLeak(what, TensorInfo{Name: what, Device: h.device, DType: Uint8, Shape: []int{int(n)}, Bytes: n})
	}
}

// reportLeak logs a leak, with info under the key "tensor", then counts it.
func (h *Handle) reportLeak(what string, info TensorInfo) {
	where := cmp.Or(callsite.Line(info.Stack), "unknown; set Config.RecordStacks")
	h.m.Logger().Warn("berth: leak: "+what, "tensor", info, "made_at", where)
	h.leaks.Add(1)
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
		return appendError(err, h.EmptyCache())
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
	defer h.budget.wake()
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

// An openDevice is what a Handle has once its device is open.
type openDevice struct {
	ctx    driver.Context
	fencer driver.Fencer // may be nil
	pool   *alloc.Pool
	port   *transfer.Port
}

// open makes sure that h.opened is set. Unless the caller is a user, only the pool there
// may be called, which refuses once it is closed.
func (h *Handle) open() error {
	if h.opened.Load() != nil {
		return nil
	}
	if err := h.addUser(); err != nil {
		return err
	}
	err := h.openOnce()
	return appendError(err, h.removeUser())
}

func (h *Handle) openOnce() error {
	h.opening.Lock()
	defer h.opening.Unlock()
	if h.opened.Load() != nil {
		return nil
	}
	ctx, err := h.dev.Open()
	if errors.Is(err, driver.ErrOutOfMemory) {
		return errorf(ErrOutOfMemory, "%s is too full to be opened (%w); choose another device, or wait for room with Manager.Acquire",
			h.device, err)
	}
	if err != nil {
		return errorf(ErrUnavailable, "cannot open %s: %w", h.device, err)
	}
	config := alloc.Config{Context: ctx, Memory: h.dev.Memory}
	if estimator, ok := ctx.(host.Estimator); ok {
		config.Memory = estimator.EstimateMemory
	}
	if h.m.account != nil {
		config.Gate = h.m.account.Gate(h.shared)
	}
	o := &openDevice{ctx: ctx, pool: alloc.New(config), port: transfer.New(ctx)}
	o.fencer, _ = ctx.(driver.Fencer)
	err = o.pool.SetLimit(h.limit.Load())
	if err == nil && h.fixedSegments {
		err = o.pool.SetExpandable(false)
	}
	if err != nil {
		return h.failed("set up", errors.Join(err, ctx.Close()))
	}
	h.opened.Store(o)
	return nil
}

// ifOpen calls fn as a user of the device, unless it has never been opened.
func (h *Handle) ifOpen(verb string, fn func(*openDevice) error) (err error) {
	if !h.valid() {
		return errNoAllocator
	}
	if err := h.addUser(); err != nil {
		return err
	}
	if o := h.opened.Load(); o != nil {
		err = h.failed(verb, fn(o))
	}
	return errors.Join(err, h.removeUser())
}

// span returns the first n bytes of a block of the open device.
func (h *Handle) span(b alloc.Block, n int64) transfer.Span {
	return transfer.Span{Port: h.opened.Load().port, Addr: b.Addr, Len: n}
}

// failed words a driver's error, if there is one.
func (h *Handle) failed(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("berth: cannot %s %s: %w", verb, h.device, err)
}

// addUser keeps the device open until removeUser, unless the Manager is closed.
func (h *Handle) addUser() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed.Load() {
		return errManagerClosed
	}
	h.users++
	return nil
}

// removeUser closes the device if that was its last user.
func (h *Handle) removeUser() error {
	h.mu.Enter()
	return h.removeUserAndLeave()
}

// removeUserAndLeave is removeUser for a caller that has entered h.mu.
func (h *Handle) removeUserAndLeave() error {
	h.users--
	wasLast := h.users == 0
	h.mu.Leave()
	o := h.opened.Load()
	if !wasLast || o == nil {
		return nil
	}
	return h.failed("close", errors.Join(o.pool.Close(), o.ctx.Close()))
}

func (h *Handle) refuseNewWork() {
	h.mu.Lock()
	h.closed.Store(true)
	h.mu.Unlock()
	h.budget.wake()
}

func (h *Handle) isClosed() bool { return h.closed.Load() }

// listOf returns the list that st belongs on. Like all that follow but register, it needs
// st.mu held.
func (h *Handle) listOf(st *storage) *storageList {
	if st.spilled {
		return &h.spilled
	}
	return &h.present
}

// register lists a new storage as a user, unless the Manager is closed.
func (h *Handle) register(st *storage) bool {
	st.id = lastStorageID.Add(1)
	h.mu.Enter()
	isOpen := !h.closed.Load()
	if isOpen {
		h.present.push(st)
		h.users++
	}
	h.mu.Leave()
	return isOpen
}

// unregister takes st off its list, and closes the device if it was the last user.
func (h *Handle) unregister(st *storage) error {
	h.mu.Enter()
	h.listOf(st).remove(st)
	return h.removeUserAndLeave()
}

// relist makes st the most recently used of the present or the spilled storages.
func (h *Handle) relist(st *storage, spilled bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.listOf(st).remove(st)
	st.spilled = spilled
	h.listOf(st).push(st)
}

// adopt makes h the home of st. The caller is a user of h. The storage is on neither
// device's list for a moment, so Manager.storages is held off.
func (h *Handle) adopt(st *storage) error {
	h.m.rehoming.RLock()
	defer h.m.rehoming.RUnlock()
	former := st.home.Load()
	err := former.unregister(st)
	former.views.Add(-st.viewsLocked())
	h.views.Add(st.viewsLocked())
	st.home.Store(h)
	st.spilled = false
	h.mu.Lock()
	defer h.mu.Unlock()
	h.present.push(st)
	h.users++
	return err
}
