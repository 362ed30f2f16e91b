//go:build !linux

package diskfile

// Only Linux has direct I/O here.

type directReader struct{}

func newDirectReader(*File) *directReader { return nil }

func (*directReader) isCold(_, _ int64) bool { return false }

func (*directReader) read([]byte, int64) int64 { return 0 }

func (*directReader) close() {}

// IsRemote reports whether the file is known to lie on a network file system.
func (*File) IsRemote() bool { return false }

func preferHugePages([]byte) {}

func (*File) readCached([]byte, int64) int { return 0 }
