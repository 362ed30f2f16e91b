// Package errtext makes errors that match a sentinel without repeating its text.
package errtext

import "fmt"

// Newf is [fmt.Errorf] for an error that also matches sentinel under [errors.Is].
func Newf(sentinel error, format string, args ...any) error {
	return &matching{sentinel: sentinel, err: fmt.Errorf(format, args...)}
}

type matching struct{ sentinel, err error }

func (m *matching) Error() string   { return m.err.Error() }
func (m *matching) Unwrap() []error { return []error{m.sentinel, m.err} }
