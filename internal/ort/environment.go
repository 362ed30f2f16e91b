package ort

import (
	"context"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// probeModel is the least model that loads: y = Identity(x) on floats, in operator set 13.
var probeModel = []byte("\x08\x07" + // ir_version
	"\x3a\x2b" + // graph
	"\x0a\x10\x0a\x01x\x12\x01y\x22\x08Identity" + // node
	"\x12\x01g" + // name
	"\x5a\x09\x0a\x01x\x12\x04\x0a\x02\x08\x01" + // input
	"\x62\x09\x0a\x01y\x12\x04\x0a\x02\x08\x01" + // output
	"\x42\x02\x10\x0d") // opset_import

// lock takes r.loading, unless ctx ends first.
func (r *Runtime) lock(ctx context.Context) error {
	select {
	case r.loading <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *Runtime) unlock() { <-r.loading }

// startEnvironmentLocked makes the process's one environment, if there is none yet,
// with a pool of that many threads for sessions to share.
func (r *Runtime) startEnvironmentLocked(threads int) error {
	if r.env != 0 {
		return nil
	}
	r.malloc.fixThresholds()
	q := sequence{r: r}
	var threading uintptr
	q.call(fnCreateThreadingOptions, uintptr(unsafe.Pointer(&threading)))
	defer r.release(fnReleaseThreadingOptions, threading)
	q.call(fnSetGlobalIntraOpNumThreads, threading, uintptr(threads))
	q.call(fnSetGlobalInterOpNumThreads, threading, 1)
	// Nothing tells a shared pool that the last run has ended, so threads that spin
	// would take the job's cores from Go.
	q.call(fnSetGlobalSpinControl, threading, 0)
	q.call(fnCreateEnvWithGlobalThreadPools, logFatal, uintptr(unsafe.Pointer(dl.CString("berth"))), threading,
		uintptr(unsafe.Pointer(&r.env)))
	q.call(fnDisableTelemetryEvents, r.env)
	if q.err != nil {
		return q.err
	}
	// If another binding made the environment first, we got that one, which may have no pool.
	r.hasSharedThreads = true
	if r.probeLocked() != nil {
		r.hasSharedThreads = false
	}
	return nil
}

// probeLocked reports whether any model at all loads with the providers.
func (r *Runtime) probeLocked(providers ...Provider) error {
	s := &Session{r: r}
	defer s.Close()
	return s.createLocked(Config{Model: probeModel, Providers: providers})
}

// CheckCUDA loads the CUDA provider and the libraries that it needs, without taking a
// context on any device. It is for a process that loads no model: the threads that
// sessions share would be only one. The error matches [ErrProvider].
func (r *Runtime) CheckCUDA() error {
	r.loading <- struct{}{}
	defer r.unlock()
	if err := r.startEnvironmentLocked(1); err != nil {
		return err
	}
	// The provider's library parses its options. Adding it to a session would allocate.
	q := sequence{r: r}
	var options uintptr
	q.call(fnCreateCUDAProviderOptions, uintptr(unsafe.Pointer(&options)))
	defer r.release(fnReleaseCUDAProviderOptions, options)
	q.call(fnUpdateCUDAProviderOptions, options, 0, 0, 0)
	if q.err != nil {
		return r.providerError(CUDA, q.err)
	}
	return nil
}
