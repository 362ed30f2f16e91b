package ckpt

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text"
)

// "No checkpoint" makes a job start from zero, so it is said only over a folder without
// saved tensors. When a search finds no candidate, this file looks once more, at every
// file and by its content, and works out the pattern that would pick what it finds.

// enoughSaved is how many files of tensors are enough to describe a folder.
const enoughSaved = 200

// findSavedTensors returns some of the files of tensors in the folders that k collected.
func findSavedTensors(k *collector) (paths []string) {
	seen := map[*folder]bool{}
	var visit func(f *folder)
	visit = func(f *folder) {
		if seen[f] {
			return
		}
		seen[f] = true
		entries, _ := os.ReadDir(f.path) // the collector has reported a failure
		for _, e := range entries {
			path := filepath.Join(f.path, e.Name())
			if len(paths) < enoughSaved && !e.IsDir() && !isLitter(e.Name()) && holdsSavedTensors(path) {
				paths = append(paths, path)
			}
		}
		for _, sub := range f.subfolders {
			visit(sub)
		}
	}
	for _, f := range k.folders {
		visit(f)
	}
	slices.Sort(paths)
	return paths
}

func holdsSavedTensors(path string) bool {
	name := filepath.Base(path)
	switch filepath.Ext(name) {
	case ".safetensors", ".npy", ".npz", ".h5", ".hdf5", ".keras", ".msgpack", ".onnx", ".gguf", ".nemo", ".distcp",
		".pdparams", ".joblib", ".eqx", ".jld2", ".zarray", ".ocdbt":
		return true
	case ".txt", ".log", ".out", ".err", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".csv", ".md", ".py", ".pyc", ".go",
		".sh", ".png", ".jpg", ".jpeg", ".wav", ".flac", ".mp4":
		return false // spares opening each file of a data set
	}
	head := readStart(path, headSize)
	for _, magic := range []string{"\x93NUMPY", "\x89HDF", "GGUF"} {
		if bytes.HasPrefix(head, []byte(magic)) {
			return true
		}
	}
	if len(head) == 0 || isText(head) {
		return false
	}
	f, flaw := checkFile(path, false)
	if f.parsed || f.hasTensors {
		return f.hasTensors
	}
	// What is left is cut short, or in a format of the program's own.
	isTensorFlow := strings.Contains(name, ".data-")
	isNamedSo := isCheckpointName(name) || partWords.anyIn(name) || isStepName(filepath.Base(filepath.Dir(path)))
	isTokenizer := strings.Contains(name, "tokenizer") || strings.Contains(name, "piece")
	return isTensorFlow || (flaw != nil && isTensorName(name)) || (isNamedSo && !isByproduct(name) && !isTokenizer)
}

func isText(head []byte) bool {
	return !slices.ContainsFunc(head, func(c byte) bool { return c < '\t' || (c > '\r' && c < '\x1b') })
}

// unknownLayoutError names the saved tensors, and the patterns that pick them.
func unknownLayoutError(root, resolvedRoot string, paths []string) error {
	const few = 3
	var patterns, examples []string
	for _, path := range paths {
		if pattern := patternFor(resolvedRoot, path); !slices.Contains(patterns, pattern) {
			patterns = append(patterns, pattern)
			examples = append(examples, path)
		}
	}
	var flags []string
	for _, pattern := range patterns[:min(few, len(patterns))] {
		flags = append(flags, "--pattern '"+strings.ReplaceAll(pattern, "'", `'\''`)+"'")
	}
	examples = examples[:len(flags)]
	what := strings.Join(examples, ", ")
	if more := len(paths) - len(examples); len(paths) == enoughSaved {
		what += " and many other files"
	} else if more > 0 {
		what += " and " + text.Count(more, "other file")
	}
	return fmt.Errorf("%w in %s, but it holds saved tensors: %s; to resume from them add %s, "+
		"and if they are no checkpoints give the pattern that yours will have",
		ErrUnknownLayout, root, what, strings.Join(flags, " or "))
}

// patternFor returns a pattern for the series that a file belongs to. That is the file's
// name if it has a step in it, and else the nearest folder that has a number.
func patternFor(root, path string) string {
	name := filepath.Base(path)
	isPart := hasRank(name) || shardCount().MatchString(name) || strings.Contains(name, "shard")
	for dir := filepath.Dir(path); isBelow(dir, root); dir = filepath.Dir(dir) {
		folder := filepath.Base(dir)
		hasOwnCount := !isPart && parseProgress(stem(name)).unit() != unknown && !isStepName(folder)
		if hasOwnCount {
			break
		}
		if (parseProgress(folder).unit() != unknown && !hasRank(folder)) || exists(filepath.Join(dir, "config.json")) {
			return globOf(folder)
		}
	}
	return globOf(stem(name)) + escapeGlob(name[len(stem(name)):])
}

func isBelow(dir, root string) bool { return dir != root && dir != filepath.Dir(dir) }

var (
	numberInName = text.Pattern(`\d+(\.\d+)?`)
	globSyntax   = text.Pattern(`[*?[\\]`)
)

func escapeGlob(name string) string { return globSyntax().ReplaceAllString(name, `\$0`) }

// globOf returns a pattern for the names that differ from name in their numbers.
func globOf(name string) string {
	if isNumber(name) {
		return "[0-9]*"
	}
	return numberInName().ReplaceAllString(escapeGlob(name), "*")
}
