package berth

import (
	"fmt"
	"iter"

	"github.com/berth/berth/internal/memory/walk"
)

var tensorWalker = walk.New[Tensor]()

// Tensors yields the tensors inside v with their paths, such as "Layers.0.Weight".
// Every function of this package that takes a nested value finds the same tensors in
// the same order. Nobody may change v meanwhile.
//
// The walk enters structs, pointers, maps, slices, arrays and interfaces, taking
// fields in order and map keys sorted. It follows each pointer once, so cycles end and
// a tensor held twice comes once, under its first path. It skips nils, and does not
// look inside map keys, channels, functions or this module's own types, such as a
// [Scope]. Freed tensors are yielded like any other.
//
// An unexported field is entered only if its declared type leads to a *Tensor, or if
// it has a berth tag, which is how to opt in one of interface type:
//
//	type Net struct {
//		Embed *berth.Tensor `berth:"wte.weight"`    // named wte.weight
//		Bias  *berth.Tensor `berth:"bias,optional"` // may stay nil when a Net is filled
//		Cache *berth.Tensor `berth:"-"`             // skipped
//		head  Layer         `berth:"head"`          // an interface, entered for its tag
//	}
//
// An embedded struct adds nothing to the path, unless two fields would then share a
// name. A path of more than 256 steps is cut there and ends in a number.
func Tensors(v any) iter.Seq2[string, *Tensor] {
	return func(yield func(string, *Tensor) bool) { tensorWalker.Named(v, yield) }
}

// eachTensor is Tensors without the cost of paths.
func eachTensor(v any, fn func(*Tensor) bool) { tensorWalker.Each(v, fn) }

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
	eachTensor(v, func(t *Tensor) bool {
		if t.gone() || t.st.home.Load().isClosed() {
			sawFreed = true
		} else {
			first = t
		}
		return first == nil
	})
	switch {
	case first != nil:
		return first.Device(), nil
	case sawFreed:
		return Device{}, fmt.Errorf("%w: every tensor in the %T", ErrFreed, v)
	}
	return Device{}, fmt.Errorf("%w (its type is %T); an unexported field of interface type needs a berth tag", ErrNoTensors, v)
}

// SizeOf returns the bytes that the tensors in v keep allocated, which is what moving
// v would take. Tied tensors count once, a view counts as all of its storage, and a
// freed tensor counts nothing.
func SizeOf(v any) Size {
	var total Size
	var storages []*storage
	eachTensor(v, func(t *Tensor) bool {
		if !t.gone() {
			storages = append(storages, t.st)
		}
		return true
	})
	for _, st := range sortStorages(storages) {
		if !st.home.Load().isClosed() {
			total += Size(st.nbytes)
		}
	}
	return total
}

// Free frees every tensor inside the values; see [Tensors]. Other values and tensors that
// are already freed are ignored. The memory stays in the devices' caches.
func Free(vs ...any) error {
	var err error
	eachTensor(vs, func(t *Tensor) bool {
		if t.valid() {
			_, _, freeErr := t.free()
			err = also(err, freeErr)
		}
		return true
	})
	return err
}
