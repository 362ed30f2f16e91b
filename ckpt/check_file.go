package ckpt

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/format/pt"
	"github.com/berth/berth/internal/format/safetensors"
	"github.com/berth/berth/internal/format/stored"
)

// A file of a known format is checked against its own headers. Any other may be a
// program's own format, and passes unless it is zeros or a few bytes.

const (
	minFileSize = 8 // no format fits in less
	headSize    = 512
	// A raw dump of numbers may start with some zeros, but hardly with this many.
	maxLeadingZeros = 64 << 10
	zipMagic        = "PK\x03\x04"
)

// openFile opens a file for reading, and does not wait if it is a pipe.
func openFile(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// readStart returns up to n bytes of a file, or none if it cannot be read.
func readStart(path string, n int) []byte {
	f, err := openFile(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	return readAt(f, 0, n)
}

// readAt returns as many of n bytes as can be read.
func readAt(r io.ReaderAt, offset int64, n int) []byte {
	buf := make([]byte, n)
	n, _ = r.ReadAt(buf, offset)
	return buf[:n]
}

// checkFile returns what a file holds, or why it cannot be loaded.
func checkFile(path string, verify bool) (facts, *flaw) {
	f, err := openFile(path)
	if err != nil {
		return facts{}, unreadable(err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return facts{}, unreadable(err)
	}
	if flaw := flawOf(info.Mode(), info.Size()); flaw != nil {
		return facts{}, flaw
	}
	return checkContent(io.NewSectionReader(f, 0, info.Size()), filepath.Ext(path), verify)
}

func checkContent(r *io.SectionReader, extension string, verify bool) (facts, *flaw) {
	if err := format.CheckComplete(r, r.Size()); errors.Is(err, format.ErrTruncated) {
		return facts{}, truncatedFile
	} else if err != nil {
		return facts{}, unreadable(err)
	}
	head := readAt(r, 0, headSize)
	switch {
	case r.Size() < minFileSize:
		return facts{}, tinyFile
	case isSafetensors(head):
		_, err := safetensors.Read(r, r.Size())
		return facts{hasTensors: true}, flawOfError(err)
	case bytes.HasPrefix(head, []byte(zipMagic)):
		return checkZip(r, verify)
	case pt.IsLegacy(head):
		return checkLegacy(r)
	case isPickle(head):
		return checkPickle(r)
	case isZeros(head) && (promisesHeader(extension) || isZeros(readAt(r, 0, maxLeadingZeros))):
		return facts{}, zeroedFile
	case stored.CheckZip(r, r.Size()) == nil: // one whose start is damaged
		return checkZip(r, verify)
	}
	return facts{}, nil
}

func isSafetensors(head []byte) bool {
	return len(head) > 8 && binary.LittleEndian.Uint64(head) < 1<<32 && head[8] == '{'
}

func isPickle(head []byte) bool {
	const protoOpcode, lastProtocol = 0x80, 5
	return len(head) > 1 && head[0] == protoOpcode && head[1] >= 2 && head[1] <= lastProtocol
}

func isZeros(data []byte) bool { return len(bytes.TrimLeft(data, "\x00")) == 0 }

// promisesHeader reports whether every format saved under an extension starts with a header.
func promisesHeader(extension string) bool {
	return extension != ckptSuffix && extension != ".bin" && isTensorName(extension)
}

// flawOfError returns the flaw for a parser's error, which may be nil.
func flawOfError(err error) *flaw {
	_, isIO := errors.AsType[*fs.PathError](err)
	switch {
	case err == nil, errors.Is(err, pickle.ErrTooLarge): // a limit of ours, not a fault of the file
		return nil
	case isIO:
		return unreadable(err)
	case errors.Is(err, format.ErrTruncated), errors.Is(err, io.ErrUnexpectedEOF):
		return truncatedFile
	}
	return &flaw{Corrupt, "corrupt: " + strings.TrimPrefix(err.Error(), "corrupt: ")}
}

// checkZip reads every member's header, and the pickle of a file from torch.save.
func checkZip(r *io.SectionReader, verify bool) (facts, *flaw) {
	members, err := stored.ReadZip(r, r.Size())
	if err != nil {
		return facts{}, flawOfError(err)
	}
	var f facts
	for _, m := range members {
		isState := strings.HasSuffix(m.Name, "/data.pkl") && strings.Count(m.Name, "/") == 1
		if verify || isState {
			err = m.Verify(context.Background())
		}
		if err == nil && isState {
			f, err = readFacts(m.Open())
		}
		if flaw := flawOfError(err); flaw != nil {
			return facts{}, flaw
		}
		err = nil
		if strings.HasSuffix(m.Name, ".npy") || strings.HasSuffix(m.Name, ".h5") || strings.Contains(m.Name, "/data/") {
			f.hasTensors = true
		}
	}
	return f, nil
}

// checkLegacy reads a file from before PyTorch 1.6, whose fourth pickle is the saved value.
func checkLegacy(r *io.SectionReader) (facts, *flaw) {
	var offset int64
	for range 3 {
		survey, err := pickle.Scan(io.NewSectionReader(r, offset, r.Size()-offset))
		if err != nil {
			return facts{}, flawOfError(err)
		}
		offset += survey.Len
	}
	f, err := readFacts(io.NewSectionReader(r, offset, r.Size()-offset))
	return f, flawOfError(err)
}

// checkPickle reads what pickle.dump wrote. joblib puts raw arrays in the middle of
// a pickle, so one that makes no sense is flawed only if it also lacks its last opcode.
func checkPickle(r *io.SectionReader) (facts, *flaw) {
	f, err := readFacts(io.NewSectionReader(r, 0, r.Size()))
	if err != nil && string(readAt(r, r.Size()-1, 1)) == "." && bytes.Contains(readAt(r, 0, 1<<20), []byte("joblib")) {
		return facts{hasTensors: true}, nil
	}
	return f, flawOfError(err)
}
