package onnx

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/diskfile"
	"github.com/berth/berth/internal/text/errtext"
	"github.com/berth/berth/onnx/internal/onnxfile"
)

// A source is a model that is ready for the runtime: a file, or bytes in memory. If it is
// malformed, its Graph is empty and the runtime has the last word, since that has a format
// of its own too.
type source struct {
	onnxfile.Graph
	malformed bool
	size      int64 // without external data

	path      string // of the file, which is open
	file      *os.File
	info      fs.FileInfo         // from before it was opened
	external  map[string]*os.File // those of its other files that are open
	model     []byte              // if set, what the runtime gets in place of the file
	temporary string              // a folder to remove
}

func (s *source) close() {
	if s.file != nil {
		s.file.Close()
	}
	for _, file := range s.external {
		file.Close()
	}
	if s.temporary != "" {
		os.RemoveAll(s.temporary)
	}
}

// checkFile refuses what cannot be a model's file. Its errors leave the name to the caller.
func checkFile(info fs.FileInfo, statErr error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](statErr); ok {
		return pathErr.Err
	}
	if statErr != nil {
		return statErr
	}
	if !info.Mode().IsRegular() {
		return errors.New("it is not a file; give the path of a .onnx file")
	}
	return checkSize(info.Size())
}

func checkSize(n int64) error {
	if n == 0 {
		return errors.New("the file is empty")
	}
	if n > math.MaxInt32 {
		return errors.New("an ONNX file holds at most 2 GiB; export the model with its weights as external data")
	}
	return nil
}

func openPath(name string) (*source, error) {
	info, err := os.Stat(name)
	if err := checkFile(info, err); err != nil {
		return nil, err
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	s := &source{path: name, file: file, info: info, size: info.Size(), external: map[string]*os.File{}}
	if err := s.scanFile(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// scanFile maps the file, so that its weights are not read.
func (s *source) scanFile() (err error) {
	data, err := unix.Mmap(int(s.file.Fd()), 0, int(s.size), unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	defer unix.Munmap(data) //nolint:errcheck // it fails only for a wrong range
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		if _, isFault := cause.(memoryFault); isFault {
			err = errors.New("the file was cut short while it was read; replace a model by renaming a new file over it")
		} else if cause != nil {
			panic(cause)
		}
	}()
	return s.scan(data)
}

// A memoryFault is the panic of a read beyond the end of a mapped file.
type memoryFault interface {
	runtime.Error
	Addr() uintptr
}

// scan reads the graph, and flattens a classifier's maps. It does not keep data.
func (s *source) scan(data []byte) error {
	if bytes.HasPrefix(data, []byte("version https://git-lfs")) {
		return errors.New("it is a Git LFS pointer; fetch the model with `git lfs pull`")
	}
	graph, err := onnxfile.Scan(data)
	s.malformed = err != nil
	s.Graph = graph
	if len(s.Maps) > 0 && len(s.externalFiles()) > 0 {
		s.Maps = nil // the runtime finds external data only beside a file
	}
	if len(s.Maps) == 0 {
		return nil
	}
	s.model = onnxfile.Flatten(data)
	flat, err := onnxfile.Scan(s.model)
	s.Weights = flat.Weights // they have moved
	return err
}

func scanBytes(data []byte) (*source, error) {
	if err := checkSize(int64(len(data))); err != nil {
		return nil, err
	}
	s := &source{model: data, size: int64(len(data))}
	if err := s.scan(data); err != nil {
		return nil, err
	}
	return s, nil
}

func openBytes(data []byte) (*source, error) {
	s, err := scanBytes(data)
	if err != nil {
		return nil, err
	}
	if files := s.externalFiles(); len(files) > 0 {
		return nil, fmt.Errorf("its weights are in %q; load it with LoadFS or from its path", files[0])
	}
	return s, nil
}

func openFS(fsys fs.FS, name string) (*source, error) {
	if fsys == nil {
		return nil, errors.New("the file system is nil; pass one")
	}
	if err := checkFile(fs.Stat(fsys, name)); err != nil {
		return nil, err
	}
	data, err := fs.ReadFile(fsys, name)
	if err != nil {
		return nil, err
	}
	s, err := scanBytes(data)
	if err != nil {
		return nil, err
	}
	files := s.externalFiles()
	if len(files) == 0 {
		return s, nil
	}
	temporary, err := os.MkdirTemp("", "berth-onnx-")
	if err != nil {
		return nil, err
	}
	if s, err = openCopy(fsys, name, files, temporary); err != nil {
		os.RemoveAll(temporary)
		return nil, err
	}
	s.temporary = temporary
	return s, nil
}

// openCopy copies a model and its external files to dir, and opens it there.
func openCopy(fsys fs.FS, name string, files []string, dir string) (*source, error) {
	for _, file := range append(files, path.Base(name)) {
		if !filepath.IsLocal(file) {
			return nil, fmt.Errorf("its weights are in %q, which is outside its folder; export it again", file)
		}
		err := copyFile(fsys, path.Join(path.Dir(name), file), filepath.Join(dir, file))
		if errors.Is(err, fs.ErrNotExist) {
			return nil, missingData(file)
		}
		if err != nil {
			return nil, err
		}
	}
	return openPath(filepath.Join(dir, path.Base(name)))
}

func copyFile(fsys fs.FS, from, to string) error {
	in, err := fsys.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	out, err := os.Create(to)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	return errors.Join(err, out.Close())
}

// externalFiles lists the files that hold the model's weights, relative to its folder.
func (s *source) externalFiles() []string {
	var files []string
	for _, w := range s.Weights {
		if w.File != "" {
			files = append(files, w.File)
		}
	}
	slices.Sort(files)
	return slices.Compact(files)
}

// openExternal returns a file in the model's folder, which close closes, or nil.
func (s *source) openExternal(name string) *os.File {
	if s.external[name] == nil {
		file, err := os.OpenInRoot(filepath.Dir(s.path), name)
		if err != nil {
			return nil
		}
		s.external[name] = file
	}
	return s.external[name]
}

// checkUnchanged says if the model's file has been replaced or written to since it was opened.
func (s *source) checkUnchanged() error {
	if s.info == nil {
		return nil
	}
	now, err := os.Stat(s.path)
	if err == nil && !diskfile.SameVersion(s.info, now) {
		return errors.New("the file changed while it was loaded; load it again")
	}
	return nil
}

func missingData(file string) error {
	return errtext.Newf(fs.ErrNotExist, "its weights are in %q, which is missing; put that file beside the model", file)
}

// checkExternalData says if a file that holds weights is missing or too short, as after
// copying only the model or an interrupted download.
func (s *source) checkExternalData() error {
	for _, w := range s.Weights {
		if !filepath.IsLocal(w.File) {
			continue // the weight is in the model, or the runtime has refused the path
		}
		need := w.Offset + sizeOfWeight(w)
		info, err := os.Stat(filepath.Join(filepath.Dir(s.path), w.File))
		if errors.Is(err, fs.ErrNotExist) {
			return missingData(w.File)
		}
		if err == nil && info.Mode().IsRegular() && info.Size() < need {
			return fmt.Errorf("its weights are in %q, which has %d bytes of at least %d; "+
				"fetch that file again, with `git lfs pull` if it is in Git LFS", w.File, info.Size(), need)
		}
	}
	return nil
}
