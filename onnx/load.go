package onnx

// A load first reserves the model's estimated size, so that loads at the same time cannot
// pass the limit together. The runtime's allocations draw on that reservation. Weights
// that it keeps in memory of its own are charged to it afterwards, and what is left over
// is given up. The copy of the file that the runtime parses is not reserved: loads take
// turns in the runtime, so there is only one such copy at a time.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// Load reads the model at path. The Model must be closed, before m is.
//
// The error matches [berth.ErrUnavailable] if the runtime is missing or cannot use the
// device. If the weights do not fit, it waits for room as long as the Manager's retries
// last, and the error is then a [*berth.OutOfMemoryError].
func Load(m *berth.Manager, path string, o Options) (*Model, error) {
	return LoadContext(context.Background(), m, path, o)
}

// LoadContext is [Load] that gives up when ctx ends. The runtime itself cannot be
// interrupted, so that may take as long as it needs to load the model.
func LoadContext(ctx context.Context, m *berth.Manager, path string, o Options) (*Model, error) {
	l := loading{manager: m, options: o, path: path}
	return l.load(ctx, func() (*source, error) { return openPath(path) })
}

// LoadBytes is [LoadContext] for a model in memory, which is not kept. A model with
// external data needs [LoadFS].
func LoadBytes(ctx context.Context, m *berth.Manager, model []byte, o Options) (*Model, error) {
	l := loading{manager: m, options: o, path: "model"}
	return l.load(ctx, func() (*source, error) { return openBytes(model) })
}

// LoadFS is [LoadContext] for a model in a file system such as an [embed.FS]. If it has
// external data, its files pass through a temporary folder.
func LoadFS(ctx context.Context, m *berth.Manager, fsys fs.FS, name string, o Options) (*Model, error) {
	l := loading{manager: m, options: o, path: name}
	return l.load(ctx, func() (*source, error) { return openFS(fsys, name) })
}

// A Loader loads ONNX models for a modelcache.Cache, on the cache's device.
type Loader struct {
	Manager *berth.Manager
	Options Options // its Device must be zero or the cache's
}

// Size estimates what the model at path will hold once it is loaded.
func (l Loader) Size(path string) (berth.Size, error) {
	src, err := openPath(path)
	if err != nil {
		return 0, loadError(path, err)
	}
	defer src.close()
	return berth.Size(src.loadedSize()), nil
}

// Load loads the model at path into the room that s has reserved.
func (l Loader) Load(ctx context.Context, s *berth.Scope, path string) (*Model, error) {
	device := s.Handle().Device()
	if device.IsZero() {
		return nil, errors.New("onnx: the Loader needs a scope on a device; give it to modelcache.New")
	}
	wanted, err := l.Manager.Handle(cmp.Or(l.Options.Device, device))
	if err != nil {
		return nil, fmt.Errorf("onnx: the Loader needs the cache's Manager: %w", err)
	}
	if wanted != s.Handle() {
		return nil, fmt.Errorf("onnx: the Loader is not for the cache's %v; give it the same Manager, and no Device", device)
	}
	l.Options.Device = device
	job := loading{manager: l.Manager, options: l.Options, path: path, reserved: s}
	return job.load(ctx, func() (*source, error) { return openPath(path) })
}

// A loading is one call of a Load function.
type loading struct {
	manager  *berth.Manager
	options  Options
	path     string       // for messages
	reserved *berth.Scope // a cache's room for the model, or nil

	runtime *ort.Runtime
	config  ort.Config
	source  *source
}

func loadError(path string, err error) error {
	if path == "" {
		return errors.New("onnx: the model's path is empty; give that of a .onnx file")
	}
	return fmt.Errorf("onnx: loading %s: %w", text.Safe(path), err)
}

func (l *loading) load(ctx context.Context, open func() (*source, error)) (model *Model, err error) {
	if l.manager == nil {
		return nil, errors.New("onnx: Load needs a Manager, such as berth.Default()")
	}
	if ctx == nil {
		return nil, errors.New("onnx: the context is nil; pass one")
	}
	if l.runtime, err = ort.Open(); err != nil {
		return nil, errtext.Newf(berth.ErrUnavailable, "onnx: %v", err)
	}
	if l.config, err = l.options.sessionConfig(l.runtime); err != nil {
		return nil, err
	}
	h, err := l.manager.Handle(l.options.Device)
	if err != nil {
		return nil, err
	}
	if l.source, err = open(); err != nil {
		return nil, loadError(l.path, err)
	}
	defer l.source.close()

	model, err = l.loadOn(ctx, h)
	if errors.Is(err, berth.ErrUnavailable) && l.mayFallBackFrom(h) {
		l.manager.Logger().Warn("onnx: using the CPU; set Options.Device to choose",
			"model", text.Safe(l.path), "instead_of", h.Device(), "reason", err)
		if h, err = l.manager.Handle(berth.CPU()); err == nil {
			model, err = l.loadOn(ctx, h)
		}
	}
	if err != nil {
		return nil, loadError(l.path, err)
	}
	return model, nil
}

// mayFallBackFrom reports whether h is a GPU that the caller did not ask for.
func (l *loading) mayFallBackFrom(h *berth.Handle) bool {
	return h.Device().Kind() != berth.KindCPU && l.options.Device.IsZero() && !l.listsCUDA()
}

func (l *loading) listsCUDA() bool {
	return slices.ContainsFunc(l.config.Providers, ort.Provider.UsesCUDA)
}

// checkDevice says if the runtime, with the chosen providers, cannot use d.
func (l *loading) checkDevice(d berth.Device) error {
	_, hasCUDA := l.runtime.FindProvider(ort.CUDA)
	var why string
	switch kind := d.Kind(); {
	case kind == berth.KindCPU && l.listsCUDA():
		why = "CUDA and TensorRT need a CUDA device; choose one, or leave them out of Options.Providers"
	case kind == berth.KindCPU:
		return nil
	case kind != berth.KindCUDA:
		why = "a model's tensors are on the CPU or on CUDA; choose the CPU, with CoreML in Options.Providers on a Mac"
	case !hasCUDA:
		why = fmt.Sprintf("%s is a CPU build of ONNX Runtime; set %s to a CUDA build, or choose the CPU", l.runtime.Path, ort.Variable)
	default:
		return nil
	}
	return errtext.Newf(berth.ErrUnavailable, "cannot use %v: %s", d, why)
}

func (l *loading) loadOn(ctx context.Context, h *berth.Handle) (*Model, error) {
	if err := cmp.Or(ctx.Err(), l.checkDevice(h.Device())); err != nil {
		return nil, err
	}
	scope, err := l.reserve(ctx, h)
	if err != nil {
		return nil, err
	}
	s := &session{
		name:    text.Safe(filepath.Base(l.path)),
		manager: l.manager,
		handle:  h,
		onGPU:   h.Device().Kind() == berth.KindCUDA,
		cached:  l.reserved != nil,
		gate:    gateOf(l.manager, h),
		scope:   scope,
	}
	s.heap = newHeap(h, s.name, scope.Overdraft())
	err = l.startRuntime(ctx, s)
	if err == nil {
		err = cmp.Or(ctx.Err(), l.countWeights(s))
	}
	if err != nil {
		return nil, errors.Join(err, s.close())
	}
	if l.reserved == nil {
		scope.Unreserve()
	}
	return newModel(s), nil
}

// reserve returns a scope with room for the model.
func (l *loading) reserve(ctx context.Context, h *berth.Handle) (*berth.Scope, error) {
	if l.reserved != nil {
		return berth.NewScope(l.reserved), nil
	}
	size := berth.Size(l.source.loadedSize())
	if scope, err := h.TryReserve(size); err == nil {
		return scope, nil
	}
	limited, cancel := context.WithTimeout(ctx, max(retryTime(l.manager.Config()), poll))
	defer cancel()
	scope, err := h.Reserve(limited, size)
	if full, ok := errors.AsType[*berth.OutOfMemoryError](err); ok && ctx.Err() == nil {
		return nil, full // the deadline that passed was not the caller's
	}
	return scope, err
}

// startRuntime has the runtime load the model.
func (l *loading) startRuntime(ctx context.Context, s *session) error {
	host, err := l.manager.Handle(berth.CPU())
	if err != nil {
		return err
	}
	c := l.config
	c.Path, c.Model = l.source.path, l.source.model
	s.hostHeap = s.heap
	if s.onGPU {
		s.hostHeap = newHeap(host, s.name, host.Overdraft())
		c.GPU = s.heap
		c.Index = s.handle.Device().Index()
		if !slices.ContainsFunc(c.Providers, func(p ort.Provider) bool { return p.Name == ort.CUDA }) {
			c.Providers = append(slices.Clip(c.Providers), ort.Provider{Name: ort.CUDA})
		}
	} else if c.Weights, err = s.lendTables(l.source); err != nil {
		return err
	}
	c.Host = s.hostHeap
	if err := makeWayForParsing(host, l.source.loadedSize()); err != nil {
		return err
	}

	s.runtime, err = l.runtime.NewSession(ctx, c)
	if err != nil {
		return l.explain(ctx, s, err)
	}
	if s.signature, err = newSignature(s.runtime, l.source.Graph, l.options.IgnoreDimNames); err != nil {
		return err
	}
	// What we read and what the runtime read must be of the same model.
	fillErr := s.fillTables()
	return cmp.Or(l.source.checkUnchanged(), fillErr)
}

// explain returns the cause of the runtime's failure to load the model.
func (l *loading) explain(ctx context.Context, s *session, err error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, ort.ErrProvider):
		return errtext.Newf(berth.ErrUnavailable, "%v; install the libraries that this build needs for it and check its options, "+
			"or choose the CPU", runtimeError(err))
	case l.source.malformed:
		return fmt.Errorf("it is truncated or is not an ONNX model: %w", runtimeError(err))
	}
	return cmp.Or(s.heap.failure(), s.hostHeap.failure(), l.source.checkUnchanged(), l.source.checkExternalData(),
		runtimeError(err))
}

// makeWayForParsing empties the host's cache if the runtime's passing copies of a model
// would otherwise take the process far past the limit. After an eviction the cache is
// the old model's pages, and memory from malloc cannot reuse those.
func makeWayForParsing(host *berth.Handle, modelSize int64) error {
	stats := host.Stats()
	if stats.Limit > 0 && stats.Reserved+2*berth.Size(modelSize) > stats.Limit {
		return host.EmptyCache()
	}
	return nil
}

// countWeights puts all that the loaded model holds in the device's figures, and checks
// that it fits.
func (l *loading) countWeights(s *session) error {
	if err := s.heap.freeIdle(); err != nil {
		return err
	}
	size := s.heap.bytesInBlocks() + s.bytesInTables()
	if kept := l.source.weightBytes() - size; kept > 0 && !s.onGPU {
		if _, err := s.scope.Charge(s.name+": weights that the runtime keeps", berth.Size(kept)); err != nil {
			return err
		}
		size += kept
	}
	if err := s.heap.addStandby(); err != nil {
		return err
	}
	size += small

	// The runtime may have made the weights larger, as when it widens halves to floats.
	stats := s.handle.Stats()
	if size > l.source.loadedSize() && stats.Limit > 0 && stats.Live > stats.Limit {
		full := outOfMemory(s.handle, size)
		full.Live = max(full.Live-berth.Size(size), 0)
		return full
	}
	s.size = size
	s.gate.addWeights(size, s.cached)
	s.heap.endLoad()
	s.hostHeap.endLoad()
	return nil
}
