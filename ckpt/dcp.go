package ckpt

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/pickle"
)

// torch.distributed.checkpoint writes each piece of a tensor as a small torch.save
// archive, a chunk, and appends the chunks to shard files. Its .metadata is a pickle
// that gives each chunk's shard, offset and length.

const (
	maxMetadataMemory = 2 << 30
	// Without Verify, about this many chunks are opened, and the last of each shard.
	sampledChunks = 1000
)

var damagedChunk = &flaw{Corrupt, "corrupt: a chunk is not where the metadata says"}

type chunk struct{ offset, length int64 }

// dcpIndex is what the metadata files of one folder say.
type dcpIndex struct {
	shards map[string][]chunk
	chunks int
	held   content
}

// checkDCP checks a folder's shards against its metadata, and returns what they hold.
func checkDCP(dir string, l listing, verify bool) (content, *flaw) {
	index := dcpIndex{shards: map[string][]chunk{}}
	for _, name := range metadataFiles(l) {
		if _, flaw := statPart(dir, name); flaw != nil {
			return unknownContent, flaw
		}
		if flaw := flawOfError(index.read(filepath.Join(dir, name))); flaw != nil {
			return unknownContent, flaw.ofPart(name)
		}
	}
	stride := index.chunks/sampledChunks + 1
	if verify {
		stride = 1
	}
	for _, name := range slices.Sorted(maps.Keys(index.shards)) {
		if _, flaw := statPart(dir, name); flaw != nil {
			return unknownContent, flaw
		}
		if flaw := checkShard(filepath.Join(dir, name), index.shards[name], stride, verify); flaw != nil {
			return unknownContent, flaw.ofPart(name)
		}
	}
	return index.held, nil
}

// metadataFiles returns the metadata that a folder must have: one file, or one for
// each rank if they saved without collectives.
func metadataFiles(l listing) []string {
	if l.has(dcpMarker) || !l.has("__0"+dcpMarker) {
		return []string{dcpMarker}
	}
	var names []string
	for _, e := range l.entries {
		if rank, _, ok := strings.Cut(strings.TrimPrefix(e.name, "__"), "_"); ok && strings.HasSuffix(e.name, ".distcp") {
			names = append(names, "__"+rank+dcpMarker)
		}
	}
	return slices.Compact(names)
}

func (x *dcpIndex) read(path string) error {
	f, err := openFile(path)
	if err != nil {
		return err
	}
	defer f.Close()
	top, err := pickle.Decode(bufio.NewReader(f), pickle.Options{MaxMemory: maxMetadataMemory})
	if err != nil {
		return err
	}
	storage, ok := attribute(top, "storage_data").(*pickle.Dict)
	if !ok {
		return errors.New("it does not list the shards")
	}
	for _, item := range storage.Pairs {
		name, _ := attribute(item.Value, "relative_path").(string)
		offset, _ := attribute(item.Value, "offset").(int64)
		length, _ := attribute(item.Value, "length").(int64)
		if !filepath.IsLocal(name) || offset < 0 || length < 0 {
			continue // another writer's records, which say nothing that can be checked
		}
		x.shards[name] = append(x.shards[name], chunk{offset, length})
		x.chunks++
		x.held = max(x.held, weightsOnly)
		if key, _ := attribute(item.Key, "fqn").(string); x.held != fullState && isOptimizerKey(key) {
			x.held = fullState
		}
	}
	return nil
}

func isOptimizerKey(key string) bool {
	return strings.Contains(key, "optim") || strings.Contains(key, "param_groups") || strings.Contains(key, "exp_avg")
}

// attribute returns a field of a pickled object, or nil.
func attribute(v any, name string) any {
	object, ok := v.(*pickle.Object)
	if !ok {
		return nil
	}
	fields, _ := object.State.(*pickle.Dict)
	return fields.Get(name)
}

// checkShard checks a shard's length, and every stride-th chunk from its end.
func checkShard(path string, chunks []chunk, stride int, verify bool) *flaw {
	f, err := openFile(path)
	if err != nil {
		return unreadable(err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return unreadable(err)
	}
	slices.SortFunc(chunks, func(a, b chunk) int { return cmp.Compare(b.offset, a.offset) })
	if last := chunks[0]; last.length > info.Size()-last.offset {
		return truncatedFile
	}
	head := readAt(f, 0, minFileSize)
	if isZeros(head) {
		return zeroedFile
	}
	if !strings.HasPrefix(string(head), zipMagic) {
		return nil // compressed, or written as safetensors
	}
	for i := 0; i < len(chunks); i += stride {
		if _, flaw := checkZip(io.NewSectionReader(f, chunks[i].offset, chunks[i].length), verify); flaw == truncatedFile {
			return damagedChunk
		} else if flaw != nil {
			return flaw
		}
	}
	return nil
}
