package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"unsafe"
)

// A primary is a device's primary context, which every library in the process shares.
type primary struct {
	lib    library
	card   shownCard
	handle uintptr // a CUcontext, once retained
}

// findPrimary starts CUDA in this process, and finds a device there by its UUID.
func findPrimary(uuid string) (*primary, error) {
	lib, a := startHere()
	for _, card := range a.Cards {
		if strings.HasSuffix(uuid, card.UUID) {
			return &primary{lib: lib, card: card}, nil
		}
	}
	forgetAll() // the answer that named the card is out of date
	if a.Failure != "" {
		return nil, errors.New(a.Failure)
	}
	return nil, fmt.Errorf("CUDA no longer shows %s; see berth doctor", uuid)
}

// retain takes a reference to the context. The first one in a process creates it.
func (p *primary) retain() error {
	var handle uintptr
	err := p.lib.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&handle)), p.card.Handle)
	p.handle = handle
	return err
}

func (p *primary) release() error { return p.lib.call("cuDevicePrimaryCtxRelease_v2", p.card.Handle) }

// within runs fn with the context current. That is a property of the OS thread,
// so the goroutine stays on it, and the thread is left as it was found.
func (p *primary) within(fn func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := p.lib.call("cuCtxPushCurrent_v2", p.handle); err != nil {
		return err
	}
	err := fn()
	// What fn did stands whatever this says, and the next push covers a stale context.
	var popped uintptr
	_ = p.lib.call("cuCtxPopCurrent_v2", uintptr(unsafe.Pointer(&popped)))
	return err
}

// memory is cheap while the device is open. Otherwise it creates a context for the
// moment, whose own cost is missing from what it finds free.
func (p *primary) memory() (total, free int64, err error) {
	err = p.retain()
	if errors.Is(err, outOfMemory) || errors.Is(err, deviceUnavailable) {
		return p.card.Total, 0, nil
	}
	if err != nil {
		return 0, 0, err
	}
	err = p.within(func() error {
		return p.lib.call("cuMemGetInfo_v2", uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	})
	return total, free, errors.Join(err, p.release())
}

func (p *primary) location() memLocation { return memLocation{locationDevice, int32(p.card.Handle)} }
