package format

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text/errtext"
	"github.com/berth/berth/internal/text/textfile"
)

// A diffusers pipeline is a folder with a folder for each component. Its index maps
// the name of a component to its library and class, or to two nulls if it is unused.

const (
	pipelineIndex    = "model_index.json"
	maxPipelineIndex = 1 << 20
)

// openPipeline opens each component that has weights, with its name as a prefix. names
// are the files at the top of the folder.
func openPipeline(path string, names []string) (*File, error) {
	dir := asFolder(path)
	classes, err := readPipelineIndex(dir + pipelineIndex)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", pipelineIndex, err)
	}
	s := newShardSet(dir)
	var missing []string
	for _, name := range slices.Sorted(maps.Keys(classes)) {
		component, err := openComponent(dir + name)
		isAbsent := errors.Is(err, errNoTensorFile)
		switch {
		case isAbsent && needsWeights(dir+name, classes[name]):
			missing = append(missing, name)
		case isAbsent:
		case err != nil:
			return s.finish(err)
		default:
			s.include(name, component)
			s.adopt(name, component)
		}
	}
	if len(s.shards) == 0 {
		// Some repositories also have the whole pipeline as one file.
		if f, err := openWeights(path, names); err == nil {
			return f, nil
		}
	}
	switch {
	case len(missing) > 0:
		return s.finish(errtext.Newf(fs.ErrNotExist, "the pipeline lacks the weights of %s; add them, or name one component's folder",
			Some(missing)))
	case len(s.shards) == 0:
		return nil, fmt.Errorf("the pipeline %w", errNoTensorFile)
	}
	return s.finish(nil)
}

func openComponent(path string) (*File, error) {
	names, err := fileNames(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return openWeights(path, names)
}

// needsWeights reports whether a component is a model. Only a model's folder has a
// config.json; without the folder, the class's name has to tell.
func needsWeights(path, class string) bool {
	if _, err := os.Stat(path); err == nil {
		_, err := os.Stat(path + "/config.json")
		return err == nil
	}
	weightless := []string{"Scheduler", "Tokenizer", "Processor", "FeatureExtractor", "Guidance"}
	return !slices.ContainsFunc(weightless, func(word string) bool { return strings.Contains(class, word) })
}

// readPipelineIndex returns the class of each component in use.
func readPipelineIndex(path string) (map[string]string, error) {
	file, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if file.Info.Size() > maxPipelineIndex {
		return nil, fmt.Errorf("it has %d bytes, and the limit is %d", file.Info.Size(), maxPipelineIndex)
	}
	return parsePipelineIndex(io.NewSectionReader(file, 0, file.Info.Size()))
}

func parsePipelineIndex(r io.Reader) (map[string]string, error) {
	var index map[string]json.RawMessage
	err := json.NewDecoder(textfile.NewReader(r)).Decode(&index)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, fmt.Errorf("%w: the JSON ends early", ErrTruncated)
	}
	if err != nil {
		return nil, fmt.Errorf("malformed JSON: %w", err)
	}
	classes := map[string]string{}
	for name, value := range index {
		var pair []string
		isComponent := json.Unmarshal(value, &pair) == nil && len(pair) == 2 && pair[1] != ""
		if !isComponent || strings.HasPrefix(name, "_") {
			continue
		}
		if !filepath.IsLocal(name) {
			return nil, fmt.Errorf("component %.100q lies outside the pipeline's folder", name)
		}
		classes[name] = pair[1]
	}
	return classes, nil
}
