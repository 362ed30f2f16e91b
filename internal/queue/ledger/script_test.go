package ledger

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// TestScripts plays testdata/scripts. Each case is "machine SIZES" and then steps,
// after each of which every waiter looks until nothing changes:
//
//	run NAME [mem=SIZE] [gpus=N] [among=I,J] [order=O] [headroom=F] [in=NAME] [nowait]
//	use NAME DEVICE SIZE    the job, or an outsider of that name, holds this much
//	end NAME                the job exits, or the waiter gives up
//	freeze NAME, thaw NAME  the waiter stops looking, or starts again
//	quirk DEVICE QUIRK      nopids, hostpids, nobytes, desktop, broken, or unified
//	pass DURATION
//	top
func TestScripts(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells whether a ring has been answered")
	}
	datadriven.Walk(t, "testdata/scripts", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			s := &script{t: t, l: newLedger(t), players: map[string]*player{}}
			s.clock = time.Now().Add(-24 * time.Hour)
			s.l.now = func() time.Time { s.clock = s.clock.Add(time.Microsecond); return s.clock }
			var totals []int64
			for _, arg := range d.CmdArgs {
				totals = append(totals, s.size(arg.Key))
			}
			s.cards, s.devices = newCards(totals...)
			for line := range strings.Lines(d.Input) {
				s.do(strings.Fields(line))
				s.settle()
			}
			for name := range s.players {
				s.end(name)
			}
			return s.out.String()
		})
	})
}

type script struct {
	t       *testing.T
	l       *Ledger
	clock   time.Time
	cards   []*card
	devices []Device
	players map[string]*player
	waiting []*player
	out     strings.Builder
}

type player struct {
	name   string
	pid    int
	asking *applicant
	lease  *Lease
	told   bool
	frozen bool
}

func (s *script) size(word string) int64 {
	n, err := size.Parse(word)
	check(s.t, err)
	return n
}

func (s *script) number(word string) int {
	n, err := strconv.Atoi(word)
	check(s.t, err)
	return n
}

func (s *script) player(name string) *player {
	if s.players[name] == nil {
		pid, _ := idle(s.t)
		s.players[name] = &player{name: name, pid: pid}
	}
	return s.players[name]
}

func (s *script) do(words []string) {
	switch words[0] {
	case "run":
		s.run(words[1], words[2:])
	case "use":
		s.cards[s.number(words[2])].set(s.player(words[1]).pid, s.size(words[3]))
	case "end":
		fmt.Fprintf(&s.out, "%s ends\n", words[1])
		s.end(words[1])
	case "freeze", "thaw":
		s.players[words[1]].frozen = words[0] == "freeze"
	case "quirk":
		i := s.number(words[1])
		if s.cards[i].quirk = words[2]; words[2] == "unified" {
			s.devices[i].Unified, s.devices[i].Memory = true, s.cards[0].memory
		}
	case "pass":
		d, err := time.ParseDuration(words[1])
		check(s.t, err)
		fmt.Fprintf(&s.out, "%s pass\n", d)
		s.clock = s.clock.Add(d)
	case "top":
		s.top()
	default:
		s.t.Fatalf("unknown step %q", words[0])
	}
}

func (s *script) run(name string, options []string) {
	r, wait := Request{Devices: s.devices, Whole: true, ID: name}, true
	for _, option := range options {
		switch key, value, _ := strings.Cut(option, "="); key {
		case "mem":
			r.Bytes, r.Whole = s.size(value), false
		case "gpus":
			r.Count = s.number(value)
		case "among":
			r.Devices = nil
			for i := range strings.SplitSeq(value, ",") {
				r.Devices = append(r.Devices, s.devices[s.number(i)])
			}
		case "order":
			r.Order = Order(value)
		case "headroom":
			r.Headroom, _ = strconv.ParseFloat(value, 64)
		case "in":
			r.Parent = value
		case "nowait":
			wait = false
		default:
			s.t.Fatalf("unknown option %q", option)
		}
	}
	a, err := s.l.apply(r, wait)
	if err != nil {
		fmt.Fprintf(&s.out, "%s fails: %v\n", name, err)
		return
	}
	p := s.player(name)
	p.asking, s.waiting = a, append(s.waiting, p)
}

func (s *script) end(name string) {
	p := s.players[name]
	for _, c := range s.cards {
		c.set(p.pid, 0)
	}
	if p.lease != nil {
		p.lease.Release()
	} else if p.asking != nil {
		p.asking.giveUp()
	}
	p.asking = nil
}

// settle lets the latest waiter look first, which is the order least fair.
func (s *script) settle() {
	for changed := true; changed; {
		changed = false
		s.waiting = slices.DeleteFunc(s.waiting, func(p *player) bool { return p.asking == nil })
		for _, p := range slices.Backward(s.waiting) {
			if !p.frozen {
				changed = s.step(p) || changed
			}
		}
	}
}

func (s *script) step(p *player) (changed bool) {
	a := p.asking
	if a.queue != nil {
		a.Heartbeat = s.l.now().UnixNano()
		check(s.t, a.write())
		_, _ = unix.Read(a.queue.bell, make([]byte, 64))
	}
	earmarks := slices.Clone(a.Earmarks)
	lease, o, err := a.step()
	s.dateRings()
	switch {
	case err != nil:
		fmt.Fprintf(&s.out, "%s fails: %v\n", p.name, err)
		a.giveUp()
	case lease != nil:
		var names []string
		for _, d := range lease.Devices() {
			names = append(names, d.Name)
		}
		fmt.Fprintf(&s.out, "%s starts on %s\n", p.name, strings.Join(names, ","))
		a.Owner = proc.ID{} // or the test, as their parent, would answer for the outsiders
		check(s.t, lease.SetChild(p.pid))
		p.lease = lease
	default:
		if !p.told {
			fmt.Fprintf(&s.out, "%s waits, %s\n", p.name, o.status)
		}
		changed, p.told = !p.told || !slices.Equal(earmarks, a.Earmarks), true
		return changed
	}
	p.asking = nil
	return true
}

func (s *script) top() {
	v := survey(s.t, s.l, s.devices)
	gib := func(n int64) string {
		if n < 0 {
			return "?"
		}
		return fmt.Sprint(float64(n) / GiB)
	}
	var table text.Table
	for _, u := range v.Devices {
		fmt.Fprintf(&s.out, "  %s: claimed %s, outside %s, available %s\n", u.Name, gib(u.Claimed), gib(u.Outside), gib(u.Available))
	}
	for _, j := range v.Jobs {
		about := ""
		for _, u := range j.Uses {
			about += fmt.Sprintf("%s uses %s ", u.UUID, gib(u.Bytes))
			if u.Stray {
				about += "(stray) "
			}
		}
		if j.State == Waiting {
			about = j.Status.String()
		}
		table.Add("", j.ID, string(j.State), about)
	}
	s.out.WriteString(table.String())
}

func (s *script) bell(a *applicant) string {
	return filepath.Join(s.l.path, a.queue.name, a.name(kindBell))
}

// dateRings moves the kernel's time of each new ring to the script's clock.
func (s *script) dateRings() {
	for _, p := range s.waiting {
		if p.asking == nil || p.asking.queue == nil {
			continue
		}
		info, err := os.Stat(s.bell(p.asking))
		check(s.t, err)
		if info.ModTime().After(s.clock) {
			check(s.t, os.Chtimes(s.bell(p.asking), time.Time{}, s.clock))
		}
	}
}
