package format

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/dcp"
	"github.com/berth/berth/internal/format/hub"
	"github.com/berth/berth/internal/system/diskfile"
)

// Open is [OpenWith] for tensors as they are stored.
func Open(path string) (*File, error) { return OpenWith(path, Options{}) }

// OpenWith reads the headers of a tensor file, of an index of shards, or of the model
// in a folder. A path that does not exist may be an id in the Hugging Face cache.
func OpenWith(path string, o Options) (*File, error) {
	if err := o.check(); err != nil {
		return nil, err
	}
	f, err := openPathOrID(path)
	if errors.Is(err, ErrTruncated) {
		return nil, fmt.Errorf("%w; download or copy it again, or wait until it is written", err)
	}
	if err != nil {
		return nil, withRemedy(err)
	}
	f.Path, f.options = path, o
	if err := f.applyOptions(); err != nil {
		_ = f.Close() // only read
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

func openPathOrID(path string) (*File, error) {
	_, err := os.Lstat(path)
	repo, isID := hub.ByID(path)
	switch {
	case !isID || !errors.Is(err, fs.ErrNotExist):
		return openPath(path)
	case repo.IsCached():
		return openRepo(repo)
	}
	_, err = openPath(path)
	if looksLikeFile(path) {
		return nil, err
	}
	return nil, fmt.Errorf("%w, and the Hugging Face cache has no %s; berth does not download, so if it is a model's id, run `%s`",
		err, repo.Folder, repo.DownloadCommand())
}

// looksLikeFile reports whether a path that could be a model's id is more likely a mistyped file.
func looksLikeFile(path string) bool {
	extension := strings.ToLower(filepath.Ext(path))
	if slices.Contains(append(extensions(anyFormat), ".json", ".onnx", ".tar"), extension) {
		return true
	}
	parent, _, hasParent := strings.Cut(path, "/")
	_, err := os.Stat(parent)
	return hasParent && err == nil
}

func openRepo(repo hub.Repo) (*File, error) {
	snapshot, err := repo.Snapshot()
	if err != nil {
		return nil, err
	}
	f, err := openPath(snapshot)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errNoTensorFile) {
		return nil, fmt.Errorf("%w; berth does not download, so fetch what is missing with `%s`", err, repo.DownloadCommand())
	}
	return f, err
}

// openPath opens a file with any others that belong to it, or a folder.
func openPath(path string) (*File, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return openFolder(path)
	}
	dir, name := filepath.Split(path)
	if name == dcp.MetadataName {
		return openFolder(asFolder(dir))
	}
	f, err := openFile(path)
	switch {
	case errors.Is(err, errJSON) && name == pipelineIndex:
		return openFolder(asFolder(dir))
	case errors.Is(err, errJSON):
		f, err = openIndex(path)
	case err == nil && f.Split.Files > 1:
		f, err = openSplit(f)
	default:
		return f, err
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

// openRegular opens a file that can be read at any offset.
func openRegular(path string) (*diskfile.File, error) {
	file, err := diskfile.Open(path)
	if err != nil {
		return nil, err
	}
	if !file.Info.Mode().IsRegular() {
		_ = file.Close() // only read
		return nil, fmt.Errorf("%s: not a regular file; tensors are read in place, so save a pipe's output to a file first", path)
	}
	return file, nil
}

// openFile opens one file, and no other that it may name.
func openFile(path string) (*File, error) {
	file, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	var f *File
	if strings.HasSuffix(path, dcp.Extension) { // its first shard would pass for a whole file
		err = errors.New("one rank's part of a torch.distributed checkpoint; name its folder")
	} else {
		f, err = parse(file, file.Info.Size())
	}
	if err == nil {
		err = f.verifySmallHeaders()
	}
	if err != nil {
		_ = file.Close() // only read
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	f.Path = path
	f.files = []*diskfile.File{file}
	return f, nil
}

// verifySmallHeaders leaves a large header to [File.Prepare]. Such a header is mostly
// NumPy arrays, which listing the tensors has not had to read.
func (f *File) verifySmallHeaders() error {
	const small = 16 << 20
	for _, r := range f.Headers {
		if r.Size > small {
			continue
		}
		if err := r.VerifyOnce(context.Background()); err != nil {
			return fmt.Errorf("its header is %w", err)
		}
	}
	return nil
}

// asFolder returns a folder's path with a final separator. It is never cleaned, as it
// may pass through links.
func asFolder(path string) string {
	if path == "" {
		return "./"
	}
	return strings.TrimSuffix(path, "/") + "/"
}
