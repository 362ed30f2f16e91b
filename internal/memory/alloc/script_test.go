package alloc

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/size"
)

// TestScripts runs testdata. Each case is "run capacity=SIZE [kind=KIND]" on a new
// pool (see newRig), then steps, and the invariants are checked after each:
//
//	alloc NAME SIZE     overdraw NAME SIZE    free NAME...
//	park NAME           free it under a stream that is busy until "resume"
//	limit SIZE          gate SIZE             occupy SIZE
//	expandable on|off   trim                  show
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			var capacity, kind string
			d.ScanArgs(t, "capacity", &capacity)
			d.MaybeScanArgs(t, "kind", &kind)
			s := script{t: t, blocks: map[string]Block{}}
			s.rig = newRig(s.size(capacity), kind)
			s.resume = s.device.Stall(1)
			for line := range strings.Lines(d.Input) {
				if err := s.step(strings.Fields(line)); err != nil {
					if oom := (*OutOfMemory)(nil); errors.As(err, &oom) && errors.Is(oom.Cause, driver.ErrOutOfMemory) {
						oom.Cause = errors.New("the device is full")
					}
					fmt.Fprintf(&s.out, "%s: %v\n", strings.TrimSpace(line), err)
				}
				if err := s.check(slices.Collect(maps.Values(s.blocks))); err != nil {
					t.Fatalf("%s: after %s: %v", d.Pos, line, err)
				}
			}
			s.show()
			s.resume()
			if err := s.finish(); err != nil {
				t.Fatalf("%s: %v", d.Pos, err)
			}
			return s.out.String()
		})
	})
}

type script struct {
	*rig
	t      *testing.T
	blocks map[string]Block
	resume func()
	out    strings.Builder
}

func (s *script) size(text string) int64 {
	n, err := size.Parse(text)
	if err != nil {
		s.t.Fatal(err)
	}
	return n
}

func (s *script) step(f []string) error {
	switch f[0] {
	case "alloc":
		b, err := s.Alloc(s.size(f[2]))
		if err != nil {
			return err
		}
		s.blocks[f[1]] = b
	case "overdraw":
		b, over, err := s.Overdraw(s.size(f[2]))
		if err != nil {
			return err
		}
		s.blocks[f[1]] = b
		fmt.Fprintf(&s.out, "%s: over=%t\n", f[1], over)
	case "free":
		for _, name := range f[1:] {
			s.Free(s.blocks[name])
			delete(s.blocks, name)
		}
	case "park":
		e, err := s.fencer().Record(1)
		s.Park(s.blocks[f[1]], []driver.Event{e})
		delete(s.blocks, f[1])
		return err
	case "resume":
		s.resume()
	case "limit":
		return s.SetLimit(s.size(f[1]))
	case "gate":
		s.gate.bound = s.size(f[1])
	case "occupy":
		s.device.Occupy(s.size(f[1]))
	case "expandable":
		return s.SetExpandable(f[1] == "on")
	case "trim":
		return s.Trim()
	case "show":
		s.show()
	default:
		s.t.Fatalf("unknown step %q", f[0])
	}
	return nil
}

func (s *script) show() {
	for _, name := range slices.Sorted(maps.Keys(s.blocks)) {
		b := s.blocks[name]
		if b.arena&fixed != 0 {
			fmt.Fprintf(&s.out, "%s in a segment; ", name)
			continue
		}
		fmt.Fprintf(&s.out, "%s at %s; ", name, size.Format(int64(b.Addr-s.arenas[b.arena].ranges[0])))
	}
	st := s.Stats()
	fmt.Fprintf(&s.out, "live %s, reserved %s, moved %d, calls %d\n", size.Format(st.Live), size.Format(st.Reserved), st.PageMoves, st.DriverCalls)
}
