package ckpt

import (
	"io"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/pickle"
)

// facts are what a file's pickle says about it. The pickle holds the structure and
// not the tensors, so it is small, and nothing in it is executed.
type facts struct {
	parsed        bool // it is a pickle, so the fields below are known
	hasTensors    bool // anywhere; known for other formats too
	hasWeights    bool // tensors outside the optimizer and the random state
	hasModel      bool // a module's state_dict, or something under a key such as "model"
	hasOptimizer  bool
	hasProgress   bool // a step or an epoch
	hasStep       bool
	fromLightning bool
	step          int64
	dataRanks     int64 // DeepSpeed's dp_world_size, or 0
}

// isCheckpoint reports whether a file that no pattern names is one to resume from.
func (f facts) isCheckpoint(name string) bool {
	isTrainingState := (f.hasWeights && f.hasOptimizer) || (f.hasModel && f.hasProgress)
	isCountedModel := f.hasModel && mayBeWeights(name) && countedName().MatchString(stem(name))
	if isOptimizerName(name) && !f.hasModel {
		return false
	}
	return isTrainingState || isCountedModel || isCheckpointName(name)
}

func (f facts) content() content {
	switch {
	case f.hasOptimizer:
		return fullState
	case f.hasTensors, f.fromLightning:
		return weightsOnly
	}
	return unknownContent
}

// tensor stands for a tensor or an array in a decoded pickle.
type tensor struct{}

const (
	maxPickleMemory = 256 << 20
	maxDepth        = 6       // of containers, which may hold themselves
	maxVisits       = 1 << 20 // for each search of them
)

func readFacts(r io.Reader) (facts, error) {
	f := facts{parsed: true}
	top, err := pickle.Decode(r, pickle.Options{
		MaxMemory:  maxPickleMemory,
		Persistent: func(any) (any, error) { return nil, nil },
		Call: func(fn pickle.Global, _ []any) (any, error) {
			isArray := strings.HasPrefix(fn.Module, "numpy") && (fn.Name == "_reconstruct" || fn.Name == "_frombuffer")
			if !isArray && !strings.HasPrefix(fn.Name, "_rebuild_") {
				return nil, nil
			}
			f.hasTensors = true
			return tensor{}, nil
		},
	})
	if err != nil {
		return facts{}, err
	}
	if anyItem(top, 0, isParamGroups) {
		f.hasOptimizer = true // and nothing else
		return f, nil
	}
	for _, item := range itemsOf(top) {
		f.note(item)
	}
	return f, nil
}

var modelWords = vocabulary{"model", "net", "network", "module", "weights", "params", "generator", "ema"}

// note takes in one item at the top of the saved value.
func (f *facts) note(item pickle.Pair) {
	key, _ := item.Key.(string)
	number, isNumber := item.Value.(int64)
	switch key {
	case "global_step", "global_steps", "step", "iteration", "iter", "iter_num":
		f.hasProgress = true
		if isNumber && number >= 0 && number < 1<<countBits && (!f.hasStep || key == "global_step") {
			f.step, f.hasStep = number, true
		}
	case "epoch", "epochs", "steps":
		f.hasProgress = true
	case "pytorch-lightning_version":
		f.fromLightning = true
	case "dp_world_size":
		f.dataRanks = number
	}
	// The key alone is not enough: "opt" also holds options, and "optimizer" a name or None.
	isOptimizer := key == "optimizer_states" || (strings.Contains(strings.ToLower(key), "optim") && isContainer(item.Value))
	if isOptimizer || anyItem(item.Value, 2, isParamGroups) {
		f.hasOptimizer = true
		if isOptimizer || anyItem(item.Value, 0, isParamGroups) {
			return
		}
	}
	holdsTensors := isTensor(item) || anyItem(item.Value, maxDepth, isTensor)
	if !holdsTensors || auxiliaryWords.anyIn(key) {
		return
	}
	f.hasWeights = true
	isNamedModel := isContainer(item.Value) && (modelWords.anyIn(key) || strings.Contains(key, "state_dict"))
	if isNamedModel || isLayerWeight(item) || anyItem(item.Value, 2, isLayerWeight) {
		f.hasModel = true
	}
}

func isTensor(item pickle.Pair) bool { return item.Value == tensor{} }

func isParamGroups(item pickle.Pair) bool { return item.Key == "param_groups" }

func isLayerWeight(item pickle.Pair) bool {
	key, _ := item.Key.(string)
	return isTensor(item) && (key == "weight" || strings.HasSuffix(key, ".weight"))
}

func isContainer(v any) bool {
	switch v.(type) {
	case *pickle.Dict, *pickle.List, *pickle.Tuple, *pickle.Object:
		return true
	}
	return false
}

// anyItem reports whether v has a wanted item, or a container up to depth levels
// inside it has.
func anyItem(v any, depth int, wanted func(pickle.Pair) bool) bool {
	visits := 0
	var search func(v any, depth int) bool
	search = func(v any, depth int) bool {
		if visits > maxVisits {
			return false
		}
		items := itemsOf(v)
		visits += len(items)
		return slices.ContainsFunc(items, func(item pickle.Pair) bool {
			return wanted(item) || (depth > 0 && search(item.Value, depth-1))
		})
	}
	return search(v, depth)
}

// maxItems bounds what is looked at of one container, such as a history of losses.
const maxItems = 4096

// itemsOf returns the first items of a container. Those of a list have no key.
func itemsOf(v any) []pickle.Pair {
	var items []pickle.Pair
	var values []any
	switch v := v.(type) {
	case *pickle.Dict:
		items = v.Pairs
	case *pickle.List:
		values = v.Items
	case *pickle.Tuple:
		values = v.Items
	case *pickle.Object:
		items = v.Pairs
		if attributes, ok := v.State.(*pickle.Dict); ok && len(items) == 0 {
			items = attributes.Pairs
		}
	}
	for _, value := range values[:min(len(values), maxItems)] {
		items = append(items, pickle.Pair{Value: value})
	}
	return items[:min(len(items), maxItems)]
}
