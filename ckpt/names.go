package ckpt

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text"
)

// Scripts that save with plain torch.save follow no layout, only habits of
// naming. This file knows those habits. A name is split into words, so "net"
// matches net_g.pt and not internet.pt.

const (
	ckptSuffix    = ".ckpt"
	trainerPrefix = "checkpoint-"
)

// A vocabulary is a list of words in lower case.
type vocabulary []string

var (
	checkpointWords = vocabulary{
		"ckpt", "ckp", "chkpt", "chk", "checkpoint", "snapshot", "model", "weights", "state", "net", "resume",
		"last", "latest", "best", "final", "step", "steps", "iter", "iteration", "epoch", "ep",
	}
	// Labels stand where a step would.
	labelWords     = vocabulary{"last", "latest", "best", "final"}
	optimizerWords = vocabulary{"optimizer", "optimizers", "optimiser", "optim", "opt"}
	// The state beside the weights and the optimizer.
	auxiliaryWords = vocabulary{
		"scheduler", "schedulers", "sched", "scaler", "rng", "random", "sampler", "dl", "dataloader", "args", "extra",
	}
	// What lies in a run's folder and is not needed to resume.
	byproductWords = vocabulary{
		"prediction", "predictions", "pred", "preds", "output", "outputs", "logits", "embeddings", "features", "feats",
		"activations", "labels", "sample", "samples", "eval", "evaluation", "result", "results", "metrics", "scores",
		"stats", "history", "losses", "log", "logs", "tfevents", "cache", "cached", "dataset", "pretrained", "readme",
	}
	// The folders that hold what a run starts from.
	downloadWords = vocabulary{"pretrained", "cache", "downloads"}
	// The subfolders that a step's folder is made of.
	partWords = slices.Concat(optimizerWords, vocabulary{"model", "weights", "params", "ema", "actor", "critic", "policy"})
	// The folders in which a run keeps its checkpoints.
	storeWords = slices.Concat(labelWords, vocabulary{
		"checkpoint", "checkpoints", "ckpt", "ckpts", "snapshots", "weights", "model", "models", "saved", "saves", "adapter",
	})
)

func words(name string) []string {
	return strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return r < 'a' || r > 'z' })
}

// firstIn returns the first word of name that is in v, or "".
func (v vocabulary) firstIn(name string) string {
	for _, word := range words(name) {
		if slices.Contains(v, word) {
			return word
		}
	}
	return ""
}

func (v vocabulary) anyIn(name string) bool { return v.firstIn(name) != "" }

// covers reports whether name has words, and all of them are in v.
func (v vocabulary) covers(name string) bool {
	all := words(name)
	return len(all) > 0 && !slices.ContainsFunc(all, func(word string) bool { return !slices.Contains(v, word) })
}

// stem returns a file's name without its extension.
func stem(name string) string {
	name = strings.TrimSuffix(name, ".tar")
	return strings.TrimSuffix(name, filepath.Ext(name))
}

// isTensorName reports whether a file's extension is one that tensors are saved under.
func isTensorName(name string) bool {
	switch filepath.Ext(name) {
	case ckptSuffix, ".pt", ".pth", ".bin", ".safetensors", ".pkl", ".npy", ".npz", ".msgpack", ".h5", ".distcp":
		return true
	}
	return strings.HasSuffix(name, ".pth.tar") || strings.HasSuffix(name, ".pt.tar")
}

// isByproduct reports whether a file or folder is named like something that no
// framework needs in order to resume.
func isByproduct(name string) bool {
	switch filepath.Ext(name) {
	case ".log", ".out", ".err", ".md", ".py", ".sh", ".csv", ".jsonl", ".html", ".pdf", ".tmp", ".lock",
		".png", ".jpg", ".jpeg", ".gif", ".mp4", ".wav":
		return true
	}
	return byproductWords.anyIn(name)
}

// isOptimizerName reports whether a name is that of an optimizer's state alone.
// Megatron's model_optim_rng.pt is not.
func isOptimizerName(name string) bool {
	mayBe := strings.Contains(name, "opt") || strings.Contains(name, "Opt") // spares most names the splitting
	return mayBe && optimizerWords.anyIn(name) && !slices.Contains(words(name), "model")
}

// mayBeWeights reports whether a tensor file's name leaves open that it holds a model.
func mayBeWeights(name string) bool {
	if isByproduct(name) || isOptimizerName(name) || strings.HasPrefix(name, "custom_checkpoint_") {
		return false
	}
	return !auxiliaryWords.anyIn(name) || slices.Contains(words(name), "model")
}

// isCheckpointName reports whether a file's name alone says that it is a checkpoint.
func isCheckpointName(name string) bool {
	if strings.HasSuffix(name, ckptSuffix) {
		return !optimizerWords.covers(stem(name))
	}
	return checkpointWords.anyIn(name) && mayBeWeights(name)
}

var (
	// The plurals are left out: lr0.1_epochs_10 is a run, not a step.
	stepName = text.Pattern(`(?i)(^|[^a-z])(step|globalstep|iter|iteration|epoch|ep|checkpoint|ckpt)[=_\-:. ]?\d`)
	// resnet_200 and 200, but not resnet50.
	countedName = text.Pattern(`(^|[=_-])\d+$`)
	// What writers call a folder until they rename it.
	temporaryName = text.Pattern(`^tmp[-_](checkpoint|step)|[._-](tmp|temp|partial|incomplete)$|\.orbax-checkpoint-tmp`)
)

// isSoftware reports whether a folder belongs to Git or to Python's packages, whose
// test data is nobody's work.
func isSoftware(name string) bool { return name == ".git" || name == "site-packages" }

// isStepName reports whether a folder is named after one step of training.
func isStepName(name string) bool {
	return strings.ContainsAny(name, "0123456789") && stepName().MatchString(name)
}

// isTrainerName reports whether a folder is named as Trainer names its checkpoints.
func isTrainerName(name string) bool {
	step, ok := strings.CutPrefix(strings.TrimPrefix(name, "tmp-"), trainerPrefix)
	return ok && isNumber(step)
}
