package alloc

import (
	"errors"
	"fmt"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/size"
)

// ErrClosed is the error of a pool that has been closed.
var ErrClosed = errors.New("alloc: the pool is closed")

// OutOfMemory is the error for a request that found no room. It matches
// [driver.ErrOutOfMemory] and its Cause.
type OutOfMemory struct {
	Requested, Live, Reserved int64
	LargestGap                int64 // the largest cached range
	Limit                     int64 // 0 is none
	Cause                     error // the driver's or the Gate's refusal; nil if the limit refused
}

func (e *OutOfMemory) Error() string {
	s := fmt.Sprintf("alloc: out of memory: asked for %s with %s live and %s cached (largest gap %s)",
		size.Format(e.Requested), size.Format(e.Live), size.Format(e.Reserved-e.Live), size.Format(e.LargestGap))
	if e.Limit > 0 {
		s += " under a limit of " + size.Format(e.Limit)
	}
	if e.Cause != nil && e.Cause != driver.ErrOutOfMemory { //nolint:errorlint // only the bare error adds nothing
		s += ": " + e.Cause.Error()
	}
	return s
}

// Is reports whether target is [driver.ErrOutOfMemory].
func (e *OutOfMemory) Is(target error) bool { return target == driver.ErrOutOfMemory }

// Unwrap returns the Cause.
func (e *OutOfMemory) Unwrap() error { return e.Cause }

// A refusal is one step's "no room", after which a miss tries its next step.
// Any other error ends the miss.
type refusal struct {
	cause error
	final bool // no parked block could change it
}

func (refusal) Error() string { return "alloc: no room" }

func asRefusal(err error) (refusal, bool) {
	r, ok := err.(refusal) //nolint:errorlint // a refusal is never wrapped
	return r, ok
}

func refused(err error) bool {
	_, ok := asRefusal(err)
	return ok
}

// driverError sorts the failure of a driver call that takes memory.
func driverError(doing string, err error) error {
	if errors.Is(err, driver.ErrOutOfMemory) {
		return refusal{cause: err}
	}
	return fmt.Errorf("alloc: %s: %w", doing, err)
}

// explain turns a refusal into the error that callers see.
func (p *Pool) explain(n int64, err error) error {
	r, ok := asRefusal(err)
	if !ok {
		return err
	}
	e := &OutOfMemory{Requested: n, Live: p.stats.Live, Reserved: p.stats.Reserved, Limit: p.stats.Limit, Cause: r.cause}
	for i := range p.arenas {
		e.LargestGap = max(e.LargestGap, p.arenas[i].largestGap())
	}
	return e
}

// largestGap returns the longest stretch that is both free and backed by memory.
func (a *arena) largestGap() (largest int64) {
	for ref := range a.index.Descending() {
		e := a.index.At(ref)
		if e.Size <= largest {
			continue
		}
		largest = max(largest, e.Ready)
		var start, end int64
		for i := a.pageAt(e.Addr + e.Ready); i < len(a.pages) && a.pages[i].addr < e.End(); i++ {
			if a.pages[i].addr != end {
				start = a.pages[i].addr
			}
			end = a.pages[i].end()
			largest = max(largest, min(end, e.End())-start)
		}
	}
	return largest
}
