package format

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/berth/berth/internal/format/npy"
	"github.com/berth/berth/internal/format/safetensors"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/system/atomicfile"
)

// copyBuffer fits the processor's cache and makes system calls rare.
const copyBuffer = 256 << 10

// ByExtension returns the format that Write gives a file of this name.
func ByExtension(path string) (string, error) {
	switch name := strings.ToLower(strings.TrimPrefix(filepath.Ext(path), ".")); name {
	case Npy, Npz, Safetensors:
		return name, nil
	}
	return "", fmt.Errorf("cannot write %s: its name must end in .safetensors, .npy or .npz", path)
}

// Write writes tensors to path, whole or not at all, and reorders outputs. Unless
// replace is set, the error for an existing file matches fs.ErrExist. Only
// .safetensors keeps the metadata.
func Write(path string, outputs []stored.Output, metadata map[string]string, replace bool) error {
	name, err := ByExtension(path)
	if err != nil {
		return err
	}
	save := atomicfile.WriteNew
	if replace {
		save = atomicfile.Write
	}
	if err = checkNames(outputs, name); err == nil {
		err = save(path, func(file *os.File) error {
			w := bufio.NewWriterSize(file, copyBuffer)
			if err := encode(w, name, outputs, metadata); err != nil {
				return err
			}
			return w.Flush()
		})
	}
	switch {
	case err == nil:
		return nil
	case strings.HasPrefix(err.Error(), "write "+path):
		return fmt.Errorf("cannot %w", err)
	}
	return fmt.Errorf("cannot write %s: %w", path, err)
}

// checkNames sorts outputs by name.
func checkNames(outputs []stored.Output, format string) error {
	slices.SortFunc(outputs, func(a, b stored.Output) int { return strings.Compare(a.Name, b.Name) })
	if format == Npy && len(outputs) != 1 {
		return fmt.Errorf("a .npy file holds one tensor, not %d; choose one, or write .npz", len(outputs))
	}
	for i, o := range outputs {
		if i > 0 && o.Name == outputs[i-1].Name {
			return fmt.Errorf("two tensors are named %q", o.Name)
		}
		if format != Npy && !utf8.ValidString(o.Name) {
			return fmt.Errorf("the name %q is not valid UTF-8", o.Name)
		}
	}
	return nil
}

func encode(w io.Writer, format string, outputs []stored.Output, metadata map[string]string) error {
	switch format {
	case Npy:
		return npy.Write(w, outputs[0])
	case Npz:
		return npy.WriteArchive(w, outputs)
	}
	return safetensors.Write(w, outputs, metadata)
}
