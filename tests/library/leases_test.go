package library

import (
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/testenv"
)

func TestReleasingAFullLeaseLeavesTheNextUntouched(t *testing.T) {
	s := newSharedMachine(t)
	m, mine := s.process()
	neighbour, theirs := s.process()
	first := testenv.Must(m.TryAcquire(onFirstGPU(24 * berth.MiB)))
	testenv.Must(mine.Empty(berth.Uint8, 24<<20))
	is(t, mine.EmptyCache(), nil)
	testenv.Must(m.TryAcquire(onFirstGPU(24 * berth.MiB)))
	is(t, first.Release(), nil)
	wantRoom(t, theirs, 16*berth.MiB)
	is(t, second(neighbour.TryAcquire(onFirstGPU(32*berth.MiB))), berth.ErrBusy)
}

// A leaseModel is one program's memory as a row of boxes. Growth fills the leases in
// order and then spills over; shrinking empties them in the opposite order.
type leaseModel struct {
	before  berth.Size // held outside the leases, and older than the last of them
	leases  []modelLease
	spilled berth.Size // held beyond full leases
}

type modelLease struct {
	*berth.Lease
	size, used berth.Size
}

// taken returns what a neighbour cannot have.
func (m *leaseModel) taken() berth.Size {
	n := m.before + m.spilled
	for _, l := range m.leases {
		n += l.size
	}
	return n
}

func (m *leaseModel) unused() (n berth.Size) {
	for _, l := range m.leases {
		n += l.size - l.used
	}
	return n
}

func (m *leaseModel) grow(n berth.Size) {
	for i, l := range m.leases {
		part := min(n, l.size-l.used)
		m.leases[i].used += part
		n -= part
	}
	m.spilled += n
}

func (m *leaseModel) shrink(n berth.Size) {
	take := func(from *berth.Size) {
		part := min(n, *from)
		*from -= part
		n -= part
	}
	take(&m.spilled)
	for i := range slices.Backward(m.leases) {
		take(&m.leases[i].used)
	}
	take(&m.before)
}

func TestSeveralLeasesAgainstAModel(t *testing.T) {
	const total = 64 * berth.MiB
	for seed := range uint64(6) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := newSharedMachine(t)
		m, mine := s.process()
		neighbour, theirs := s.process()
		var model leaseModel
		var tensors []*berth.Tensor
		var sizes []berth.Size
		for range 120 {
			n := berth.Size(2+2*random.IntN(8)) * berth.MiB
			room := total - model.taken()
			switch step := random.IntN(4); {
			case step == 0 && n > room:
				is(t, second(m.TryAcquire(onFirstGPU(n))), berth.ErrBusy)
			case step == 0:
				model.leases = append(model.leases, modelLease{Lease: testenv.Must(m.TryAcquire(onFirstGPU(n))), size: n})
				model.before += model.spilled
				model.spilled = 0
			case step == 1 && len(model.leases) > 0:
				i := random.IntN(len(model.leases))
				is(t, model.leases[i].Release(), nil)
				model.before += model.leases[i].used
				model.leases = slices.Delete(model.leases, i, i+1)
			case step == 2 && n <= room+model.unused():
				tensors = append(tensors, testenv.Must(mine.Empty(berth.Uint8, int(n))))
				sizes = append(sizes, n)
				model.grow(n)
			case step == 3 && len(tensors) > 0:
				i := random.IntN(len(tensors))
				is(t, berth.Free(tensors[i]), nil)
				model.shrink(sizes[i])
				tensors = slices.Delete(tensors, i, i+1)
				sizes = slices.Delete(sizes, i, i+1)
			}
			is(t, mine.EmptyCache(), nil)
			room = total - model.taken()
			wantRoom(t, theirs, room)
			if room < total {
				is(t, second(neighbour.TryAcquire(onFirstGPU(room+berth.MiB))), berth.ErrBusy)
			}
		}
	}
}

func TestALeaseOutlivesTheLedgersDirectory(t *testing.T) {
	s := newSharedMachine(t)
	m, _ := s.process()
	neighbour, theirs := s.process()
	lease := testenv.Must(m.TryAcquire(onFirstGPU(48 * berth.MiB)))
	for range 2 {
		is(t, os.RemoveAll(s.config.LedgerDir), nil)
		is(t, second(neighbour.TryAcquire(onFirstGPU(32*berth.MiB))), berth.ErrBusy)
		is(t, second(theirs.Empty(berth.Uint8, 32<<20)), berth.ErrOutOfMemory)
		testenv.Eventually(t, "the lease's record to be put back", func() bool {
			jobs := testenv.Must(ledger.New(s.config.LedgerDir, nil).Jobs())
			return slices.ContainsFunc(jobs, func(j ledger.Job) bool { return j.Claim == 48<<20 })
		})
		wantRoom(t, theirs, 16*berth.MiB)
	}
	is(t, lease.Release(), nil)
	wantRoom(t, theirs, 64*berth.MiB)
}
