package pt

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// A storageID is what a persistent id says of a storage.
type storageID struct {
	key                string
	bytes, elementSize int64
}

// A storage is the value of a persistent id.
type storage struct {
	record *stored.Record
	offset int64       // in bytes; not zero only for a view from before PyTorch 0.4
	dtype  dtype.DType // zero for quantised types
}

// A leaf is the value of a call that rebuilds a tensor or a NumPy array.
type leaf struct {
	tensor *stored.Tensor // nil if it cannot be represented,
	what   string         // and then this says what it is
	inside any            // the attributes of a wrapper, which may hold tensors
	listed int            // how many names there were once it was last named; 0 if never

	isArray  bool
	setState func(state any) // completes an array; may be nil
}

// SetState makes a leaf [pickle.Stateful].
func (l *leaf) SetState(state any) {
	if l.setState != nil {
		l.setState(state)
	}
}

// A builder gives PyTorch's calls their meaning.
type builder struct {
	pickle *stored.Record
	find   func(storageID) (*stored.Record, error)
	order  stored.Fix
	room   int64 // bytes that descriptions of tensors may still take

	wantArrays bool // see arrays.go
	sawArray   bool
}

// maxKey is far longer than the name of any storage or type, and bounds the bytes
// that one call may decode.
const maxKey = 256

// storageType returns the element type and size of a storage class.
func storageType(class string) (dtype.DType, int64) {
	var d dtype.DType
	switch name := strings.TrimSuffix(class, "Storage"); name {
	case "Byte", "Untyped", "_Untyped":
		d = dtype.Uint8
	case "Char":
		d = dtype.Int8
	case "Short":
		d = dtype.Int16
	case "Int":
		d = dtype.Int32
	case "Long":
		d = dtype.Int64
	case "Half":
		d = dtype.Float16
	case "BFloat16":
		d = dtype.BFloat16
	case "Float":
		d = dtype.Float32
	case "Double":
		d = dtype.Float64
	case "ComplexFloat":
		d = dtype.Complex64
	case "ComplexDouble":
		d = dtype.Complex128
	case "Bool":
		d = dtype.Bool
	case "QInt32":
		return 0, 4
	case "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4":
		return 0, 1
	}
	return d, d.Size()
}

var errStorageID = errors.New("malformed reference to a storage")

// persistent resolves ("storage", class, key, device, count[, view]) and the
// older format's ("module", class, file, source).
func (b *builder) persistent(id any) (any, error) {
	tuple, ok := id.(*pickle.Tuple)
	if !ok {
		return nil, errors.New("it was saved with pickle protocol 0, which PyTorch cannot read back either")
	}
	f := tuple.Items
	if len(f) >= 2 && f[0] == "module" {
		return f[1], nil
	}
	if len(f) < 5 || f[0] != "storage" {
		return nil, errStorageID
	}
	class, _ := f[1].(pickle.Global)
	d, size := storageType(class.Name)
	if size == 0 {
		return nil, fmt.Errorf("unknown storage class %.60q", class)
	}
	key, ok := f[2].(string)
	bytes := scaled(f[4], size)
	if !ok || len(key) > maxKey || bytes < 0 {
		return nil, errStorageID
	}
	record, err := b.find(storageID{key, bytes, size})
	if err != nil {
		return nil, err
	}
	s := &storage{record: record, dtype: d}
	if view, ok := f[len(f)-1].(*pickle.Tuple); ok && len(view.Items) == 3 {
		if s.offset = scaled(view.Items[1], size); s.offset < 0 {
			return nil, errStorageID
		}
	}
	return s, nil
}

// scaled returns a count times a size, or -1 if v is no count or is absurd.
func scaled(v any, size int64) int64 {
	if n, ok := v.(int64); ok && n >= 0 && n <= math.MaxInt64/4/size {
		return n * size
	}
	return -1
}

const nestedModule = "torch.nested._internal.nested_tensor"

// call returns the value of a known function, and nil for any other.
func (b *builder) call(fn pickle.Global, args []any) (any, error) {
	switch fn.Module {
	case "torch._utils":
		return b.rebuild(fn.Name, args)
	case "torch._tensor", "torch.tensor":
		if strings.HasPrefix(fn.Name, "_rebuild_from_type") && len(args) == 4 {
			if class, _ := args[1].(pickle.Global); class.Module == nestedModule {
				return &leaf{what: "a nested tensor", inside: args[3]}, nil
			}
			return b.subclass(args[0], args[2], args[3])
		}
	case "torch.nn.parameter":
		if fn.Name == "Parameter" && len(args) > 0 {
			return args[0], nil
		}
	case nestedModule:
		if fn.Name == "_rebuild_njt" {
			return &leaf{what: "a nested tensor"}, nil
		}
	case "torch.storage":
		if fn.Name == "_load_from_bytes" {
			return &storage{}, nil
		}
	case "numpy", "numpy.core.multiarray", "numpy._core.multiarray", "numpy.core.numeric", "numpy._core.numeric", "numpy.ma.core":
		if array := b.array(fn, args); array != nil {
			return array, nil
		}
		return numpyValue(fn.Name, args), nil
	case "_codecs":
		if fn.Name == "encode" {
			return encoded(first(args)), nil
		}
	case "builtins", "__builtin__":
		if fn.Name == "bytes" && len(args) == 0 { // how protocol 2 writes b""
			return pickle.Bytes(""), nil
		}
	}
	return nil, nil
}

func first(args []any) any {
	if len(args) == 0 {
		return nil
	}
	return args[0]
}

// subclass rebuilds a tensor that has a class or attributes of its own.
func (b *builder) subclass(fn, args, state any) (any, error) {
	inner, _ := fn.(pickle.Global)
	tuple, ok := args.(*pickle.Tuple)
	if !ok || inner.Module != "torch._utils" {
		return &leaf{what: "a tensor of an unknown kind", inside: state}, nil
	}
	v, err := b.rebuild(inner.Name, tuple.Items)
	if l, ok := v.(*leaf); ok && l.tensor == nil {
		return &leaf{what: l.what, inside: state}, nil
	}
	return v, err
}

func (b *builder) rebuild(name string, args []any) (any, error) {
	kind, ok := strings.CutPrefix(name, "_rebuild_")
	if !ok {
		return nil, nil
	}
	switch kind {
	case "tensor", "tensor_v2":
		return b.dense(args, false)
	case "tensor_v3":
		return b.dense(args, true)
	case "parameter", "parameter_with_state", "device_tensor_from_cpu_tensor":
		return first(args), nil
	case "sparse_tensor", "sparse_csr_tensor":
		return &leaf{what: "a sparse tensor"}, nil
	case "qtensor":
		return &leaf{what: "a quantised tensor"}, nil
	case "nested_tensor":
		return &leaf{what: "a nested tensor"}, nil
	case "meta_tensor_no_storage":
		return &leaf{what: "a meta tensor, which has no data"}, nil
	case "wrapper_subclass":
		class, _ := first(args).(pickle.Global)
		return &leaf{what: fmt.Sprintf("a tensor of the wrapper class %.60q", class.Name)}, nil
	}
	return &leaf{what: fmt.Sprintf("a tensor that only %.60q can rebuild", name)}, nil
}

// dense takes (storage, offset, shape, strides[, grad, hooks][, dtype][, flags]).
func (b *builder) dense(args []any, hasDType bool) (any, error) {
	malformed := errors.New("malformed description of a tensor")
	s, ok := first(args).(*storage)
	needed := 4
	if hasDType {
		needed = 7
	}
	if !ok || len(args) < needed {
		return nil, malformed
	}
	if s.record == nil {
		return &leaf{what: "a tensor that was pickled apart from the checkpoint"}, nil
	}
	t := &stored.Tensor{DType: s.dtype, Shape: Integers(args[2])}
	if hasDType {
		name, _ := args[6].(pickle.Global)
		var err error
		if t.DType, err = dtype.Parse(name.Name[:min(len(name.Name), maxKey)]); err != nil {
			return &leaf{what: fmt.Sprintf("a tensor of type %.40q", name.Name)}, nil //nolint:nilerr // the rest of the file can be read
		}
	}
	if t.DType == 0 {
		return &leaf{what: "a quantised tensor"}, nil
	}
	if t.DType.Size() > 1 {
		t.Fix = b.order
	}
	if flags, ok := args[len(args)-1].(*pickle.Dict); ok && len(args) > 6 && len(flags.Pairs) < 16 {
		if flags.Get("conj") == true {
			t.Fix |= stored.Conjugate
		}
		if flags.Get("neg") == true {
			t.Fix |= stored.Negate
		}
	}
	if t.Fix&stored.Negate != 0 && !stored.CanNegate(t.DType) {
		return &leaf{what: fmt.Sprintf("a negated tensor of %v", t.DType)}, nil
	}
	offset := scaled(args[1], t.DType.Size())
	strides := Integers(args[3])
	if offset < 0 || t.Shape == nil || strides == nil {
		return nil, malformed
	}
	b.room -= 128 + 16*int64(len(strides))
	if b.room < 0 {
		return nil, pickle.ErrTooLarge
	}
	if err := t.Bind(s.record, s.offset+offset, strides); err != nil {
		return nil, fmt.Errorf("a tensor of shape %v does not fit its storage: %w", t.Shape, err)
	}
	return &leaf{tensor: t}, nil
}

// Integers returns a pickled tuple or torch.Size of a tensor's rank, or else nil.
func Integers(v any) []int {
	if o, ok := v.(*pickle.Object); ok && o.Class == (pickle.Global{Module: "torch", Name: "Size"}) {
		v = first(o.Args)
	}
	tuple, ok := v.(*pickle.Tuple)
	if !ok || len(tuple.Items) > stored.MaxRank {
		return nil
	}
	out := make([]int, len(tuple.Items))
	for i, item := range tuple.Items {
		n, ok := item.(int64)
		if !ok {
			return nil
		}
		out[i] = int(n)
	}
	return out
}
