package library

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

// A leaseModel is what one process holds of a GPU, in pages. A new page fills the oldest lease
// that has room, and a freed one comes out of where the last went.
type leaseModel struct {
	before int // held from before the newest lease, and in none
	leases []modelLease
	beyond int // taken while all leases were full
}

type modelLease struct {
	*berth.Lease
	size, used int
}

func (m *leaseModel) acquire(l *berth.Lease, size int) {
	m.before, m.beyond = m.before+m.beyond, 0
	m.leases = append(m.leases, modelLease{Lease: l, size: size})
}

func (m *leaseModel) release(i int) {
	m.before += m.leases[i].used
	m.leases = slices.Delete(m.leases, i, i+1)
}

func (m *leaseModel) grow() {
	for i := range m.leases {
		if l := &m.leases[i]; l.used < l.size {
			l.used++
			return
		}
	}
	m.beyond++
}

func (m *leaseModel) shrink() {
	if m.beyond > 0 {
		m.beyond--
		return
	}
	for i, l := range slices.Backward(m.leases) {
		if l.used > 0 {
			m.leases[i].used--
			return
		}
	}
	m.before--
}

// taken is what no other process may be given.
func (m *leaseModel) taken() int {
	n := m.before + m.beyond
	for _, l := range m.leases {
		n += l.size
	}
	return n
}

func TestSeveralLeasesAgreeWithAModel(t *testing.T) {
	const page, pages = 2 * berth.MiB, 32
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := newSharedMachine(t)
		server, mine := s.process()
		neighbour, theirs := s.process()
		var model leaseModel
		var held []*berth.Tensor
		for range 100 {
			switch step := random.IntN(8); {
			case step == 0:
				size := 1 + random.IntN(8)
				lease, err := server.TryAcquire(onFirstGPU(berth.Size(size) * page))
				if model.taken()+size > pages {
					is(t, err, berth.ErrBusy)
					break
				}
				is(t, err, nil)
				model.acquire(lease, size)
			case step == 1 && len(model.leases) > 0:
				i := random.IntN(len(model.leases))
				is(t, model.leases[i].Release(), nil)
				model.release(i)
			case step < 6 && len(held) < pages:
				held = append(held, testenv.Must(mine.Empty(berth.Uint8, int(page))))
				model.grow()
			case len(held) > 0:
				is(t, held[0].Free(), nil)
				held = held[1:]
				model.shrink()
			}
			is(t, mine.EmptyCache(), nil)

			left := berth.Size(pages-model.taken()) * page
			wantRoom(t, theirs, left)
			if left+page <= pages*page {
				is(t, second(neighbour.TryAcquire(onFirstGPU(left+page))), berth.ErrBusy)
			}
		}
		is(t, berth.Free(held), nil)
	}
}
