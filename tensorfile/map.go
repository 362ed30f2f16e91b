package tensorfile

import (
	"context"
	"errors"
	"fmt"
	"sort"
	"sync"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/mapped"
	"github.com/berth/berth/internal/system/diskfile"
)

// Map is [File.Load] without the copy, for the CPU: the tensors are the file's own
// pages, read when they are first touched and shared with other processes. Writes
// are copy-on-write, and reach neither the file nor the tensors of another call.
// Entries that overlap in the file overlap in memory, as they do in PyTorch. One
// that is compressed, misaligned or not stored as it is loaded is read instead.
//
// The caller frees the tensors, or hands them to a scope with [berth.Scope.Track].
// Like all from [berth.Handle.UnsafeWrap], mapped tensors are not moved by Send or
// Place and are in no Stats. Any other device than the CPU gives [berth.ErrNotHost].
//
// A tensor's checksum is checked when it is first used. While it is mapped its file
// may be deleted or replaced, as [Save] does. If the file is rewritten in place, as
// torch.save and cp do, every use of the tensor gives [ErrChanged]. Only code that
// holds the address from an earlier [berth.Tensor.Borrow] can then still fault.
func (f *File) Map(ctx context.Context, h *berth.Handle, names ...string) (map[string]*berth.Tensor, error) {
	if err := f.usable(); err != nil {
		return nil, err
	}
	if h == nil {
		return nil, errors.New("tensorfile: there is no Handle; pass the CPU's")
	}
	if h.Device().Kind() != berth.KindCPU {
		return nil, fmt.Errorf("tensorfile: cannot map %s on %v; use Load: %w", f.file.Path, h.Device(), berth.ErrNotHost)
	}
	m := mapper{h: h, model: f.file, files: map[*diskfile.File]*mappedFile{}}
	defer func() {
		for _, file := range m.files {
			file.mapping.Release()
		}
	}()
	return f.load(ctx, h, names, &m)
}

func isMappable(t *stored.Tensor) bool {
	offset, verbatim := t.Position()
	return verbatim && t.Bytes() > 0 && offset%t.DType.Size() == 0
}

// A mapper maps each file once for one call of Map.
type mapper struct {
	h     *berth.Handle
	model *format.File
	files map[*diskfile.File]*mappedFile
}

// wrap must be given the tensors of a file in the order they are stored.
func (m *mapper) wrap(src *stored.Tensor) (*berth.Tensor, error) {
	disk := src.Record().File.(*diskfile.File)
	if m.files[disk] == nil {
		file, err := mapFile(m.model, disk)
		if err != nil {
			return nil, err
		}
		m.files[disk] = file
	}
	file := m.files[disk]
	file.tensors = append(file.tensors, src)
	if r := src.Record(); r.HasCRC && file.verifying[r] == nil {
		file.verifying[r] = new(sync.Mutex)
	}
	offset, _ := src.Position()
	file.mapping.Retain()
	t, err := m.h.UnsafeWrap(file.mapping.Addr()+uintptr(offset), file.mapping.Release, berth.DType(src.DType), src.Shape...)
	if err != nil {
		file.mapping.Release()
	}
	return t, err
}

// A mappedFile is the [mapped.Checker] of its mapping.
type mappedFile struct {
	*diskfile.File // a duplicate, since the tensors may outlive their File
	mapping        *mapped.Mapping
	model          *format.File
	tensors        []*stored.Tensor // in the order they are stored

	// verifying has a lock for each record with a checksum. No user may write to
	// a record while another is still taking its sum.
	verifying map[*stored.Record]*sync.Mutex
}

func mapFile(model *format.File, disk *diskfile.File) (*mappedFile, error) {
	if err := disk.CheckUnchanged(); err != nil {
		return nil, err
	}
	duplicate, err := disk.Duplicate()
	if err != nil {
		return nil, err
	}
	file := &mappedFile{File: duplicate, model: model, verifying: map[*stored.Record]*sync.Mutex{}}
	if file.mapping, err = mapped.Map(duplicate, disk.Info.Size(), file); err != nil {
		return nil, errors.Join(err, duplicate.Close())
	}
	return file, nil
}

// Check fails if the file has changed, or the tensor at an offset is damaged.
func (f *mappedFile) Check(data []byte, offset, n int64) error {
	after := sort.Search(len(f.tensors), func(i int) bool {
		start, _ := f.tensors[i].Position()
		return start > offset
	})
	t := f.tensors[max(0, after-1)]
	err := f.CheckUnchanged()
	if lock := f.verifying[t.Record()]; err == nil && n > 0 && lock != nil {
		lock.Lock()
		defer lock.Unlock()
		err = t.Record().VerifyOnceIn(data)
	}
	if err != nil {
		return f.model.Blame(t, err)
	}
	return nil
}
