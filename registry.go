package berth

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/berth/berth/internal/memory/alloc"
)

// A Handle lists the storages whose home it is, for Live, Close and the spiller. Each
// is on one of two lists, present or spilled, and counts as a user of the device.

// A storageList is linked through its storages, least recently used first. The
// Handle's mu guards it.
type storageList struct {
	head, tail   *storage
	count, bytes int64
}

func (l *storageList) push(st *storage) {
	st.prev, st.next = l.tail, nil
	if l.tail != nil {
		l.tail.next = st
	} else {
		l.head = st
	}
	l.tail = st
	l.count++
	l.bytes += st.nbytes
}

func (l *storageList) remove(st *storage) {
	if st.prev != nil {
		st.prev.next = st.next
	} else {
		l.head = st.next
	}
	if st.next != nil {
		st.next.prev = st.prev
	} else {
		l.tail = st.prev
	}
	st.prev, st.next = nil, nil
	l.count--
	l.bytes -= st.nbytes
}

// listOf returns the list that st belongs on. st.mu must be held.
func (h *Handle) listOf(st *storage) *storageList {
	if st.spilled {
		return &h.spilled
	}
	return &h.present
}

var storageIDs atomic.Uint64 // the last one that a Handle has set aside

// newID returns an id above all earlier ones of the process. A Handle sets aside a run
// of them, and draws on it until another Handle has set aside a later one. h.mu must be
// held.
func (h *Handle) newID() uint64 {
	const run = 1 << 10
	if h.lastID%run == 0 || storageIDs.Load()-h.lastID >= run {
		h.lastID = storageIDs.Add(run) - run
	}
	h.lastID++
	return h.lastID
}

// register lists a new storage, unless the Manager is closed.
func (h *Handle) register(st *storage) bool {
	h.mu.Enter()
	open := !h.closed
	if open {
		st.id = h.newID()
		h.present.push(st)
		h.users++
	}
	h.mu.Leave()
	return open
}

// unregister takes st off its list, and closes the device if it was the last user.
// st.mu must be held.
func (h *Handle) unregister(st *storage) error {
	h.mu.Enter()
	h.listOf(st).remove(st)
	return h.dropUsers(1)
}

// release is dropBlock and unregister for the storages of retired entries, with one
// taking of each lock.
func (h *Handle) release(retired []entry) error {
	h.opened.Load().pool.FreeEach(len(retired), func(i int) alloc.Block { return retired[i].ref.st.block })
	h.mu.Enter()
	for _, e := range retired {
		h.present.remove(e.ref.st)
	}
	return h.dropUsers(len(retired))
}

// relist makes st the most recently used of the present or the spilled storages.
// st.mu must be held.
func (h *Handle) relist(st *storage, spilled bool) {
	h.mu.Enter()
	defer h.mu.Leave()
	h.listOf(st).remove(st)
	st.spilled = spilled
	h.listOf(st).push(st)
}

// adopt makes h the home of st. The caller is a user of h and holds st.mu. The storage
// is on neither device's list for a moment, so Manager.storages is held off.
func (h *Handle) adopt(st *storage) error {
	h.m.rehoming.RLock()
	defer h.m.rehoming.RUnlock()
	err := st.home.Load().unregister(st)
	st.home.Store(h)
	st.spilled = false
	h.mu.Lock()
	defer h.mu.Unlock()
	h.present.push(st)
	h.users++
	return err
}

// storages returns every storage of the Manager, oldest first.
func (m *Manager) storages() []*storage {
	m.rehoming.Lock()
	defer m.rehoming.Unlock()
	var all []*storage
	for _, h := range m.allHandles() {
		h.mu.Lock()
		for _, l := range []*storageList{&h.present, &h.spilled} {
			for st := l.head; st != nil; st = st.next {
				all = append(all, st)
			}
		}
		h.mu.Unlock()
	}
	return sortStorages(all)
}

// sortStorages puts storages in the order in which they are locked, and drops repeats.
func sortStorages(all []*storage) []*storage {
	slices.SortFunc(all, func(a, b *storage) int { return cmp.Compare(a.id, b.id) })
	return slices.Compact(all)
}
