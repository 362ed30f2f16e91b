package ckpt

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/berth/berth/ckpt/internal/dirscan"
)

// A folder checkpoint is many files, of which its writer leaves one, the marker,
// for last. The marker says that the rest is there, and its time is the
// checkpoint's: overwriting files leaves the folder's own time alone.

type layout uint8

const (
	plainFile layout = iota
	huggingFace
	deepSpeed
	lightning
	dcp
	unknownFolder
)

var layoutNames = [...]string{"file", "huggingface", "deepspeed", "lightning", "dcp", "folder"}

var markers = [...]string{
	huggingFace: "trainer_state.json",
	deepSpeed:   "latest", // holds the name of the subfolder with the states
	lightning:   "meta.pt",
	dcp:         ".metadata",
}

// signs are what the names in a folder say about its layout.
type signs struct {
	trainerState, latest, meta, metadata bool // the markers
	trainer                              bool // a file that Trainer writes early
	shards                               bool // of torch.distributed.checkpoint
	states                               bool // of DeepSpeed
	checkpoints                          bool // entries with the default suffix
	matches                              bool // files that match a pattern
}

func (s *signs) note(e dirscan.Entry) {
	switch name := e.Name(); {
	case strings.HasSuffix(name, defaultSuffix):
		s.checkpoints = true
	case e.Type == dirscan.Folder:
	case name == markers[huggingFace]:
		s.trainerState = true
	case name == markers[deepSpeed]:
		s.latest = true
	case name == markers[lightning]:
		s.meta = true
	case name == markers[dcp]:
		s.metadata = true
	case name == "config.json", name == "training_args.bin", strings.HasSuffix(name, ".safetensors"),
		strings.HasPrefix(name, "pytorch_model"), strings.HasPrefix(name, "adapter_"):
		s.trainer = true
	case strings.HasSuffix(name, ".distcp"):
		s.shards = true
	case isStates(name):
		s.states = true
	}
}

func isStates(name string) bool { return strings.HasSuffix(name, "_model_states.pt") }

// classify returns the candidate that the folder at path is, or nil if it is an
// ordinary folder. named says that it, or a link to it, matches a pattern.
func classify(path string, s signs, named bool) *candidate {
	name := filepath.Base(path)
	suffixed := strings.HasSuffix(name, defaultSuffix)
	step, numbered := strings.CutPrefix(name, "checkpoint-")
	numbered = numbered && step != "" && strings.Trim(step, "0123456789") == ""
	tag := ""
	if s.latest {
		tag = readTag(path)
	}
	var l layout
	switch {
	// Trainer also leaves its state in the folder above its checkpoints, so the
	// marker alone proves nothing.
	case s.trainerState && (numbered || named && suffixed):
		l = huggingFace
	case s.meta && (s.shards || named && suffixed && !s.checkpoints):
		l = lightning
	case s.shards, s.metadata && named && suffixed && !s.checkpoints:
		l = dcp
	// Other programs name their folders as Trainer does.
	case numbered && !s.checkpoints && (s.trainer || !s.matches):
		l = huggingFace
	case tag != "", s.states && !s.checkpoints:
		l = deepSpeed
	case named && suffixed && !s.checkpoints:
		l = unknownFolder
	default:
		return nil
	}

	c := candidateAt(path, 0)
	c.layout = l
	if p := parseProgress(tag); l == deepSpeed && p.unit() == steps {
		c.progress = p
	}
	switch {
	case l == unknownFolder:
		c.flaw = incomplete("it has no completion marker")
	case l == deepSpeed && tag == "":
		c.time, c.flaw = statTag(absolute(workingDir(), path))
	default:
		c.time, c.flaw = statPart(path, markers[l])
	}
	if info, err := os.Stat(path); c.flaw != nil && err == nil {
		c.time = info.ModTime().UnixNano()
	}
	return c
}

func incomplete(reason string) *flaw { return &flaw{Incomplete, "incomplete: " + reason} }

// statPart returns the time of a file that a folder checkpoint needs.
func statPart(dir, name string) (modTime int64, f *flaw) {
	switch info, err := os.Stat(filepath.Join(dir, name)); {
	case errors.Is(err, fs.ErrNotExist):
		return 0, incomplete(name + " is missing")
	case err != nil:
		return 0, unreadable(err)
	case !info.Mode().IsRegular():
		return 0, incomplete(name + " is not a file")
	case info.Size() == 0:
		return 0, incomplete(name + " is empty")
	default:
		return info.ModTime().UnixNano(), nil
	}
}

// statTag returns the time of one of DeepSpeed's subfolders, found by itself. It
// was finished if the marker beside it names it, or a later step.
func statTag(path string) (modTime int64, f *flaw) {
	parent, name := filepath.Split(path)
	tag := readTag(parent)
	if tag == name {
		return statPart(parent, markers[deepSpeed])
	}
	if p, last := parseProgress(name), parseProgress(tag); p.unit() != steps || p >= last {
		return 0, incomplete("no file called latest beside it names it")
	}
	info, err := os.Stat(path)
	if err != nil {
		return 0, unreadable(err)
	}
	return info.ModTime().UnixNano(), nil
}

// openFile opens a file for reading, and does not wait if it is a pipe.
func openFile(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// readTag returns the subfolder that DeepSpeed's marker in dir names, or "" if
// the file is somebody else's.
func readTag(dir string) string {
	if _, f := statPart(dir, markers[deepSpeed]); f != nil {
		return ""
	}
	f, err := openFile(filepath.Join(dir, markers[deepSpeed]))
	if err != nil {
		return ""
	}
	defer f.Close()
	content, _ := io.ReadAll(io.LimitReader(f, 4096))
	tag := strings.TrimSpace(strings.TrimPrefix(string(content), "\ufeff"))
	if !filepath.IsLocal(tag) {
		return ""
	}
	if strings.HasPrefix(tag, "global_step") || hasStates(filepath.Join(dir, tag)) {
		return tag
	}
	return ""
}

func hasStates(dir string) bool {
	entries, _ := os.ReadDir(dir)
	return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return isStates(e.Name()) })
}

// checkFolder looks inside a folder whose marker is there. A copy that was
// interrupted may have brought the marker and not the rest.
func checkFolder(dir string, l layout) *flaw {
	sub := "."
	switch l {
	case huggingFace:
		if cutJSON(filepath.Join(dir, markers[l])) {
			return incomplete(markers[l] + " is truncated")
		}
	case deepSpeed:
		if sub = readTag(dir); !hasStates(filepath.Join(dir, sub)) {
			return incomplete("latest names " + sub + ", which has no model states")
		}
	}
	entries, err := os.ReadDir(filepath.Join(dir, sub))
	if err != nil {
		return unreadable(err)
	}
	for _, e := range entries {
		if e.IsDir() || e.Name()[0] == '.' || !slices.Contains([]string{".pt", ".pth", ".bin", ".safetensors"}, filepath.Ext(e.Name())) {
			continue
		}
		part := filepath.Join(sub, e.Name())
		if _, f := statPart(dir, part); f != nil {
			return f
		}
		if f := checkFile(filepath.Join(dir, part)); f != nil {
			return incomplete(part + " is " + f.reason)
		}
		for _, shard := range neighbours(e.Name()) {
			if _, f := statPart(dir, filepath.Join(sub, shard)); f != nil {
				return f
			}
		}
	}
	return nil
}

// neighbours returns the shards before and after one that is named like
// model-00002-of-00004.safetensors. If every shard has both, none is missing.
func neighbours(name string) (shards []string) {
	const digits = 5
	before, after, _ := strings.Cut(name, "-of-")
	if len(before) < digits || len(after) < digits {
		return nil
	}
	stem := before[:len(before)-digits]
	n, err1 := strconv.Atoi(before[len(stem):])
	total, err2 := strconv.Atoi(after[:digits])
	for _, other := range []int{n - 1, n + 1} {
		if err1 == nil && err2 == nil && 1 <= other && other <= total {
			shards = append(shards, fmt.Sprintf("%s%0*d-of-%s", stem, digits, other, after))
		}
	}
	return shards
}

// cutJSON reports whether a file opens a JSON object and does not close it. It
// only counts braces, because Python writes NaN, which a parser would refuse.
func cutJSON(path string) bool {
	f, err := openFile(path)
	if err != nil {
		return false
	}
	defer f.Close()
	depth, quoted := 0, false
	for r := bufio.NewReader(f); ; {
		c, err := r.ReadByte()
		switch {
		case err != nil:
			return depth > 0
		case quoted && c == '\\':
			_, _ = r.ReadByte() // the next read meets any error again
		case c == '"':
			quoted = !quoted
		case !quoted && c == '{':
			depth++
		case !quoted && c == '}':
			depth--
		}
	}
}
