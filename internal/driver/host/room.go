package host

import (
	"fmt"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/size"
)

// room refuses requests that the kernel would grant and later answer by killing
// the process. Where memory cannot be measured it refuses nothing.
//
// Measuring reads several files, so one measurement covers requests up to an
// eighth of the free memory that it found. A refusal always measures anew.
type room struct {
	memory func() (total, free int64, err error)
	held   int64 // bytes in blocks and pages, touched or not
	total  int64 // as last measured
	credit int64 // bytes that may be granted before measuring again
}

// fitsTotal checks that n more bytes could ever be touched along with those held.
func (r *room) fitsTotal(n int64) error {
	if n <= r.total-r.held {
		return nil
	}
	total, free, err := r.memory()
	if err != nil {
		return nil //nolint:nilerr // see the type's comment
	}
	r.total, r.credit = total, free/8
	if n > total-r.held {
		return fmt.Errorf("host: %s on top of %s is more than the %s that this process may use: %w",
			size.Format(n), size.Format(r.held), size.Format(total), driver.ErrOutOfMemory)
	}
	return nil
}

// fitsFree checks that n more bytes can be touched now.
func (r *room) fitsFree(n int64) error {
	if !freeIsBinding {
		return nil
	}
	if n > r.credit {
		total, free, err := r.memory()
		if err != nil {
			return nil //nolint:nilerr // see the type's comment
		}
		if n > free {
			return fmt.Errorf("host: %s is more than the %s available: %w", size.Format(n), size.Format(free), driver.ErrOutOfMemory)
		}
		r.total, r.credit = total, free/8
	}
	r.credit -= n
	return nil
}
