package ledger

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/berth/berth/internal/text/size"
)

// A Cause is the kind of reason for which a request waits.
type Cause int

const (
	// NoRoom means that it will fit when enough leases have ended.
	NoRoom Cause = iota
	// Behind means that there is room, but it is kept for an earlier request.
	Behind
	// Outsiders means that it would not fit even if every lease ended. Later
	// requests pass it meanwhile.
	Outsiders
)

// A Status says why a request has not been granted.
type Status struct {
	Place  int // in line, from 1
	Cause  Cause
	Reason string // such as "need 20.0 GiB, best is 11.0 GiB on cuda:1"
}

// String gives "1st in line: need 20.0 GiB, best is 11.0 GiB on cuda:1".
func (s Status) String() string { return Ordinal(s.Place) + " in line: " + s.Reason }

// Ordinal returns "1st", "2nd" and so on.
func Ordinal(n int) string {
	suffix := "th"
	if last := n % 10; last >= 1 && last <= 3 && n%100/10 != 1 {
		suffix = [...]string{"st", "nd", "rd"}[last-1]
	}
	return fmt.Sprint(n, suffix)
}

// A BusyError is a refusal for lack of room now. It matches [ErrBusy].
type BusyError struct{ Status }

func (e *BusyError) Error() string { return e.Reason }

// Is reports whether target is [ErrBusy].
func (e *BusyError) Is(target error) bool { return target == ErrBusy }

func (w *want) need() string {
	switch {
	case w.Whole && w.Count == 1:
		return "need an idle GPU"
	case w.Whole:
		return fmt.Sprintf("need %d idle GPUs", w.Count)
	case w.Count == 1:
		return "need " + size.Format(w.Bytes)
	}
	return fmt.Sprintf("need %s on each of %d devices", size.Format(w.Bytes), w.Count)
}

// explain words the verdict for w, which must not have been applied yet.
func (p *plan) explain(w *want, v verdict, place int) Status {
	s := Status{Place: place, Reason: w.need()}
	books, _ := p.candidates(w)
	books = slices.DeleteFunc(books, func(b *book) bool { return b.err == nil && b.capacity(w.Headroom) < w.Bytes })
	fitting := 0
	for _, b := range books {
		if p.fits(w, b) {
			fitting++
		}
	}
	switch {
	case len(books) == 0:
		s.Reason += ", on devices not visible here"
	case fitting >= w.Count:
		s.Cause = Behind
		s.Reason += ", but the room is kept for an earlier job"
	case fitting > 0:
		s.Reason += fmt.Sprintf(", only %d can be had", fitting)
	case w.Whole:
		s.Reason += ", none is idle"
	default:
		best := slices.MaxFunc(books, func(a, b *book) int { return cmp.Compare(p.room(w, a), p.room(w, b)) })
		s.Reason += fmt.Sprintf(", best is %s on %s", size.FormatBelow(p.room(w, best), w.Bytes), best.Name)
	}
	if v.aside {
		s.Cause = Outsiders
		s.Reason += "; held up by use outside the queue"
	}
	return s
}

// tooLarge is an error that matches ErrTooLarge and has its own words.
type tooLarge string

func (e tooLarge) Error() string      { return string(e) }
func (tooLarge) Is(target error) bool { return target == ErrTooLarge }

// possible returns an error if the devices could not serve w even when empty.
func (s *scan) possible(w *want) error {
	large, largest := 0, s.books[0]
	var broken error
	for _, b := range s.books {
		if b.err != nil {
			broken = b.err
		} else if w.Whole || b.capacity(w.Headroom) >= w.Bytes {
			large++
		}
		if b.total > largest.total {
			largest = b
		}
	}
	switch {
	case large >= w.Count:
		return nil
	case broken != nil:
		return broken
	case large > 0:
		return tooLarge(fmt.Sprintf("%s, which can never fit: only %d of the %d are that large; ask for less or for fewer", w.need(), large, len(s.books)))
	}
	has := fmt.Sprintf("%s has %s", largest.Name, size.FormatBelow(largest.capacity(w.Headroom), w.Bytes))
	if len(s.books) > 1 {
		has = "the largest, " + largest.Name + "," + has[len(largest.Name):]
	}
	switch {
	case w.Headroom > 0:
		has += " after headroom"
	case largest.Reserved > 0:
		has += " after what its driver keeps"
	}
	return tooLarge(fmt.Sprintf("%s, which can never fit: %s; ask for less", w.need(), has))
}
