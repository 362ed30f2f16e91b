package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/queue/settings"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// TestScripts plays testdata/scripts. Each case is "machine SIZES" and then steps,
// after each of which every waiter looks until nothing changes:
//
//	run NAME [mem=SIZE] [gpus=N] [among=I,J] [order=O] [headroom=F] [in=NAME] [nowait]
//	         [ram=SIZE] [time=D] [took=D] [command=C] [priority=N] [preemptible] [independent] [pid=NAME]
//	use NAME DEVICE SIZE    the job, or an outsider of that name, holds this much
//	end NAME                the job exits, or the waiter gives up
//	freeze NAME, thaw NAME  the waiter stops looking, or starts again
//	quirk DEVICE QUIRK      nopids, hostpids, nobytes, desktop, server, broken, unified, exclusive or host
//	load DEVICE PERCENT
//	set KEY VALUE           in the administrator's file
//	drain DEVICE, undrain DEVICE
//	grow NAME               the job looks at its use, and grows its claim
//	resize NAME SIZE
//	intruders NAME
//	leave NAME              its command ends, and leaves its process behind
//	pass DURATION           a negative one sets the wall clock back
//	top, when               when: the predicted starts
func TestScripts(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells whether a ring has been answered")
	}
	datadriven.Walk(t, "testdata/scripts", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			t.Setenv(settings.EnvFile, filepath.Join(t.TempDir(), "berth.toml"))
			check(t, os.WriteFile(settings.Path(), nil, 0o644))
			s := &script{t: t, l: newLedger(t), players: map[string]*player{}}
			s.clock = time.Now().Add(-100 * 24 * time.Hour)
			s.l.minSleep = time.Hour // the script's clock is not for other goroutines
			began := s.clock.Add(-time.Hour)
			s.l.now = func() time.Time { s.clock = s.clock.Add(time.Microsecond); return s.clock }
			s.l.instant = func() Instant { return Instant(s.l.now().Sub(began) + s.setBack) }
			var totals []int64
			for _, arg := range d.CmdArgs {
				totals = append(totals, s.size(arg.Key))
			}
			s.cards, s.devices = newCards(totals...)
			for line := range strings.Lines(d.Input) {
				s.do(strings.Fields(line))
				s.dateRings()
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
	setBack time.Duration
	config  string
	cards   []*card
	devices []Device
	players map[string]*player
	waiting []*player
	out     strings.Builder
}

type player struct {
	name   string
	pid    int
	queue  *Queue
	asking *applicant
	yields bool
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

func (s *script) duration(word string) time.Duration {
	d, err := time.ParseDuration(word)
	check(s.t, err)
	return d
}

func (s *script) grow(p *player) {
	for _, sample := range p.lease.Sample() {
		err := p.lease.Grow(sample.UUID, sample.Used)
		fmt.Fprintf(&s.out, "%s uses %s and claims %s: %v\n", p.name, size.Format(sample.Used), size.Format(p.lease.Sample()[0].Claim), err)
	}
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
		s.devices[i].Exclusive = words[2] == "exclusive"
		if words[2] == "host" {
			s.devices[i].Host, s.devices[i].Name = true, "cpu"
		}
	case "load":
		s.cards[s.number(words[1])].load = float64(s.number(words[2]))
	case "set":
		s.config += words[1] + " = " + words[2] + "\n"
		check(s.t, os.WriteFile(settings.Path(), []byte(s.config), 0o644))
		s.l.settingsRead = 0
	case "drain", "undrain":
		fmt.Fprintln(&s.out, words[0], words[1])
		check(s.t, s.l.SetDrained(s.devices[s.number(words[1])], words[0] == "drain"))
	case "grow":
		s.grow(s.players[words[1]])
	case "resize":
		fmt.Fprintf(&s.out, "%s resizes to %s: %v\n", words[1], words[2], s.players[words[1]].lease.Resize(s.size(words[2])))
	case "intruders":
		fmt.Fprintf(&s.out, "%s's room was taken by:", words[1])
		for _, i := range s.players[words[1]].lease.Intruders() {
			fmt.Fprintf(&s.out, " %s, with %s too much;", cmp.Or(i.ID, "an outsider"), size.Format(i.Excess))
		}
		fmt.Fprintln(&s.out)
	case "leave":
		p := s.players[words[1]]
		check(s.t, p.lease.LeaveBehind([]int{p.pid}))
	case "when":
		for _, j := range survey(s.t, s.l, s.devices).Jobs {
			if j.State == Waiting && !j.Status.Start.IsZero() {
				fmt.Fprintf(&s.out, "  %s in %s, guess=%v\n", j.ID, about(j.Status.Start.Sub(s.clock)), j.Status.Guess)
			}
		}
	case "pass":
		d := s.duration(words[1])
		s.setBack -= min(d, 0)
		fmt.Fprintf(&s.out, "%s pass\n", d)
		s.clock = s.clock.Add(d)
	case "top":
		s.top()
	default:
		s.t.Fatalf("unknown step %q", words[0])
	}
}

func (s *script) run(name string, options []string) {
	isHost := func(d Device) bool { return d.Host }
	r, wait := Request{Devices: slices.DeleteFunc(slices.Clone(s.devices), isHost), Whole: true, ID: name, Command: name}, true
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
		case "ram":
			r.HostBytes, r.HostDevice = s.size(value), s.devices[slices.IndexFunc(s.devices, isHost)]
		case "time":
			r.Limit = s.duration(value)
		case "took":
			r.Estimate = policy.Estimate{Mean: s.duration(value), Runs: policy.History}
		case "command":
			r.Command = value
		case "priority":
			r.Priority = s.number(value)
		case "preemptible":
			r.Preemptible = true
		case "independent":
			r.Independent = true
		case "pid":
			r.PID = s.player(value).pid
		case "nowait":
			wait = false
		default:
			s.t.Fatalf("unknown option %q", option)
		}
	}
	p := s.player(name)
	p.queue = s.l.newQueue(wait)
	p.queue.Set([]Request{r})
	p.asking, s.waiting = p.queue.applicants[0], append(s.waiting, p)
}

func (s *script) end(name string) {
	p := s.players[name]
	for _, c := range s.cards {
		c.set(p.pid, 0)
	}
	if p.lease != nil {
		p.lease.Release()
	} else if p.asking != nil {
		p.queue.Close()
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
	if a.place != nil {
		a.Heartbeat = s.l.now().UnixNano()
		check(s.t, a.write())
		emptyBell(a.place.bell)
	}
	reservations := slices.Clone(a.Reservations)
	done, lease := p.queue.step()
	s.dateRings()
	switch {
	case done == nil:
		if !p.told {
			fmt.Fprintf(&s.out, "%s waits, %s\n", p.name, plainly(a.status))
		}
		changed, p.told = !p.told || !slices.Equal(reservations, a.Reservations), true
		s.reportYields()
		return changed
	case lease == nil:
		fmt.Fprintf(&s.out, "%s fails: %v\n", p.name, pids.ReplaceAllString(strings.ReplaceAll(a.err.Error(), settings.Path(), "FILE"), "pid N"))
	default:
		var names []string
		for _, d := range lease.Devices() {
			names = append(names, d.Name)
		}
		fmt.Fprintf(&s.out, "%s starts on %s\n", p.name, strings.Join(names, ","))
		p.queue.applicants = nil
		// As their owner, the test would answer for the outsiders, whose parent it is.
		check(s.t, lease.update(func(r *record) { r.Owner = proc.Identify(p.pid) }))
		if !a.ForPID {
			check(s.t, lease.SetChild(p.pid))
		}
		p.lease = lease
	}
	p.queue.Close()
	p.asking = nil
	s.dateRings()
	return true
}

func (s *script) reportYields() {
	for _, name := range slices.Sorted(maps.Keys(s.players)) {
		if p := s.players[name]; p.lease != nil && !p.yields && p.lease.MustYield() {
			p.yields = true
			fmt.Fprintf(&s.out, "%s must yield\n", name)
		}
	}
}

// plainly leaves out what differs from run to run.
func plainly(status Status) string {
	status.Start = time.Time{}
	return pids.ReplaceAllString(status.String(), "pid N")
}

var pids = regexp.MustCompile(`pid \d+`)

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
			about = plainly(j.Status)
		}
		table.Add("", j.ID, string(j.State), about)
	}
	s.out.WriteString(table.String())
}

func (s *script) bell(a *applicant) string {
	return filepath.Join(s.l.path, a.place.folderName, a.key().name(kindBell))
}

// dateRings moves the kernel's time of each new ring to the script's clock.
func (s *script) dateRings() {
	for _, p := range s.waiting {
		if p.asking == nil || p.asking.place == nil {
			continue
		}
		info, err := os.Stat(s.bell(p.asking))
		check(s.t, err)
		if time.Since(info.ModTime()).Abs() < time.Hour {
			check(s.t, os.Chtimes(s.bell(p.asking), time.Time{}, s.clock))
		}
	}
}
