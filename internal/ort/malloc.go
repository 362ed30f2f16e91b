package ort

// The runtime parses a model into memory from malloc, and frees most of it before the
// load returns. glibc keeps what is freed: it raises its threshold for mapping a block
// on its own to the largest block freed so far, up to 32 MiB, and from then on each
// thread's arena holds on to twice that. A process that cycles through models would grow
// to many times its budget. So we fix the threshold, and trim the arenas whenever a
// session has been made or closed. Other C libraries lack one function or both, and
// need neither.

import "github.com/berth/berth/internal/driver/dl"

const (
	optionMmapThreshold = ^uintptr(2) // M_MMAP_THRESHOLD, which is -3
	optionTrimThreshold = ^uintptr(0) // M_TRIM_THRESHOLD, which is -1

	// largeBlock is the size from which a freed block goes straight back to the system.
	largeBlock = 1 << 20
)

// A malloc holds the functions that tune glibc's allocator. Both are 0 elsewhere.
type malloc struct{ mallopt, mallocTrim dl.Func }

// findMalloc looks in the C library that lib is linked with.
func findMalloc(lib *dl.Library) malloc {
	mallopt, optErr := lib.Lookup("mallopt")
	mallocTrim, trimErr := lib.Lookup("malloc_trim")
	if optErr != nil || trimErr != nil {
		return malloc{}
	}
	return malloc{mallopt, mallocTrim}
}

// fixThresholds applies to the whole process.
func (m malloc) fixThresholds() {
	if m.mallopt != 0 {
		m.mallopt.Call(optionMmapThreshold, largeBlock)
		m.mallopt.Call(optionTrimThreshold, largeBlock)
	}
}

// trim gives the system the free pages that lie between blocks in use.
func (m malloc) trim() {
	if m.mallocTrim != 0 {
		m.mallocTrim.Call(0)
	}
}
