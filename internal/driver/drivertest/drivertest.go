// Package drivertest is the conformance suite that every back end passes. It does
// not import package testing, so that `berth doctor --test` can run the same
// checks on a user's own devices.
//
// The checks take under 64 MiB of a device, and assume nothing about what other
// processes do with the rest.
package drivertest

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/errtext"
)

// A Check tests one part of the driver contract.
type Check struct {
	Name string
	run  func(*session)
}

// Checks returns the suite, simplest first.
func Checks() []Check {
	return []Check{
		{"describe", checkDescription},
		{"round trip", checkRoundTrip},
		{"separate blocks", checkSeparate},
		{"out of memory", checkOutOfMemory},
		{"zero", checkZero},
		{"copy", checkCopy},
		{"strided copy", checkStrided},
		{"peer copy", checkPeerCopy},
		{"host view", checkHostView},
		{"map pages", checkMap},
		{"move pages", checkMove},
		{"events", checkEvents},
		{"staging", checkStaging},
		{"goroutines", checkGoroutines},
		{"close", checkClose},
	}
}

// Run runs the check on d, in contexts of its own that it closes. The peer is
// another device to copy to and from, or nil. If the check does not apply, the
// error says why and matches [errors.ErrUnsupported].
func (c Check) Run(d, peer driver.Device) error {
	s := &session{dev: d, peer: peer}
	err := catch(func() {
		s.ctx = s.open(d)
		c.run(s)
	})
	for _, ctx := range s.opened {
		if closed := ctx.Close(); closed != nil && (err == nil || errors.Is(err, errors.ErrUnsupported)) {
			err = fmt.Errorf("closing: %w", closed)
		}
	}
	return err
}

// A session is the state of one check.
type session struct {
	dev, peer driver.Device
	ctx       driver.Context
	opened    []driver.Context
}

// A check ends at its first failure by panicking with a stop, which catch turns
// back into an error. That keeps each check a plain list of steps.
type stop struct{ err error }

func catch(fn func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case stop:
			err = r.err
		default:
			panic(r)
		}
	}()
	fn()
	return nil
}

func do(err error) {
	if err != nil {
		panic(stop{err})
	}
}

func must[T any](v T, err error) T {
	do(err)
	return v
}

func require(ok bool, format string, args ...any) {
	if !ok {
		do(fmt.Errorf(format, args...))
	}
}

// skipped returns the error of a check that does not apply.
func skipped(why string) error { return errtext.Newf(errors.ErrUnsupported, "%s", why) }

// capability returns ctx as a T, or skips the check.
func capability[T any](ctx driver.Context, what string) T {
	c, ok := ctx.(T)
	if !ok {
		do(skipped("the device has no " + what))
	}
	return c
}

func (s *session) open(d driver.Device) driver.Context {
	ctx := must(d.Open())
	s.opened = append(s.opened, ctx)
	return ctx
}

// pattern returns n bytes that differ for each seed and at each offset.
func pattern(seed int, n int64) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

// filled returns a new block that holds data.
func filled(ctx driver.Context, data []byte) driver.Addr {
	a := must(ctx.Alloc(int64(len(data))))
	do(ctx.Write(a, data))
	return a
}

// expect reads the device at a and compares it with want.
func expect(ctx driver.Context, a driver.Addr, want []byte, after string) {
	got := make([]byte, len(want))
	do(ctx.Read(got, a))
	same(got, want, after)
}

func same(got, want []byte, after string) {
	if bytes.Equal(got, want) {
		return
	}
	for i := range want {
		require(got[i] == want[i], "after %s, byte %d of %d is %#02x and should be %#02x", after, i, len(want), got[i], want[i])
	}
}
