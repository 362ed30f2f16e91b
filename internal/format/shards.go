package format

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/format/safetensors"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/text/errtext"
)

const maxShards = 100_000 // their numbers have five digits

// A shardSet joins the files of one model.
type shardSet struct {
	joined  *File
	dir     string           // with its final separator
	shards  map[string]*File // nil for one that is missing
	missing []string
}

func newShardSet(dir string) *shardSet {
	return &shardSet{joined: new(File), dir: dir, shards: map[string]*File{}}
}

// shard opens a file once. It returns nil for one that does not exist.
func (s *shardSet) shard(name string) (*File, error) {
	if f, ok := s.shards[name]; ok {
		return f, nil
	}
	if !filepath.IsLocal(name) {
		return nil, fmt.Errorf("shard %.100q lies outside the index's folder", name)
	}
	if len(s.shards) == maxShards {
		return nil, fmt.Errorf("it names more than %d shards", maxShards)
	}
	f, err := openFile(s.dir + name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		s.missing = append(s.missing, name)
		s.shards[name] = nil
	case err != nil:
		return nil, fmt.Errorf("shard %w", err)
	default:
		s.include(name, f)
	}
	return f, nil
}

// include takes over a shard's open files, checksums and metadata, but not its tensors.
func (s *shardSet) include(name string, shard *File) {
	s.shards[name] = shard
	j := s.joined
	j.Format = cmp.Or(j.Format, shard.Format)
	j.isPyTorch = j.isPyTorch || shard.isPyTorch
	j.files = append(j.files, shard.files...)
	j.Checksummed = append(j.Checksummed, shard.Checksummed...)
	j.Headers = append(j.Headers, shard.Headers...)
	if j.Metadata == nil {
		j.Metadata = shard.Metadata
	} else {
		maps.Copy(j.Metadata, shard.Metadata)
	}
}

// adopt takes over all of a shard's tensors and arrays, under a prefix unless that is "".
func (s *shardSet) adopt(prefix string, shard *File) {
	s.joined.Adopt(prefix, &shard.Contents)
	if shard.FindArrays == nil {
		return
	}
	findEarlier := s.joined.FindArrays
	s.joined.FindArrays = func() (*stored.Contents, error) {
		all := new(stored.Contents)
		var err error
		if findEarlier != nil {
			if all, err = findEarlier(); err != nil {
				return nil, err
			}
		}
		arrays, err := shard.FindArrays()
		if err != nil {
			return nil, err
		}
		all.Adopt(prefix, arrays)
		return all, nil
	}
}

// finish returns the model, or closes the shards if err is set or one is missing.
func (s *shardSet) finish(err error) (*File, error) {
	switch {
	case err != nil:
	case len(s.missing) > 0:
		slices.Sort(s.missing)
		err = errtext.Newf(fs.ErrNotExist, "missing %d of %d shards: %s; download the rest into the same folder",
			len(s.missing), len(s.shards), Some(s.missing))
	case len(s.shards) == 0:
		err = errors.New("its weight_map is empty")
	}
	if err != nil {
		_ = s.joined.Close() // only read
		return nil, err
	}
	sortContents(&s.joined.Contents)
	s.joinTies()
	return s.joined, nil
}

// joinTies ties the tensors that are tied within a shard. An index may leave out the
// first name of a tie, and then the next takes its place.
func (s *shardSet) joinTies() {
	groups := map[*stored.Tensor]*stored.Tensor{} // a group is known by its first name in the shard
	for _, shard := range s.shards {
		for t, first := range shard.Ties {
			groups[t], groups[first] = first, first
		}
	}
	s.joined.Ties = map[*stored.Tensor]*stored.Tensor{}
	firsts := map[*stored.Tensor]*stored.Tensor{} // by group
	for _, t := range s.joined.Tensors {
		if group := groups[t]; firsts[group] != nil {
			s.joined.Ties[t] = firsts[group]
		} else if group != nil {
			firsts[group] = t
		}
	}
}

// openIndex opens the shards that an index names, and lists the tensors it names.
func openIndex(path string) (*File, error) {
	index, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer index.Close()
	dir, _ := filepath.Split(path)
	s := newShardSet(dir)
	placed := map[*stored.Tensor]bool{}
	return s.finish(safetensors.ReadIndex(index, index.Info.Size(), func(name, file string) error {
		shard, err := s.shard(file)
		if shard == nil {
			return err
		}
		t := findTensor(&shard.Contents, name)
		unsupported := findUnsupported(&shard.Contents, name)
		switch {
		case t == nil && unsupported == nil:
			return fmt.Errorf("it puts tensor %.100q in %s, which lacks it; the index and the shards are from different versions",
				name, file)
		case t == nil:
			s.joined.Unsupported = append(s.joined.Unsupported, unsupported...)
		case !placed[t]:
			placed[t] = true
			s.joined.Tensors = append(s.joined.Tensors, t)
		}
		return nil
	}))
}

// numbered returns all the names of a series such as model-00001-of-00004.bin,
// or nil unless every name given is part of it.
func numbered(names []string) []string {
	const numbers = len("00001-of-00004")
	ext := filepath.Ext(names[0])
	stem := strings.TrimSuffix(names[0], ext)
	total, err := strconv.Atoi(stem[max(0, len(stem)-5):])
	if err != nil || len(stem) < numbers || total < 1 {
		return nil
	}
	series := make([]string, total)
	for i := range series {
		series[i] = fmt.Sprintf("%s%05d-of-%05d%s", stem[:len(stem)-numbers], i+1, total, ext)
	}
	for _, name := range names {
		if _, ok := slices.BinarySearch(series, name); !ok {
			return nil
		}
	}
	return series
}

// openSplit closes a file that calls itself one of a series, and opens the series.
func openSplit(part *File) (*File, error) {
	_ = part.Close() // only read
	dir, name := filepath.Split(part.Path)
	series := numbered([]string{name})
	if series == nil {
		return nil, fmt.Errorf("it is part %d of %d, and the others can be found only if its name ends in -%05d-of-%05d%s",
			part.Split.Index+1, part.Split.Files, part.Split.Index+1, part.Split.Files, filepath.Ext(name))
	}
	return openSeries(dir, series)
}

// openSeries joins shards that have no index.
func openSeries(dir string, names []string) (*File, error) {
	s := newShardSet(dir)
	var promised int // tensors in all the shards, if they say
	for i, name := range names {
		shard, err := s.shard(name)
		if err != nil {
			return s.finish(err)
		}
		if shard == nil {
			continue
		}
		if split := shard.Split; split.Files > 0 && (split.Index != i || split.Files != len(names)) {
			return s.finish(fmt.Errorf("%s says that it is part %d of %d; the shards are from different versions",
				name, split.Index+1, split.Files))
		}
		promised = max(promised, shard.Split.Tensors)
		s.adopt("", shard)
	}
	found := len(s.joined.Tensors) + len(s.joined.Unsupported)
	if promised > 0 && found != promised && len(s.missing) == 0 {
		return s.finish(fmt.Errorf("its shards hold %d tensors where they promise %d; they are from different versions",
			found, promised))
	}
	return s.finish(nil)
}
