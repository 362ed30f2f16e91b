package watch

// When a job fails, the reason may lie outside it, and be gone by then: another process that
// took its room, or the kernel's killing. So its wrapper looks round once a second. That can be
// slow, and so runs apart from the watch.

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/cgroup"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text/size"
)

const (
	firstLook = 100 * time.Millisecond
	lookPause = time.Second
	// dyingTime is how long a job may take to end once it has run short of memory.
	dyingTime = 15 * time.Second
)

// Surroundings is what a wrapper has seen round its job.
type Surroundings struct {
	lease   *ledger.Lease
	machine *platform.Set
	group   *cgroup.Group
	warn    func(string)

	mu          sync.Mutex
	intruders   []ledger.Intruder
	intrudersAt time.Time
	seen        map[string]bool // the jobs that have been among them
	kills       int64           // the kernel's count
	killedAt    time.Time
}

// NewSurroundings must be called before the command starts.
func NewSurroundings(lease *ledger.Lease, machine *platform.Set, warn func(string)) *Surroundings {
	group := cgroup.Self()
	return &Surroundings{lease: lease, machine: machine, group: group, warn: warn, seen: map[string]bool{}, kills: group.OOMKills()}
}

// Run looks round until stop is closed.
func (s *Surroundings) Run(stop <-chan struct{}) {
	otherGPUs := sync.OnceValue(s.otherGPUs)
	told := map[string]bool{}
	for pause := firstLook; ; pause = min(2*pause, lookPause) {
		select {
		case <-stop:
			return
		case <-time.After(pause):
		}
		s.look()
		for _, stray := range s.lease.Strays(otherGPUs()) {
			if stray.Used > 0 && !told[stray.UUID] {
				told[stray.UUID] = true
				s.warn(fmt.Sprintf("warning: the job uses %s on %s, a GPU that it was not given; "+
					"it must leave CUDA_VISIBLE_DEVICES as berth set it, and can choose with --devices",
					size.Format(stray.Used), stray.Name))
			}
		}
	}
}

func (s *Surroundings) otherGPUs() []ledger.Device {
	given := s.lease.Devices()
	others := slices.DeleteFunc(platform.Cards(s.machine), func(card driver.Device) bool {
		return slices.ContainsFunc(given, func(d ledger.Device) bool { return d.UUID == card.Info().UUID })
	})
	return ledger.Devices(others...)
}

func (s *Surroundings) look() {
	intruders := s.lease.Intruders()
	s.mu.Lock()
	defer s.mu.Unlock()
	// The ledger names a job for minutes after it was ended, but it did its harm before.
	intruders = slices.DeleteFunc(intruders, func(in ledger.Intruder) bool {
		_, runs := proc.Find(in.Child)
		return in.ID != "" && !runs && s.seen[in.ID]
	})
	for _, in := range intruders {
		s.seen[in.ID] = true
	}
	if len(intruders) > 0 {
		s.intruders = intruders
		s.intrudersAt = time.Now()
	}
	if kills := s.group.OOMKills(); kills > s.kills {
		s.kills = kills
		s.killedAt = time.Now()
	}
}

// AtFailure returns who has just held the job's room, and whether the kernel has just killed a
// process for lack of memory. The lease must not have been released yet.
func (s *Surroundings) AtFailure() (intruders []ledger.Intruder, kernelKilled bool) {
	s.look()
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.intrudersAt) < dyingTime {
		intruders = s.intruders
	}
	return intruders, time.Since(s.killedAt) < dyingTime
}
