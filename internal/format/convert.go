package format

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/internal/format/npy"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// A Conversion says what [File.Convert] keeps and changes.
type Conversion struct {
	Key             string      // keep this subtree and strip its prefix; "" keeps all
	DType           dtype.DType // the new type of floating tensors; zero keeps each
	Replace         bool        // an existing file may be replaced
	SkipUnsupported bool        // leave out what cannot be represented; else that is an error
}

// Converted says what [File.Convert] wrote.
type Converted struct {
	Format  string
	Tensors int
	Bytes   int64 // of elements
	Widened int   // tensors whose type NumPy lacks
	Skipped []stored.Unsupported
}

// Convert writes f's tensors to path, one at a time. It checks their checksums
// first, because the new file would hide any damage.
func (f *File) Convert(ctx context.Context, path string, c Conversion) (Converted, error) {
	name, err := ByExtension(path)
	done := Converted{Format: name}
	if err != nil {
		return done, err
	}
	for _, u := range f.Unsupported {
		if _, ok := under(u.Name, c.Key); ok {
			done.Skipped = append(done.Skipped, u)
		}
	}
	if err := f.Refuse(done.Skipped, ""); err != nil && !c.SkipUnsupported {
		return done, err
	}
	from := copier{ctx: ctx, file: f, buf: make([]byte, copyBuffer), verified: map[*stored.Record]bool{}}
	for _, r := range f.Headers {
		if err := r.Verify(from.buf, ctx.Err); err != nil {
			return done, f.blameRecord(r, err)
		}
	}
	var outputs []stored.Output
	for _, t := range f.Tensors {
		rest, ok := under(t.Name, c.Key)
		if !ok {
			continue
		}
		o := stored.Output{Name: rest, Shape: t.Shape, DType: t.DType, Write: func(w io.Writer) error { return from.verifyAndCopy(w, t) }}
		if c.DType != 0 && t.DType.IsFloat() {
			o = o.As(c.DType)
		}
		written := o.DType
		if name != Safetensors && npy.Widened(written) != written {
			written = npy.Widened(written)
			done.Widened++
		}
		done.Bytes += t.Bytes() / t.DType.Size() * written.Size()
		outputs = append(outputs, o)
	}
	if done.Tensors = len(outputs); done.Tensors == 0 && (c.Key != "" || f.Format == Pt || len(done.Skipped) > 0) {
		return done, f.nothingUnder(c.Key)
	}
	metadata := f.Metadata
	if f.Format == Pt {
		metadata = map[string]string{"format": "pt"} // the transformers library looks for it
	}
	err = Write(path, outputs, metadata, c.Replace)
	return done, cmp.Or(from.failed, err)
}

// under returns the part of a name below a key. The key must end where a part of
// the name does: "model" covers "model.w" but not "model_ema.w".
func under(name, key string) (rest string, ok bool) {
	rest, ok = strings.CutPrefix(name, key)
	if !ok || key == "" || rest == "" || strings.HasSuffix(key, ".") || strings.HasSuffix(key, "/") {
		return rest, ok
	}
	return strings.CutPrefix(rest, ".")
}

func (f *File) nothingUnder(key string) error {
	if key == "" || len(f.Tensors) == 0 {
		return fmt.Errorf("%s has no tensors to write", f.Path)
	}
	var keys []string
	for _, g := range f.Groups() {
		keys = append(keys, g.Key)
	}
	return fmt.Errorf("%s has no tensors under the key %q; its top-level keys are %s", f.Path, key, Some(keys))
}

// A copier streams tensors through one buffer until its context ends.
type copier struct {
	ctx      context.Context
	file     *File
	buf      []byte
	verified map[*stored.Record]bool
	failed   error // from reading, and so no fault of the writer's
}

func (c *copier) fail(t *stored.Tensor, err error) error {
	c.failed = c.file.Blame(t, err)
	return c.failed
}

func (c *copier) verifyAndCopy(w io.Writer, t *stored.Tensor) error {
	if r := t.Record(); r.HasCRC && !c.verified[r] && !t.ChecksItself() {
		if err := r.Verify(c.buf, c.ctx.Err); err != nil {
			return c.fail(t, err)
		}
		c.verified[r] = true
	}
	return c.copy(w, t)
}

func (c *copier) copy(w io.Writer, t *stored.Tensor) error {
	r := t.Reader()
	for left := t.Bytes(); left > 0; left -= copyBuffer {
		if err := c.ctx.Err(); err != nil {
			return err
		}
		part := c.buf[:min(left, copyBuffer)]
		if _, err := io.ReadFull(r, part); err != nil {
			return c.fail(t, err)
		}
		if _, err := w.Write(part); err != nil {
			return err
		}
	}
	return nil
}
