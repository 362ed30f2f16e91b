package format

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/dcp"
	"github.com/berth/berth/internal/format/hub"
)

var errNoTensorFile = errors.New("holds no tensor file and no index of shards")

// openFolder opens the one model in a folder.
func openFolder(path string) (*File, error) {
	if repo, ok := hub.ByFolder(path); ok {
		return openRepo(repo)
	}
	names, err := fileNames(path)
	if err != nil {
		return nil, err
	}
	var f *File
	switch {
	case len(matching(names, "*"+dcp.Extension)) > 0, isOnlyMetadata(path, names):
		f, err = openDistributed(asFolder(path))
	case slices.Contains(names, pipelineIndex):
		f, err = openPipeline(path, names)
	default:
		return openWeights(path, names)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

// isOnlyMetadata reports whether a folder is a distributed checkpoint that has lost all its shards.
func isOnlyMetadata(path string, names []string) bool {
	_, err := os.Stat(asFolder(path) + dcp.MetadataName)
	return len(names) == 0 && err == nil
}

// fileNames lists what a folder holds beside hidden files and other folders, in order.
func fileNames(path string) ([]string, error) {
	entries, err := os.ReadDir(path)
	var names []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") && !entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// matching returns the names that match any of the patterns, in any letter case.
func matching(names []string, patterns ...string) []string {
	var found []string
	for _, name := range names {
		matches := func(pattern string) bool {
			ok, _ := filepath.Match(pattern, strings.ToLower(name)) // the patterns are sound
			return ok
		}
		if slices.ContainsFunc(patterns, matches) {
			found = append(found, name)
		}
	}
	return found
}

// weightPatterns lists the names of a folder's weights, in groups of falling
// preference. Like transformers and diffusers it prefers safetensors, and the usual
// names to any other.
func weightPatterns() [][]string {
	var anyTensorFile []string
	for _, extension := range extensions(anyFormat) {
		anyTensorFile = append(anyTensorFile, "*"+extension)
	}
	return [][]string{
		{"model.safetensors"}, {"model.safetensors.index.json"},
		{"diffusion_pytorch_model.safetensors"}, {"diffusion_pytorch_model.safetensors.index.json"},
		{"pytorch_model.bin"}, {"pytorch_model.bin.index.json"},
		{"*.safetensors.index.json"}, {"*.index.json"},
		{"*.safetensors.index.*.json"}, // of a variant, such as fp16
		{"*.safetensors"}, {"diffusion_pytorch_model.bin"},
		anyTensorFile,
	}
}

// openWeights opens the preferred file, or series of files, among a folder's names.
func openWeights(path string, names []string) (*File, error) {
	dir := asFolder(path)
	for _, patterns := range weightPatterns() {
		found := matching(names, patterns...)
		if len(found) == 0 {
			continue
		}
		if series := numbered(found); series != nil {
			f, err := openSeries(dir, series)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", path, err)
			}
			return f, nil
		}
		if len(found) > 1 {
			return nil, fmt.Errorf("%s holds several tensor files (%s); name one", path, Some(found))
		}
		// A link to a folder could lead back to this one.
		if info, err := os.Stat(dir + found[0]); err != nil || !info.IsDir() {
			return openPath(dir + found[0])
		}
	}
	if models := matching(names, "*.onnx"); len(models) > 0 {
		return nil, fmt.Errorf("%s: %w", dir+models[0], errONNX)
	}
	return nil, fmt.Errorf("%s %w", path, errNoTensorFile)
}
