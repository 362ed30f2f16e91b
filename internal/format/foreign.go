package format

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/text/textfile"
)

// This file says what a file is when it is in none of the formats.

const whatIsRead = "berth reads .safetensors, .gguf, .npy, .npz and what torch.save writes"

var (
	errLFSPointer = errors.New("a Git LFS pointer, not the file it stands for; fetch that with `git lfs pull`")
	errWebPage    = errors.New("an HTML or XML page, not a tensor file; the download probably needed a login or another address")
	errONNX       = errors.New("an ONNX model, which is a graph and not a tensor file; " +
		"run it with berth's onnx package, or save the weights that it was exported from")
)

// explainForeign says as much as can be said of a file that starts with head.
func explainForeign(head []byte) error {
	s := string(head)
	startsWith := func(magics ...string) bool {
		return slices.ContainsFunc(magics, func(magic string) bool { return strings.HasPrefix(s, magic) })
	}
	switch text := asText(head); {
	case s == "":
		return stored.Truncated("the file is empty")
	case isZeros(head):
		return errors.New("it starts with zeros, like a download or copy that never finished")
	case strings.HasPrefix(text, "version https://git-lfs"):
		return errLFSPointer
	case isWebPage(text):
		return errWebPage
	case len(s) > 9 && (s[8:10] == `{"` || s[8:10] == "{}"):
		return errors.New("its safetensors header claims a size too large for any file")
	case startsWith("\x1f\x8b", "\x28\xb5\x2f\xfd", "\xfd7zXZ", "BZh"):
		return errors.New("a compressed file (gzip, zstd, xz or bzip2); unpack it first")
	case len(s) > 262 && s[257:262] == "ustar":
		return errors.New("a tar archive; unpack it first, or if it is a checkpoint in PyTorch's earliest format, " +
			"load and save it again in Python")
	case startsWith("lmgg", "fmgg", "tjgg"):
		return errors.New("a GGML file, the format that GGUF replaced; download the model as GGUF")
	case startsWith("\x89HDF"):
		return errors.New("an HDF5 file; " + whatIsRead)
	case isONNX(head):
		return errONNX
	case isPickle(head):
		return errors.New("a plain Python pickle, not written by torch.save; " + whatIsRead)
	case len(s) < 8:
		return errors.New("too short to be a tensor file; it may be truncated")
	case isPrintable(text):
		return fmt.Errorf("not a tensor file but text, which starts %.80q", strings.TrimSpace(text))
	}
	return errors.New("not a tensor file; " + whatIsRead)
}

func explainForeignZip(members []stored.Member) error {
	isExported := slices.ContainsFunc(members, func(m stored.Member) bool {
		return strings.HasSuffix(m.Name, "/archive_format") || strings.HasSuffix(m.Name, "serialized_exported_program.json")
	})
	if isExported {
		return errors.New("a program from torch.export, not a checkpoint; " +
			"in Python, save torch.export.load(path).state_dict with torch.save")
	}
	return errors.New("a zip archive with neither a PyTorch checkpoint nor NumPy arrays at its top; unpack it first")
}

// asText decodes the start of a file, and drops the white space before it.
func asText(head []byte) string {
	text, _ := io.ReadAll(textfile.NewReader(bytes.NewReader(head))) // what can be decoded is enough
	return strings.TrimLeft(string(text), " \t\r\n")
}

func isJSON(head []byte) bool {
	text := asText(head)
	if text == "" {
		return len(head) == headSize
	}
	return text[0] == '{' && !strings.Contains(text, "\x00")
}

func isZeros(head []byte) bool { return len(bytes.Trim(head, "\x00")) == 0 }

func isWebPage(text string) bool {
	lower := strings.ToLower(text)
	tags := []string{"<!doctype", "<html", "<head", "<body", "<?xml", "<!--", "<script", "<title", "<meta", "<h1"}
	return strings.HasPrefix(text, "<") && slices.ContainsFunc(tags, func(tag string) bool { return strings.Contains(lower, tag) })
}

// isONNX looks for a protocol buffer that starts with a small number in field 1, the
// version, and goes on with another of a model's fields: the producer, its version,
// the domain, the model's version, a description, the graph or the operator sets.
func isONNX(head []byte) bool {
	const nextFields = "\x12\x1a\x22\x28\x32\x3a\x42"
	return len(head) > 3 && head[0] == 0x08 && head[1] < 64 && strings.IndexByte(nextFields, head[2]) >= 0
}

func isPickle(head []byte) bool {
	return len(head) > 1 && head[0] == 0x80 && head[1] >= 2 && head[1] <= 5
}

func isPrintable(s string) bool {
	isControl := func(r rune) bool { return r < ' ' && !unicode.IsSpace(r) }
	return utf8.ValidString(s[:min(len(s), 80)]) && !strings.ContainsFunc(s, isControl)
}
