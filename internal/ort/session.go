package ort

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// Config says how to make a [Session].
type Config struct {
	Path  string
	Model []byte // the model itself, in place of Path

	// Threads is the size of the session's own thread pool. With 0 it shares the
	// process's pool, which the first session starts with Cores threads.
	Threads, Cores int

	Optimization Optimization
	Settings     map[string]string
	Providers    []Provider
	CustomOps    []string // paths of libraries

	Host    Allocator
	GPU     Allocator // nil for a session on the CPU
	Index   int       // of the CUDA device
	Weights []Weight
}

// IsReservedSetting reports whether a session setting would take memory out of our
// allocators, or keep a pointer to Config.Model.
func IsReservedSetting(key string) bool { return key == keyEnvAllocators || key == keyBorrowModel }

// A Weight replaces the model's initializer of that name with host memory that
// outlives the session.
type Weight struct {
	Name string
	Tensor
}

// A Tensor describes dense memory.
type Tensor struct {
	Type  ElementType
	Shape []int
	Addr  uintptr
	Bytes int64
}

// A Session is a loaded model. Runs may be concurrent.
type Session struct {
	Inputs   []Port // those without a default come first
	Outputs  []Port
	Metadata Metadata

	r         *Runtime
	handle    uintptr
	host, gpu *allocator
	weights   []uintptr
}

// NewSession loads a model. Loads take turns, and ctx ends the wait for one's turn.
func (r *Runtime) NewSession(ctx context.Context, c Config) (*Session, error) {
	if err := r.lock(ctx); err != nil {
		return nil, err
	}
	defer r.unlock()
	defer r.malloc.trim()
	if err := r.startEnvironmentLocked(c.Cores); err != nil {
		return nil, err
	}
	s := &Session{r: r}
	err := s.createLocked(c)
	if err == nil {
		err = s.describe()
	}
	if err != nil {
		s.Close()
		return nil, r.blameLocked(c, err)
	}
	return s, nil
}

// blameLocked tells a provider that does not start from a model that does not load.
// Both can fail in the same call.
func (r *Runtime) blameLocked(c Config, err error) error {
	if errors.Is(err, ErrProvider) {
		return err
	}
	for _, p := range c.Providers {
		if cause := r.probeLocked(p.on(c.Index)); cause != nil {
			return r.providerError(p.Name, cause)
		}
	}
	return err
}

// createLocked makes the OrtSession. The Session must be closed, even after an error.
func (s *Session) createLocked(c Config) (err error) {
	r := s.r
	if c.Host != nil {
		if s.host, err = r.newAllocator(c.Host, "Cpu", 0); err != nil {
			return err
		}
	}
	if c.GPU != nil {
		if s.gpu, err = r.newAllocator(c.GPU, "Cuda", c.Index); err != nil {
			return err
		}
	}
	var options uintptr
	if err := r.try(fnCreateSessionOptions, uintptr(unsafe.Pointer(&options))); err != nil {
		return err
	}
	defer r.release(fnReleaseSessionOptions, options)
	if err := s.configureLocked(options, c); err != nil {
		return err
	}
	for _, a := range []*allocator{s.host, s.gpu} {
		if a == nil {
			continue
		}
		if err := r.try(fnRegisterAllocator, r.env, uintptr(unsafe.Pointer(a))); err != nil {
			return err
		}
		// A session keeps the allocators that it was made with.
		defer r.try(fnUnregisterAllocator, r.env, a.memoryInfo) //nolint:errcheck // it was just registered
	}
	if c.Model != nil {
		return r.try(fnCreateSessionFromArray, r.env, uintptr(unsafe.Pointer(&c.Model[0])), uintptr(len(c.Model)), options,
			uintptr(unsafe.Pointer(&s.handle)))
	}
	return r.try(fnCreateSession, r.env, uintptr(unsafe.Pointer(dl.CString(c.Path))), options, uintptr(unsafe.Pointer(&s.handle)))
}

// configureLocked fills in an OrtSessionOptions.
func (s *Session) configureLocked(options uintptr, c Config) error {
	q := sequence{r: s.r}
	q.call(fnSetSessionLogSeverityLevel, options, logFatal)
	q.call(fnSetSessionGraphOptimizationLevel, options, uintptr(c.Optimization))
	if c.Threads == 0 && s.r.hasSharedThreads {
		q.call(fnDisablePerSessionThreads, options)
	} else {
		q.call(fnSetIntraOpNumThreads, options, uintptr(cmp.Or(c.Threads, c.Cores, 1)))
	}
	q.call(fnDisableCPUMemArena, options)
	// With memory patterns, the second run of a shape allocates unlike the first,
	// so the first would not measure it, and a pattern is kept for every shape.
	q.call(fnDisableMemPattern, options)

	settings := map[string]string{
		keyEnvAllocators: "1",
		keyStopSpinning:  "1", // threads that spin after the last run would take the job's cores from Go
	}
	maps.Copy(settings, c.Settings)
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		q.call(fnAddSessionConfigEntry, options, uintptr(unsafe.Pointer(dl.CString(key))),
			uintptr(unsafe.Pointer(dl.CString(settings[key]))))
	}
	for _, w := range c.Weights {
		var value uintptr
		q.newValue(s.host, w.Tensor, &value)
		s.weights = append(s.weights, value)
		q.call(fnAddInitializer, options, uintptr(unsafe.Pointer(dl.CString(w.Name))), value)
	}
	if q.err != nil {
		return q.err
	}
	for _, path := range c.CustomOps {
		if err := s.r.try(fnRegisterCustomOpsLibraryV2, options, uintptr(unsafe.Pointer(dl.CString(path)))); err != nil {
			return fmt.Errorf("the custom operators in %s do not load: %w", path, err)
		}
	}
	for _, p := range c.Providers {
		if err := s.r.appendProvider(options, p.on(c.Index)); err != nil {
			return err
		}
	}
	return nil
}

// newValue wraps t, which lies on a's device, without copying it.
func (s *sequence) newValue(a *allocator, t Tensor, value *uintptr) {
	shape := make([]int64, len(t.Shape))
	for i, d := range t.Shape {
		shape[i] = int64(d)
	}
	s.call(fnCreateTensorWithDataAsOrtValue, a.memoryInfo, t.Addr, uintptr(t.Bytes),
		uintptr(unsafe.Pointer(unsafe.SliceData(shape))), uintptr(len(shape)), uintptr(t.Type), uintptr(unsafe.Pointer(value)))
}

// Close frees the session. Every [Call] must have been closed.
func (s *Session) Close() {
	s.r.release(fnReleaseSession, s.handle)
	for _, value := range s.weights {
		s.r.release(fnReleaseValue, value)
	}
	s.r.closeAllocator(s.host)
	s.r.closeAllocator(s.gpu)
	s.r.malloc.trim()
}
