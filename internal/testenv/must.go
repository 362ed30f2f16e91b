package testenv

// Must returns value, and panics if err is not nil. It is for a test's set-up and for examples.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
