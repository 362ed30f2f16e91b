package onnx

// On a GPU the runtime puts all weights in memory from our allocator. On the CPU,
// since 1.23, it does so only for those it repacks, the matrices of MatMul and
// Gemm. The others stay in memory from malloc. So we load lookup tables, the
// bulk of what remains in a transformer, into the pool and lend them to it. The
// rest cannot be lent, since optimisations may rewrite them, and is charged to the
// pool as one block of the same size that is never touched.

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/onnx/internal/onnxfile"
)

// minTable keeps small tables with the runtime, which can fold them into constants.
const minTable = 64 << 10

// A modelFile is a mapped model. If it is malformed, its Graph is empty and the
// runtime has the last word, since that has a format of its own too.
type modelFile struct {
	onnxfile.Graph
	dir       string
	data      []byte
	malformed bool
}

func openModel(path string) (*modelFile, error) {
	info, err := os.Stat(path)
	var pathErr *fs.PathError
	switch {
	case errors.As(err, &pathErr):
		return nil, pathErr.Err // the caller names the path
	case !info.Mode().IsRegular():
		return nil, errors.New("it is not a file; give the path of a .onnx file")
	case info.Size() == 0:
		return nil, errors.New("the file is empty")
	case info.Size() > math.MaxInt32:
		return nil, errors.New("an ONNX file holds at most 2 GiB; export the model with its weights as external data")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return nil, err
	}
	f := &modelFile{dir: filepath.Dir(path), data: data}
	if bytes.HasPrefix(data, []byte("version https://git-lfs")) {
		f.close()
		return nil, errors.New("it is a Git LFS pointer; fetch the model with `git lfs pull`")
	}
	f.Graph, err = onnxfile.Scan(data)
	f.malformed = err != nil
	return f, nil
}

func (f *modelFile) close() { _ = unix.Munmap(f.data) } // it fails only for a wrong range

func (f *modelFile) weightBytes() int64 {
	var total int64
	for _, w := range f.Weights {
		total = min(total+max(sizeOf(dtypes[ort.ElementType(w.Type)], w.Shape), int64(len(w.Raw))), tooLarge)
	}
	return total
}

// tooLarge stands for any size that no machine has. Adding a few does not overflow.
const tooLarge = 1 << 56

// sizeOf returns the bytes of a tensor, or 0 if berth lacks the type.
func sizeOf(dt berth.DType, shape []int) int64 {
	if dt == 0 {
		return 0
	}
	n, err := dtype.Bytes(dtype.DType(dt), shape)
	if err != nil {
		return tooLarge
	}
	return min(n, tooLarge)
}

// read fills dst with w's data, and reports whether it could. What it cannot read
// is left to the runtime, which has its own rules and messages.
func (f *modelFile) read(w onnxfile.Weight, dst *berth.Tensor) bool {
	var src io.Reader = bytes.NewReader(w.Raw)
	if w.File != "" {
		file, err := os.OpenInRoot(f.dir, w.File)
		if err != nil {
			return false
		}
		defer file.Close()
		src = io.NewSectionReader(file, w.Offset, int64(dst.NBytes()))
	}
	n, err := dst.ReadFrom(src)
	return err == nil && n == int64(dst.NBytes())
}

// checkExternalData says if a file that holds weights is missing or too short, as after
// copying only the model or an interrupted download.
func (f *modelFile) checkExternalData() error {
	for _, w := range f.Weights {
		if !filepath.IsLocal(w.File) {
			continue // the weight is in the model, or the runtime has refused the path
		}
		need := w.Offset + sizeOf(dtypes[ort.ElementType(w.Type)], w.Shape)
		switch info, err := os.Stat(filepath.Join(f.dir, w.File)); {
		case errors.Is(err, fs.ErrNotExist):
			return errorOf(fs.ErrNotExist, "its weights are in %q, which is missing; put that file beside the model", w.File)
		case err == nil && info.Mode().IsRegular() && info.Size() < need:
			return fmt.Errorf("its weights are in %q, which has %d bytes of at least %d; fetch that file again, with `git lfs pull` if it is in Git LFS", w.File, info.Size(), need)
		}
	}
	return nil
}

// weights holds the blocks that stand for weights the runtime did not allocate.
type weights []*block

func (ws *weights) lendTables(h *berth.Handle, model string, f *modelFile) ([]ort.Weight, error) {
	var lent []ort.Weight
	for _, w := range f.Weights {
		dt := dtypes[ort.ElementType(w.Type)]
		n := sizeOf(dt, w.Shape)
		if !w.Table || n < minTable || w.File == "" && int64(len(w.Raw)) != n {
			continue
		}
		b, err := newBlock(h, model+": "+w.Name, dt, w.Shape...)
		if err != nil {
			return nil, fmt.Errorf("weight %q: %w", w.Name, err)
		}
		if !f.read(w, b.tensor) {
			b.free()
			continue
		}
		*ws = append(*ws, b)
		lent = append(lent, ort.Weight{Name: w.Name, Tensor: ort.Tensor{Type: ort.ElementType(w.Type), Shape: w.Shape, Addr: b.addr, Bytes: n}})
	}
	return lent, nil
}

// chargeRest accounts for what is left of n bytes of weights after the lent ones.
func (ws *weights) chargeRest(h *berth.Handle, model string, n int64) error {
	if n -= ws.bytes(); n <= 0 {
		return nil
	}
	b, err := newBlock(h, model+": weights that the runtime keeps", berth.Uint8, int(n))
	if err == nil {
		*ws = append(*ws, b)
	}
	return err
}

func (ws *weights) bytes() int64 {
	var total int64
	for _, b := range *ws {
		total += b.size
	}
	return total
}

func (ws *weights) free() {
	for _, b := range *ws {
		b.free()
	}
	*ws = nil
}
