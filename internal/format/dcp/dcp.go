// Package dcp reads the checkpoints of torch.distributed.checkpoint.
//
// A checkpoint is a folder. Each rank writes its shards of the tensors one after
// another into .distcp files, each shard as a whole file of torch.save. The pickle
// in .metadata is written last. It gives each tensor's type and shape, the box of it
// that each shard holds, and where that shard lies.
//
// A large checkpoint has a million shards, so a shard's own header is read only when
// its elements are wanted.
package dcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/berth/berth/internal/format/pt"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// The name of a checkpoint's metadata, and the end of the names of its other files.
const (
	MetadataName = ".metadata"
	Extension    = ".distcp"
)

// Lengths returns the least size of each file that the metadata names.
func (m *Metadata) Lengths() map[string]int64 {
	lengths := map[string]int64{}
	for _, p := range m.places {
		lengths[p.file] = max(lengths[p.file], p.offset+p.length)
	}
	return lengths
}

// A Checkpoint is metadata with its open files.
type Checkpoint struct {
	*Metadata
	Files map[string]io.ReaderAt // all those of Lengths
}

// Contents lists the tensors.
func (c *Checkpoint) Contents() (*stored.Contents, error) {
	contents := new(stored.Contents)
	for _, info := range c.tensors {
		t, what, err := c.tensor(info)
		switch {
		case err != nil:
			return nil, fmt.Errorf("corrupt: tensor %.100q: %w", info.name, err)
		case t == nil:
			contents.Unsupported = append(contents.Unsupported, stored.Unsupported{Name: info.name, What: what})
		default:
			contents.Tensors = append(contents.Tensors, t)
		}
	}
	if len(c.objects) > 0 {
		contents.FindArrays = c.findArrays
	}
	return contents, nil
}

// tensor returns an assembled tensor, or else says what info stands for.
func (c *Checkpoint) tensor(info tensorInfo) (t *stored.Tensor, what string, err error) {
	d, err := dtype.Parse(info.dtype)
	if err != nil {
		return nil, fmt.Sprintf("a tensor of type %q", info.dtype), nil
	}
	for i, shard := range info.shards {
		p := c.places[keyOf(info.name, shard.Corner)]
		if p.transformed {
			return nil, "a tensor that an extension has compressed or encrypted", nil
		}
		info.shards[i].Open = sync.OnceValues(func() (*stored.Tensor, error) { return c.openShard(p) })
	}
	t = &stored.Tensor{Name: info.name, Shape: info.shape, DType: d}
	err = t.Assemble(info.shards)
	if errors.Is(err, stored.ErrNotTiled) {
		return nil, "a tensor whose shards overlap or leave a gap", nil
	}
	return t, "", err
}

func (c *Checkpoint) openShard(p place) (*stored.Tensor, error) {
	contents, err := c.parse(p)
	if err != nil {
		return nil, err
	}
	if len(contents.Tensors) != 1 || contents.Tensors[0].Name != "" {
		return nil, p.blame(errors.New("it is not one dense tensor"))
	}
	return contents.Tensors[0], nil
}

func (p place) blame(err error) error {
	return fmt.Errorf("the shard at byte %d of %s: %w", p.offset, p.file, err)
}

// members lists the zip archive at a place.
func (c *Checkpoint) members(p place) ([]stored.Member, error) {
	members, err := stored.ReadZip(io.NewSectionReader(c.Files[p.file], p.offset, p.length), p.length)
	if err != nil {
		return nil, p.blame(err)
	}
	for _, m := range members {
		m.File = c.Files[p.file]
		m.Offset += p.offset
	}
	return members, nil
}

// parse reads the header of the value at a place, and checks it.
func (c *Checkpoint) parse(p place) (*stored.Contents, error) {
	members, err := c.members(p)
	if err != nil {
		return nil, err
	}
	if !pt.IsArchive(members) {
		return nil, p.blame(errors.New("it was not written by torch.save"))
	}
	contents, err := pt.ReadArchive(members, p.length)
	if err != nil {
		return nil, p.blame(err)
	}
	for _, header := range contents.Headers {
		if err := header.Verify(context.Background()); err != nil {
			return nil, p.blame(err)
		}
	}
	return contents, nil
}

// findArrays searches the values that were pickled whole. An object of a class that
// PyTorch does not take apart may hold tensors as well as arrays.
func (c *Checkpoint) findArrays() (*stored.Contents, error) {
	all := new(stored.Contents)
	for _, name := range c.objects {
		p := c.places[keyOf(name, nil)]
		if p.transformed {
			continue
		}
		inside, err := c.parse(p)
		if err != nil {
			return nil, err
		}
		all.Adopt(name, inside)
		if inside.FindArrays != nil {
			arrays, err := inside.FindArrays()
			if err != nil {
				return nil, p.blame(err)
			}
			all.Adopt(name, arrays)
		}
	}
	return all, nil
}

// plainPlaces returns the places that no extension has changed, in the order of the files.
func (c *Checkpoint) plainPlaces() []place {
	places := slices.DeleteFunc(slices.Collect(maps.Values(c.places)), func(p place) bool { return p.transformed })
	slices.SortFunc(places, func(a, b place) int { return cmp.Or(cmp.Compare(a.file, b.file), cmp.Compare(a.offset, b.offset)) })
	return places
}

// Verify checks the checksums of every shard, and returns how many there are.
func (c *Checkpoint) Verify(ctx context.Context) (int, error) {
	checked := 0
	for _, p := range c.plainPlaces() {
		members, err := c.members(p)
		if err != nil {
			return checked, err
		}
		for _, r := range stored.Checksummed(members) {
			if err := r.Verify(ctx); err != nil {
				return checked, p.blame(err)
			}
			checked++
		}
	}
	return checked, nil
}
