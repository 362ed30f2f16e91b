package format

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"

	"github.com/berth/berth/internal/format/dcp"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/text/errtext"
)

// openDistributed opens a folder of torch.distributed.checkpoint.
func openDistributed(dir string) (*File, error) {
	f := &File{Format: "dcp", isPyTorch: true}
	if err := f.readDistributed(dir); err != nil {
		_ = f.Close() // only read
		return nil, err
	}
	return f, nil
}

func (f *File) readDistributed(dir string) error {
	size, err := f.openShardFiles(dir)
	if err != nil {
		return err
	}
	contents, err := f.distributed.Contents()
	if err != nil {
		return err
	}
	f.Contents = *contents
	sortContents(&f.Contents)
	return f.checkExpansion(size)
}

// openShardFiles reads the metadata and opens the files that it names. It returns their size.
func (f *File) openShardFiles(dir string) (size int64, err error) {
	file, err := openRegular(dir + dcp.MetadataName)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, errtext.Newf(fs.ErrNotExist, "a torch.distributed checkpoint without its %s: it is still being saved, "+
			"was saved by each rank apart, or was copied without its hidden files", dcp.MetadataName)
	}
	if err != nil {
		return 0, err
	}
	f.files = append(f.files, file)
	metadata, err := dcp.ReadMetadata(file, file.Info.Size())
	if err != nil {
		return 0, fmt.Errorf("%s: %w", dcp.MetadataName, err)
	}
	lengths := metadata.Lengths()
	if len(lengths) > maxShards {
		return 0, fmt.Errorf("it names more than %d files", maxShards)
	}
	f.distributed = &dcp.Checkpoint{Metadata: metadata, Files: map[string]io.ReaderAt{}}
	var missing []string
	for _, name := range slices.Sorted(maps.Keys(lengths)) {
		file, err := openRegular(dir + name)
		if errors.Is(err, fs.ErrNotExist) {
			missing = append(missing, name)
			continue
		}
		if err != nil {
			return 0, err
		}
		f.files = append(f.files, file)
		if file.Info.Size() < lengths[name] {
			return 0, stored.Truncated("%s has %d of its %d bytes", name, file.Info.Size(), lengths[name])
		}
		f.distributed.Files[name] = file
		size += file.Info.Size()
	}
	if len(missing) > 0 {
		return 0, errtext.Newf(fs.ErrNotExist, "missing %d of the %d files that its %s names: %s",
			len(missing), len(lengths), dcp.MetadataName, Some(missing))
	}
	return size, nil
}
