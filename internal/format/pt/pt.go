// Package pt reads what torch.save writes, without running any of it.
//
// A checkpoint is a pickle and a set of storages. In the pickle a storage is a
// persistent id, and a tensor is a call to one of PyTorch's rebuild functions
// with a storage, an offset, a shape and strides. Those few calls are understood
// (rebuild.go); every other stays an inert record. The result is then searched
// for tensors, which are named by their path (names.go).
//
// Since PyTorch 1.6 the pickle and the storages are members of a zip archive.
// The older format (legacy.go) puts them one after another.
package pt

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/format/stored"
)

const pickleName = "/data.pkl"

// IsArchive reports whether the members of a zip archive hold a checkpoint.
func IsArchive(members []stored.Member) bool { return Folder(members) != "" }

// Folder returns the folder of a zip archive that holds a checkpoint, with its
// final slash, or "" if there is none.
func Folder(members []stored.Member) string {
	for _, m := range members {
		if dir, ok := strings.CutSuffix(m.Name, pickleName); ok && !strings.Contains(dir, "/") {
			return dir + "/"
		}
	}
	return ""
}

// ReadArchive parses a checkpoint in the zip format. The file has size bytes.
func ReadArchive(members []stored.Member, size int64) (*stored.Contents, error) {
	folder := Folder(members)
	records := make(map[string]*stored.Record, len(members))
	for _, m := range members {
		if name, ok := strings.CutPrefix(m.Name, folder); ok {
			records[name] = m.Record
		}
	}
	if records["constants.pkl"] != nil {
		return nil, errors.New("a TorchScript program, not a checkpoint; " +
			"in Python, save torch.jit.load(path).state_dict() with torch.save")
	}
	b := builder{find: func(s storageID) (*stored.Record, error) {
		r := records["data/"+s.key]
		if r == nil {
			return nil, fmt.Errorf("corrupt: storage %.40q is missing from the archive", s.key)
		}
		if r.Size < s.bytes {
			return nil, fmt.Errorf("corrupt: storage %.40q claims %d bytes, and the archive holds %d", s.key, s.bytes, r.Size)
		}
		return r, nil
	}}
	if r := records["byteorder"]; r != nil {
		order, err := io.ReadAll(io.LimitReader(r.Open(), 16))
		switch {
		case err != nil:
			return nil, err
		case string(order) == "big":
			b.order = stored.BigEndian
		case string(order) != "little":
			return nil, r.Explain(fmt.Errorf("corrupt: unknown byte order %q", order))
		}
	}
	data := records[pickleName[1:]]
	if data.Size > 16<<20+100*data.Packed {
		return nil, fmt.Errorf("its pickle inflates from %d to %d bytes: %w", data.Packed, data.Size, pickle.ErrTooLarge)
	}
	survey, err := pickle.Scan(data.Open())
	if err != nil {
		return nil, data.Explain(fmt.Errorf("corrupt: %w", err))
	}
	b.pickle = data
	c, err := b.read(survey, size)
	if err != nil {
		return nil, data.Explain(err)
	}
	c.Headers = []*stored.Record{data}
	return c, nil
}

// read decodes the pickle of a file of size bytes, and lists its tensors, or if
// b.wantArrays its arrays.
func (b *builder) read(survey *pickle.Survey, size int64) (*stored.Contents, error) {
	// The values that are kept take many times their pickled size, but in a large file they are few.
	memory := min(32<<20+64*size, 128<<20+8*size, 2<<30)
	b.room = memory / 2
	root, err := pickle.Decode(b.pickle.Open(), pickle.Options{
		MaxMemory:  memory,
		Survey:     survey,
		Persistent: b.persistent,
		Call:       b.call,
		Wanted:     isListed,
	})
	if err != nil {
		return nil, err
	}
	c, err := list(root, min(survey.Len, 4*survey.Opcodes, size), b.wantArrays)
	if b.sawArray && !b.wantArrays {
		again := *b
		again.wantArrays = true
		c.FindArrays = func() (*stored.Contents, error) { return again.read(survey, size) }
	}
	return c, err
}
