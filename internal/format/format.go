// Package format opens tensor files by their content, and writes them. It knows
// nothing of devices: tensors come out as readers and go in as writers.
//
// Each format has a package below this one, and a row in the table in formats.go. Its
// parser reads headers only, and describes the tensors in the terms of package stored.
// The files of one model are joined here: folder.go decides what a folder holds.
// Errors name the file but no package.
package format

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/internal/format/dcp"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/system/diskfile"
	"github.com/berth/berth/internal/text/errtext"
)

// ErrTruncated is matched by the error for a file that ends too early.
var ErrTruncated = stored.ErrTruncated

// A File is an open tensor file, or all the shards of a model. Its Tensors and
// Unsupported are sorted by name, and no two Tensors have one name.
type File struct {
	stored.Contents
	Path   string
	Format string
	Ties   map[*stored.Tensor]*stored.Tensor // a tied tensor's first name

	files       []*diskfile.File
	distributed *dcp.Checkpoint // or nil
	isPyTorch   bool
	options     Options

	arrays struct {
		once     sync.Once
		contents *stored.Contents
		err      error
	}
}

// sortContents orders the names. Of tensors with one name the last is kept, as
// Python's dict would, and the others become Unsupported.
func sortContents(c *stored.Contents) {
	slices.SortStableFunc(c.Tensors, func(a, b *stored.Tensor) int { return strings.Compare(a.Name, b.Name) })
	kept := c.Tensors[:0]
	for i, t := range c.Tensors {
		if i+1 < len(c.Tensors) && c.Tensors[i+1].Name == t.Name {
			const hidden = "a tensor hidden by a later one of the same name"
			c.Unsupported = append(c.Unsupported, stored.Unsupported{Name: t.Name, What: hidden})
		} else {
			kept = append(kept, t)
		}
	}
	c.Tensors = kept
	slices.SortStableFunc(c.Unsupported, func(a, b stored.Unsupported) int { return strings.Compare(a.Name, b.Name) })
}

// checkExpansion refuses views that make far more of a file than it holds. A
// stride of zero can describe a petabyte in a few bytes.
func (f *File) checkExpansion(size int64) error {
	var inflated int64
	for _, r := range f.Checksummed {
		inflated += r.Size
	}
	limit := 1<<30 + 64*size + inflated
	room := limit
	for _, t := range f.Tensors {
		if f.Ties[t] != nil {
			continue
		}
		room -= t.Bytes()
		if room < 0 {
			return fmt.Errorf("tensor %.100q of shape %v is too large: with it the views in this file of %d bytes "+
				"expand past the limit of %d", t.Name, t.Shape, size, limit)
		}
	}
	return nil
}

// Arrays lists the NumPy arrays inside a PyTorch checkpoint, sorted by name. They are
// not among f's Tensors, but Find knows their names.
func (f *File) Arrays() (*stored.Contents, error) {
	a := &f.arrays
	a.once.Do(func() {
		a.contents = new(stored.Contents)
		if f.FindArrays != nil {
			a.contents, a.err = f.FindArrays()
		}
		if a.err == nil {
			a.err = f.options.apply(a.contents)
		}
		if a.err != nil {
			a.contents = nil
			a.err = fmt.Errorf("%s: its NumPy arrays cannot be listed: %w", f.Path, withRemedy(a.err))
		}
	})
	return a.contents, a.err
}

// Find returns the tensor or array with a name. The error for a name that is not in the
// file matches fs.ErrNotExist, and for one that cannot be represented
// errors.ErrUnsupported.
func (f *File) Find(name string) (*stored.Tensor, error) {
	if t := findTensor(&f.Contents, name); t != nil {
		return t, nil
	}
	if u := findUnsupported(&f.Contents, name); u != nil {
		return nil, f.Refuse(u, "")
	}
	arrays, err := f.Arrays()
	if err != nil {
		return nil, errtext.Newf(fs.ErrNotExist, "there is no tensor %q in %w", name, err)
	}
	if t := findTensor(arrays, name); t != nil {
		return t, nil
	}
	if u := findUnsupported(arrays, name); u != nil {
		return nil, f.Refuse(u, "")
	}
	hint := "it has no tensors"
	if len(f.Tensors) > 0 {
		hint = fmt.Sprintf("the nearest name is %q", f.nearest(name))
	}
	return nil, errtext.Newf(fs.ErrNotExist, "%s has no tensor %q; %s", f.Path, name, hint)
}

func searchTensors(tensors []*stored.Tensor, name string) (int, bool) {
	return slices.BinarySearchFunc(tensors, name, func(t *stored.Tensor, name string) int { return strings.Compare(t.Name, name) })
}

// findTensor returns the tensor of that name in sorted contents, or nil.
func findTensor(c *stored.Contents, name string) *stored.Tensor {
	if i, ok := searchTensors(c.Tensors, name); ok {
		return c.Tensors[i]
	}
	return nil
}

// findUnsupported returns the one value of that name in sorted contents, or nil.
func findUnsupported(c *stored.Contents, name string) []stored.Unsupported {
	compare := func(u stored.Unsupported, name string) int { return strings.Compare(u.Name, name) }
	if i, ok := slices.BinarySearchFunc(c.Unsupported, name, compare); ok {
		return c.Unsupported[i : i+1]
	}
	return nil
}

// nearest prefers a name that lacks only a prefix, else the next in order.
func (f *File) nearest(name string) string {
	for _, t := range f.Tensors {
		if rest, ok := strings.CutSuffix(t.Name, name); ok && strings.HasSuffix(rest, ".") {
			return t.Name
		}
	}
	i, _ := searchTensors(f.Tensors, name)
	return f.Tensors[min(i, len(f.Tensors)-1)].Name
}

// Prepare comes before the reading of tensors. It checks the headers that opening the
// file did not, and reads those of the tensors' shards, several at a time.
func (f *File) Prepare(ctx context.Context, tensors ...*stored.Tensor) error {
	for _, r := range f.Headers {
		if err := r.VerifyOnce(ctx); err != nil {
			return f.BlameRecord(r, err)
		}
	}
	if f.distributed == nil {
		return nil
	}
	return Parallel(ctx, len(tensors), DiskWorkers, func() func(int) error {
		return func(i int) error {
			if _, err := tensors[i].Source().Extents(); err != nil {
				return f.Blame(tensors[i], err)
			}
			return nil
		}
	})
}

// Verify reads all the data that has a checksum, and returns how many it checked.
func (f *File) Verify(ctx context.Context) (int, error) {
	if f.distributed != nil {
		n, err := f.distributed.Verify(ctx)
		if err != nil {
			err = fmt.Errorf("%s: %w", f.Path, withRemedy(err))
		}
		return n, err
	}
	for i, r := range f.Checksummed {
		if err := r.Verify(ctx); err != nil {
			return i, f.BlameRecord(r, err)
		}
	}
	return len(f.Checksummed), nil
}

// CompareStored orders tensors as they lie in the files.
func (f *File) CompareStored(a, b *stored.Tensor) int {
	if order := strings.Compare(f.pathOf(a.Record()), f.pathOf(b.Record())); order != 0 {
		return order
	}
	x, _ := a.Position()
	y, _ := b.Position()
	return cmp.Compare(x, y)
}

// pathOf returns the path of the file that holds r, which may be nil.
func (f *File) pathOf(r *stored.Record) string {
	if r != nil {
		if file, ok := r.File.(*diskfile.File); ok {
			return file.Name()
		}
	}
	return f.Path
}

// IsRemote reports whether f lies on a network file system.
func (f *File) IsRemote() bool { return len(f.files) > 0 && f.files[0].IsRemote() }

// Close closes every file that f reads from.
func (f *File) Close() error {
	var errs []error
	for _, file := range f.files {
		errs = append(errs, file.Close())
	}
	return errors.Join(errs...)
}
