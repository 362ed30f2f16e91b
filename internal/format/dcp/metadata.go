package dcp

import (
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"

	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/format/pt"
	"github.com/berth/berth/internal/format/stored"
)

const (
	maxMetadata = 512 << 20 // a million shards take some 150 MiB
	maxName     = 4096
)

// Metadata is what a .metadata file says.
type Metadata struct {
	tensors []tensorInfo
	objects []string // the names of the values that are not tensors
	places  map[shardKey]place
}

type tensorInfo struct {
	name   string
	dtype  string // PyTorch's name
	shape  []int
	shards []stored.Part // without Open
}

// A shardKey names a shard of a tensor, or with no corner a value of another kind.
type shardKey struct{ name, corner string }

func keyOf(name string, corner []int) shardKey { return shardKey{name, fmt.Sprint(corner)} }

// A place is where a shard lies.
type place struct {
	file           string
	offset, length int64
	transformed    bool // by an extension, such as compression
}

var errMalformed = errors.New("corrupt, or not the metadata of a torch.distributed checkpoint")

// ReadMetadata parses a .metadata file.
func ReadMetadata(r io.ReaderAt, size int64) (*Metadata, error) {
	if size > maxMetadata {
		return nil, fmt.Errorf("it has %d bytes, and the limit is %d MiB", size, maxMetadata>>20)
	}
	survey, err := pickle.Scan(io.NewSectionReader(r, 0, size))
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, stored.Truncated("the file ends inside its pickle")
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errMalformed, err)
	}
	options := pickle.Options{Survey: survey, MaxMemory: min(32<<20+48*size, 4<<30)}
	root, err := pickle.Decode(io.NewSectionReader(r, 0, size), options)
	if err != nil {
		return nil, err
	}
	values, hasValues := attribute(root, "state_dict_metadata").(*pickle.Dict)
	places, hasPlaces := attribute(root, "storage_data").(*pickle.Dict)
	if !hasValues || !hasPlaces {
		return nil, errMalformed
	}
	m := &Metadata{places: make(map[shardKey]place, len(places.Pairs))}
	for _, p := range places.Pairs {
		if err := m.addPlace(p.Key, p.Value); err != nil {
			return nil, err
		}
	}
	room := survey.Opcodes // tensors that share a list of shards would multiply it
	for _, p := range values.Pairs {
		shards, err := m.addValue(p.Key, p.Value)
		if err != nil {
			return nil, err
		}
		room -= int64(shards)
		if room < 0 {
			return nil, pickle.ErrTooLarge
		}
	}
	return m, nil
}

// attribute returns a field of a pickled dataclass, or nil.
func attribute(v any, name string) any {
	const maxFields = 64
	object, ok := v.(*pickle.Object)
	if !ok {
		return nil
	}
	fields, ok := object.State.(*pickle.Dict)
	if !ok || len(fields.Pairs) > maxFields {
		return nil
	}
	return fields.Get(name)
}

func asName(v any) (string, bool) {
	name, ok := v.(string)
	return name, ok && len(name) <= maxName
}

func asOffset(v any) (int64, bool) {
	n, ok := v.(int64)
	return n, ok && n >= 0 && n <= math.MaxInt64/4
}

// addPlace takes a MetadataIndex and its _StorageInfo.
func (m *Metadata) addPlace(index, info any) error {
	name, hasName := asName(attribute(index, "fqn"))
	file, hasFile := asName(attribute(info, "relative_path"))
	offset, hasOffset := asOffset(attribute(info, "offset"))
	length, hasLength := asOffset(attribute(info, "length"))
	if !hasName || !hasFile || !hasOffset || !hasLength {
		return errMalformed
	}
	if !filepath.IsLocal(file) {
		return fmt.Errorf("shard %.100q lies outside the checkpoint's folder", file)
	}
	transforms, _ := attribute(info, "transform_descriptors").(*pickle.List)
	key := keyOf(name, pt.Integers(attribute(index, "offset")))
	m.places[key] = place{file, offset, length, transforms != nil && len(transforms.Items) > 0}
	return nil
}

// addValue takes a name and its TensorStorageMetadata or BytesStorageMetadata. It
// returns the number of shards.
func (m *Metadata) addValue(key, value any) (int, error) {
	name, ok := asName(key)
	if !ok {
		return 0, errMalformed
	}
	shards, isTensor := attribute(value, "chunks").(*pickle.List)
	if !isTensor {
		m.objects = append(m.objects, name)
		return 1, m.checkPlaced(name, nil)
	}
	t := tensorInfo{name: name, dtype: dtypeName(attribute(value, "properties")), shape: pt.Integers(attribute(value, "size"))}
	if t.shape == nil {
		return 0, errMalformed
	}
	for _, shard := range shards.Items {
		p := stored.Part{Corner: pt.Integers(attribute(shard, "offsets")), Shape: pt.Integers(attribute(shard, "sizes"))}
		if p.Corner == nil || p.Shape == nil {
			return 0, errMalformed
		}
		if err := m.checkPlaced(name, p.Corner); err != nil && !p.IsEmpty() {
			return 0, err
		}
		t.shards = append(t.shards, p)
	}
	m.tensors = append(m.tensors, t)
	return len(t.shards), nil
}

func (m *Metadata) checkPlaced(name string, corner []int) error {
	if _, ok := m.places[keyOf(name, corner)]; !ok {
		return fmt.Errorf("corrupt: it does not say which file holds %.100q", name)
	}
	return nil
}

// dtypeName takes TensorProperties, whose state is a tuple, or in early versions
// its fields.
func dtypeName(properties any) string {
	d := attribute(properties, "dtype")
	if object, ok := properties.(*pickle.Object); ok {
		if state, ok := object.State.(*pickle.Tuple); ok && len(state.Items) > 0 {
			d = state.Items[0]
		}
	}
	class, _ := d.(pickle.Global)
	return class.Name[:min(len(class.Name), 40)]
}
