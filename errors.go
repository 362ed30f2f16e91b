package berth

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/berth/berth/internal/text/errtext"
)

// The kinds of failure. Test for them with [errors.Is], never with ==: the errors that
// are returned add the figures and the remedy, in words that may change.
var (
	// ErrFreed means that a tensor is nil, or was freed by a call, its scope or its Manager.
	ErrFreed = errors.New("berth: tensor is already freed")

	// ErrBorrowed means that a borrow or a copy in progress holds memory in place.
	ErrBorrowed = errors.New("berth: tensor is borrowed")

	// ErrPinned means that a pinned or wrapped tensor would have to change devices.
	ErrPinned = errors.New("berth: tensor is pinned")

	// ErrDType means an element type that is invalid or not the one needed, or memory
	// that is not aligned for it.
	ErrDType = errors.New("berth: wrong dtype")

	// ErrShape means a shape that is invalid, overflows, or is not the one needed.
	ErrShape = errors.New("berth: wrong shape")

	// ErrNotHost means that the CPU cannot address a tensor's memory.
	ErrNotHost = errors.New("berth: memory is not on the host")

	// ErrNoTensors means that [Tensors] finds nothing in a value.
	ErrNoTensors = errors.New("berth: value holds no tensors")

	// ErrUnavailable means that a device, or a library that it needs, is missing or broken.
	ErrUnavailable = errors.New("berth: device is unavailable")

	// ErrOutOfMemory means that a device or its limit has no room. Where an allocation,
	// a reservation or a placement was refused, the error is an [*OutOfMemoryError].
	ErrOutOfMemory = errors.New("berth: out of memory")

	// ErrBusy means that a lease cannot be had now, but could be later.
	ErrBusy = errors.New("berth: devices are busy")

	// ErrClosed means that a Manager or Scope is closed, a Buffer is released, or one of
	// these or a Handle is nil or the zero value.
	ErrClosed = errors.New("berth: already closed")
)

// nilArgument is the error for a nil function, reader, writer or context.
func nilArgument(what string) error { return fmt.Errorf("berth: the %s is nil; pass one", what) }

// checkContext returns an error unless ctx allows more work.
func checkContext(ctx context.Context, doing string) error {
	if ctx == nil {
		return nilArgument("context")
	}
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("berth: stopped %s: %w", doing, err)
	}
	return nil
}

// errorf returns an error that matches kind, and whatever format wraps with %w.
func errorf(kind error, format string, args ...any) error {
	return errtext.Newf(kind, "berth: "+format, args...)
}

// An OutOfMemoryError says where a device's memory has gone. It matches
// [ErrOutOfMemory].
type OutOfMemoryError struct {
	Device      Device
	Requested   Size
	Total, Free Size // of the device; zero where the driver would not say
	Live        Size // in this Manager's tensors
	Cached      Size // reserved by this Manager but not live
	LargestGap  Size // the largest piece of Cached; zero where placement refused
	Others      Size // in use by other processes, other libraries and the driver
	SetAside    Size // by Handle.Reserve, and not yet used
	Leased      Size // free, but promised to other jobs
	Headroom    Size // left alone by Send and Place; zero for a plain allocation
	Limit       Size // from Handle.SetLimit; zero for none
}

// Error gives the figures and the ways out.
func (e *OutOfMemoryError) Error() string {
	var b strings.Builder
	fmt.Fprintf(&b, "berth: %s is out of memory: asked for %s, %s free of %s (%s live, %s cached",
		e.Device, e.Requested, e.Free, e.Total, e.Live, e.Cached)
	if e.LargestGap > 0 {
		fmt.Fprintf(&b, " with a largest gap of %s", e.LargestGap)
	}
	fmt.Fprintf(&b, ", %s held by others", e.Others)
	if e.SetAside > 0 {
		fmt.Fprintf(&b, ", %s set aside by Reserve", e.SetAside)
	}
	if e.Leased > 0 {
		fmt.Fprintf(&b, ", %s leased to other jobs", e.Leased)
	}
	if e.Headroom > 0 {
		fmt.Fprintf(&b, ", %s kept as headroom", e.Headroom)
	}
	switch {
	case e.Total > 0 && e.Requested > e.Total:
		b.WriteString("); that is more than the whole device, so ask for less or choose a larger one")
	case e.Limit > 0:
		fmt.Fprintf(&b, ", limit %s); free tensors, choose another device, or raise the limit with Handle.SetLimit", e.Limit)
	default:
		b.WriteString("); free tensors, choose another device, or wait for room with Manager.Acquire")
	}
	return b.String()
}

// Is reports whether target is [ErrOutOfMemory].
func (e *OutOfMemoryError) Is(target error) bool { return target == ErrOutOfMemory }

// appendError returns err unchanged, unless a later step has failed too.
func appendError(err, later error) error {
	if later == nil {
		return err
	}
	return errors.Join(err, later)
}

// finally returns the errors of fn and of end, which is called even if fn panics.
func finally(fn, end func() error) (err error) {
	defer func() { err = appendError(err, end()) }()
	return fn()
}
