package format

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/system/atomicfile"
)

func isWritable(f *format) bool { return f.write != nil }

// formatToWrite returns the format that a file of this name is written in.
func formatToWrite(path string) (*format, error) {
	for _, f := range formats {
		if isWritable(f) && strings.EqualFold(filepath.Ext(path), f.extensions[0]) {
			return f, nil
		}
	}
	all := extensions(isWritable)
	last := len(all) - 1
	return nil, fmt.Errorf("cannot write %s: its name must end in %s or %s", path, strings.Join(all[:last], ", "), all[last])
}

// Write writes tensors to path, whole or not at all, and reorders outputs. Unless
// replace is set, the error for an existing file matches fs.ErrExist. Only
// .safetensors keeps the metadata.
func Write(path string, outputs []stored.Output, metadata map[string]string, replace bool) error {
	return write(path, outputs, metadata, replace, func(*os.File) error { return nil })
}

// write calls prepare with the new file before anything is in it.
func write(path string, outputs []stored.Output, metadata map[string]string, replace bool, prepare func(*os.File) error) error {
	to, err := formatToWrite(path)
	if err != nil {
		return err
	}
	if err := sortAndCheckNames(outputs); err != nil {
		return fmt.Errorf("cannot write %s: %w", path, err)
	}
	save := atomicfile.WriteNew
	if replace {
		save = atomicfile.Write
	}
	err = save(path, func(file *os.File) error {
		if err := prepare(file); err != nil {
			return err
		}
		w := bufio.NewWriterSize(file, copyBuffer)
		if err := to.write(w, outputs, metadata); err != nil {
			return err
		}
		return w.Flush()
	})
	if err == nil {
		return nil
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok && failure.Op == "write" && failure.Path == path {
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("cannot %w", err) // with its remedy
		}
		return fmt.Errorf("cannot %w", failure)
	}
	return fmt.Errorf("cannot write %s: %w", path, err)
}

func sortAndCheckNames(outputs []stored.Output) error {
	slices.SortFunc(outputs, func(a, b stored.Output) int { return strings.Compare(a.Name, b.Name) })
	for i, o := range outputs {
		if i > 0 && o.Name == outputs[i-1].Name {
			return fmt.Errorf("two tensors are named %q", o.Name)
		}
		if !utf8.ValidString(o.Name) {
			return fmt.Errorf("the name %q is not valid UTF-8", o.Name)
		}
	}
	return nil
}
