package tensorfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/transfer"
)

// A load has three steps. It allocates every tensor first, so that one which cannot
// fit fails before any reading. It then cuts the reading into jobs for each device
// (plan.go), and runs them on several goroutines (fill.go).

var errNoContext = errors.New("tensorfile: the context is nil; pass context.Background()")

// Load reads the named tensors, or with no names all of them, into memory from a.
// If it fails, or ctx ends, it frees what it allocated. It checks the checksums of
// what it reads, and that the file has not changed since it was opened.
//
// Each name gets its own [berth.Tensor], named after it; tied entries are views
// of one storage. Names fail as in [File.Reader]. With no names, a file that has
// anything [File.Unsupported] is an error, so that nothing is left out unnoticed.
func (f *File) Load(ctx context.Context, a berth.Allocator, names ...string) (map[string]*berth.Tensor, error) {
	return f.load(ctx, a, names, nil)
}

type progressKey struct{}

// WithProgress returns a context under which Load, LoadInto and Map call fn each
// time they have finished n more bytes. The calls of one load never overlap, and
// add up to the size of its tensors, with tied entries counted once.
func WithProgress(ctx context.Context, fn func(n berth.Size)) context.Context {
	if ctx == nil {
		return nil // for the load to refuse
	}
	return context.WithValue(ctx, progressKey{}, fn)
}

// A router is an allocator that chooses a device for each name. With one, shard.Load
// fills all its devices in a single load, side by side.
type router interface {
	HandleFor(name string) *berth.Handle
}

// A target is a tensor to fill.
type target struct {
	src *stored.Tensor
	dst *berth.Tensor
}

type loader struct {
	file    *format.File
	tensors map[string]*berth.Tensor
	targets map[*transfer.Port][]*target // by device
	checker stored.Checker

	progress  func(berth.Size)
	reporting sync.Mutex
	holding   sync.Mutex // locked while a whole tensor is held in memory beside its target
}

// load maps what m can map, if there is an m, and reads the rest.
func (f *File) load(ctx context.Context, a berth.Allocator, names []string, m *mapper) (map[string]*berth.Tensor, error) {
	if ctx == nil {
		return nil, errNoContext
	}
	if a == nil {
		return nil, errors.New("tensorfile: there is no allocator; pass a Handle or a Scope")
	}
	sources, err := f.choose(names)
	if err != nil {
		return nil, err
	}
	if err := f.file.Prepare(ctx, sources...); err != nil {
		return nil, prefixed(err)
	}
	l := loader{file: f.file, tensors: make(map[string]*berth.Tensor, len(sources)), targets: map[*transfer.Port][]*target{}}
	l.progress, _ = ctx.Value(progressKey{}).(func(berth.Size))
	if err = l.allocate(ctx, a, sources, m); err == nil {
		err = l.fill(ctx)
	}
	if err != nil {
		freeErr := berth.Free(l.tensors)
		return nil, errors.Join(prefixed(f.file.ExplainOverflow(ctx, sources, err)), freeErr)
	}
	return l.tensors, nil
}

// choose returns the tensors with the given names, in the order they are stored.
func (f *File) choose(names []string) ([]*stored.Tensor, error) {
	if err := f.usable(); err != nil {
		return nil, err
	}
	var sources []*stored.Tensor
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		t, err := f.file.Find(name)
		if err != nil {
			return nil, prefixed(err)
		}
		sources = append(sources, t)
	}
	if len(names) == 0 {
		if err := f.file.Refuse(f.file.Unsupported, "name the tensors to load"); err != nil {
			return nil, prefixed(err)
		}
		sources = slices.Clone(f.file.Tensors)
	}
	slices.SortStableFunc(sources, f.file.CompareStored)
	return sources, nil
}

func (l *loader) allocate(ctx context.Context, a berth.Allocator, sources []*stored.Tensor, m *mapper) error {
	// Tied tensors share their memory if they share a device.
	type tie struct {
		first  *stored.Tensor
		handle *berth.Handle // nil without a router
	}
	shared := map[tie]*berth.Tensor{}
	isFirst := map[*stored.Tensor]bool{}
	for _, first := range l.file.Ties {
		isFirst[first] = true
	}
	routes, isRouted := a.(router)
	for _, src := range sources {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		key := tie{first: cmp.Or(l.file.Ties[src], src)}
		if isRouted {
			key.handle = routes.HandleFor(src.Name)
			a = key.handle
		}
		var t *berth.Tensor
		var err error
		switch {
		case shared[key] != nil:
			t, err = shared[key].Reshape(src.Shape...)
		case m != nil && isMappable(src):
			if t, err = m.wrap(src); err == nil {
				l.report(src.Bytes())
			}
		default:
			t, err = l.addTarget(a, src)
		}
		if err != nil {
			return l.file.Blame(src, err)
		}
		t.SetName(src.Name)
		l.tensors[src.Name] = t
		if isFirst[key.first] {
			shared[key] = t
		}
	}
	return nil
}

// addTarget allocates a tensor for src, to be filled later.
func (l *loader) addTarget(a berth.Allocator, src *stored.Tensor) (*berth.Tensor, error) {
	dst, err := a.Empty(berth.DType(src.DType), src.Shape...)
	if err != nil || src.Bytes() == 0 {
		return dst, err
	}
	t := &target{src, dst}
	err = t.withSpan(func(s transfer.Span) error {
		if s.Len != src.Bytes() {
			return fmt.Errorf("the allocator gave %v for it: %w", dst, berth.ErrShape)
		}
		l.targets[s.Port] = append(l.targets[s.Port], t)
		return nil
	})
	if err != nil {
		return nil, errors.Join(err, dst.Free())
	}
	return dst, nil
}

// withSpan calls fn with the target's memory, which stays in place meanwhile.
func (t *target) withSpan(fn func(transfer.Span) error) error {
	var fnErr error // kept apart, as ReadFrom would call it a failure of the tensor
	_, err := t.dst.ReadFrom(transfer.Filler(func(s transfer.Span) error {
		fnErr = fn(s)
		return nil
	}))
	return cmp.Or(fnErr, err)
}

func (l *loader) report(n int64) {
	if l.progress != nil && n > 0 {
		l.reporting.Lock()
		defer l.reporting.Unlock()
		l.progress(berth.Size(n))
	}
}
