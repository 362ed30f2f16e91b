package berth

import (
	"fmt"
	"iter"
	"reflect"

	"github.com/berth/berth/internal/memory/walk"
)

var tensorWalker = walk.New[Tensor](walk.Options{Holder: reflect.TypeFor[Holder]()})

// A Holder has device memory that is not in tensors which [Tensors] can find, as a model of
// package onnx has. [SizeOf] counts every Holder inside a value, and [Free] and [Cleanup]
// close it. Nothing moves one. A second Close must do nothing, and neither method may pass
// the Holder itself to those functions.
type Holder interface {
	MemoryHeld() Size
	Close() error
}

// Tensors yields the tensors inside v with their paths, such as "Layers.0.Weight".
// Every function of this package that takes a nested value finds the same tensors in
// the same order. Nobody may change v meanwhile.
//
// The walk enters structs, pointers, maps, slices, arrays, interfaces, a sync.Map and the
// types of sync/atomic, taking fields in order and map keys sorted. It follows each pointer
// once, so cycles end and a tensor held twice comes once, under its first path. It skips
// nils, and does not look inside map keys, functions or this module's own types, such as a
// [Scope]. Freed tensors are yielded like any other. Tensors in a channel cannot be reached,
// which the functions that move, copy, save, keep or free a value report as an error.
//
// Unexported fields are entered too, but not the private parts of a context, a logger or
// another such service that a value refers to. Tags name and hide fields:
//
//	type Net struct {
//		Embed *berth.Tensor `berth:"wte.weight"`    // named wte.weight
//		Bias  *berth.Tensor `berth:"bias,optional"` // may stay nil when a Net is filled
//		Cache *berth.Tensor `berth:"-"`             // skipped
//		head  Layer                                 // entered, and named head
//	}
//
// An embedded struct adds nothing to the path, unless two fields would then share a
// name. A path of more than 256 steps is cut there and ends in a number.
func Tensors(v any) iter.Seq2[string, *Tensor] {
	return func(yield func(string, *Tensor) bool) { tensorWalker.Named(v, yield) }
}

// eachTensor is Tensors without the cost of paths.
func eachTensor(v any, fn func(*Tensor) bool) error { return walkError(tensorWalker.Each(v, fn)) }

// eachHolding calls tensor with every tensor in v, and holder with every Holder.
func eachHolding(v any, tensor func(*Tensor), holder func(Holder)) error {
	return walkError(tensorWalker.EachWithHolders(v, func(t *Tensor) bool {
		tensor(t)
		return true
	}, func(h any) { holder(h.(Holder)) }))
}

func walkError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("berth: %w", err)
}

// A tensorAt is a tensor and one path to it.
type tensorAt struct {
	path   string
	tensor *Tensor
}

// placesIn returns a tied tensor under each of its paths. In a graph that has too many
// to list, such as one with skip connections, it returns the first of each tensor.
func placesIn(v any) (places []tensorAt) {
	err := tensorWalker.Places(v, func(path string, leaf any) error {
		places = append(places, tensorAt{path, leaf.(*Tensor)})
		return nil
	})
	if err != nil {
		places = nil
		for path, t := range Tensors(v) {
			places = append(places, tensorAt{path, t})
		}
	}
	return places
}

// DeviceOf returns the device of the first tensor in v, in the order of [Tensors],
// that has not been freed. It gives [ErrNoTensors] if v holds no tensor, and
// [ErrFreed] if it holds only freed ones.
func DeviceOf(v any) (Device, error) {
	var first *Tensor
	sawFreed := false
	err := eachTensor(v, func(t *Tensor) bool {
		if t.isFreed() || t.st.home.Load().isClosed() {
			sawFreed = true
		} else {
			first = t
		}
		return first == nil
	})
	switch {
	case first != nil:
		return first.Device(), nil
	case err != nil:
		return Device{}, err
	case sawFreed:
		return Device{}, fmt.Errorf("%w: every tensor in the %T", ErrFreed, v)
	}
	return Device{}, fmt.Errorf("%w (its type is %T); pass a *berth.Tensor, or a value with some inside", ErrNoTensors, v)
}

// SizeOf returns the bytes that the tensors and each [Holder] in v keep allocated.
// Tied tensors count once, a view counts as all of its storage, and a
// freed tensor counts nothing.
func SizeOf(v any) Size {
	var total Size
	var storages []*storage
	_ = eachHolding(v, func(t *Tensor) { // what is in a channel is on its way elsewhere
		if !t.isFreed() {
			storages = append(storages, t.st)
		}
	}, func(h Holder) { total += h.MemoryHeld() })
	for _, st := range sortStorages(storages) {
		if !st.home.Load().isClosed() {
			total += Size(st.nbytes)
		}
	}
	return total
}

// Free frees every tensor inside the values, and closes every [Holder]; see [Tensors]. Other
// values and tensors that are already freed are ignored. The memory stays in the devices' caches.
func Free(vs ...any) error {
	var err error
	for _, v := range vs {
		walkErr := eachHolding(v, func(t *Tensor) {
			if t.valid() {
				_, _, freeErr := t.free()
				err = appendError(err, freeErr)
			}
		}, func(h Holder) { err = appendError(err, h.Close()) })
		err = appendError(err, walkErr)
	}
	return err
}
