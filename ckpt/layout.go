package ckpt

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/text/textfile"
)

// A folder checkpoint is many files. Most writers leave one of them, the marker,
// for last. It says that the save came to its end, and its time is the checkpoint's:
// overwriting files leaves the folder's own time alone.
//
// DeepSpeed and Megatron save each step in a subfolder, and then write its name in
// a file beside it, the tracker. They resume from the folder that holds the tracker.

// A layout is a framework's way to fill a folder. Its value is shown to users.
type layout string

const (
	noLayout    layout = ""
	plainFile   layout = "file"
	huggingFace layout = "huggingface"
	accelerate  layout = "accelerate"
	peft        layout = "peft"
	deepSpeed   layout = "deepspeed"
	megatron    layout = "megatron"
	lightning   layout = "lightning"
	dcp         layout = "dcp"
	orbax       layout = "orbax"
	otherFolder layout = "folder"
)

const (
	trainerMarker    = "trainer_state.json"
	lightningMarker  = "meta.pt"
	dcpMarker        = ".metadata"
	orbaxMarker      = "_CHECKPOINT_METADATA"
	adapterConfig    = "adapter_config.json"
	deepSpeedTracker = "latest"
	megatronTracker  = "latest_checkpointed_iteration.txt" // verl writes it too
)

// signs are what the names in a folder say about its layout.
type signs uint32

const (
	trainerState   signs = 1 << iota // Trainer's marker
	trainerArgs                      // written right after Trainer's weights
	trainerRandom                    // rng_state.pth
	pretrainedFile                   // what save_pretrained writes
	adapterFile                      // what it writes for PEFT
	randomStates                     // accelerate's marker
	optimizerBin                     // accelerate's optimizer
	optimizerFile                    // any optimizer
	tensorFile                       // any other file with a tensor's extension
	ckptEntry                        // a file or folder named *.ckpt
	lightningMeta
	dcpMetadata
	dcpShard
	orbaxFile
	deepSpeedLatest
	deepSpeedStates
	megatronLatest
	rankFolder // mp_rank_00
)

// has reports whether s has any of the given signs.
func (s signs) has(wanted signs) bool { return s&wanted != 0 }

var signsByName = map[string]signs{
	trainerMarker:        trainerState,
	"training_args.bin":  trainerArgs,
	"config.json":        pretrainedFile,
	adapterConfig:        pretrainedFile | adapterFile,
	"optimizer.bin":      optimizerFile | optimizerBin,
	lightningMarker:      lightningMeta,
	dcpMarker:            dcpMetadata,
	"__0" + dcpMarker:    dcpMetadata,
	orbaxMarker:          orbaxFile,
	"_METADATA":          orbaxFile,
	"commit_success.txt": orbaxFile,
	"manifest.ocdbt":     orbaxFile,
	deepSpeedTracker:     deepSpeedLatest,
	megatronTracker:      megatronLatest,
}

func signsOf(name string, isDir bool) signs {
	switch {
	case strings.HasSuffix(name, ckptSuffix) && strings.HasPrefix(name, "optim"):
		return ckptEntry | optimizerFile
	case strings.HasSuffix(name, ckptSuffix):
		return ckptEntry
	case isDir && strings.HasPrefix(name, "mp_rank_"):
		return rankFolder
	case isDir || isLitter(name):
		return 0
	}
	if s, ok := signsByName[name]; ok {
		return s
	}
	switch {
	case !isTensorName(name):
		return 0
	case strings.HasSuffix(name, ".distcp"):
		return dcpShard
	case strings.HasSuffix(name, "_model_states.pt"), strings.HasSuffix(name, "_optim_states.pt"):
		return deepSpeedStates
	case strings.HasPrefix(name, "random_states_"):
		return randomStates
	case strings.HasPrefix(name, "rng_state"):
		return trainerRandom
	case isOptimizerName(name):
		return optimizerFile
	case strings.HasPrefix(name, "adapter_model."):
		return tensorFile | pretrainedFile | adapterFile
	case strings.HasPrefix(name, "pytorch_model"), strings.HasSuffix(name, ".safetensors"):
		return tensorFile | pretrainedFile
	}
	return tensorFile
}

// layoutOf returns the framework that wrote f, by the names in it. For a folder with
// a tracker it also returns the subfolder that the tracker names.
func layoutOf(f *folder) (l layout, tracked string) {
	s := f.signs
	if s&^(ckptEntry|tensorFile) == 0 && len(f.subfolders) == 0 {
		return noLayout, "" // most folders
	}
	name := f.name()
	isCkpt := strings.HasSuffix(name, ckptSuffix) && !s.has(ckptEntry)
	// Other programs name their folders as Trainer does.
	trainerBegan := s.has(trainerArgs) || (s.has(pretrainedFile) && s.has(optimizerFile) && !s.has(optimizerBin))
	switch {
	// Trainer also leaves its state in the folder above its checkpoints, so the
	// marker alone proves nothing.
	case s.has(trainerState) && (isTrainerName(name) || isCkpt || s.has(trainerRandom|optimizerFile)):
		return huggingFace, ""
	case s.has(randomStates):
		return accelerate, ""
	case s.has(lightningMeta) && (s.has(dcpShard|dcpMetadata) || isCkpt):
		return lightning, ""
	case s.has(dcpShard), s.has(dcpMetadata) && (isCkpt || isDCPMetadata(filepath.Join(f.path, dcpMarker))):
		return dcp, ""
	case s.has(orbaxFile), holdsOrbaxItems(f):
		return orbax, ""
	case trainerBegan && isTrainerName(name) && !s.has(ckptEntry):
		return huggingFace, ""
	case s.has(optimizerBin):
		return accelerate, ""
	}
	return trackedLayoutOf(f)
}

func trackedLayoutOf(f *folder) (l layout, tracked string) {
	if f.signs.has(deepSpeedLatest) {
		if tag := deepSpeedTag(f.path); tag != "" {
			return deepSpeed, tag
		}
	}
	if f.signs.has(megatronLatest) {
		if iteration := megatronIteration(f); iteration != "" {
			return megatron, iteration
		}
	}
	switch {
	case f.signs.has(deepSpeedStates) && !f.signs.has(ckptEntry) && !isMegatronName(f.name()):
		return deepSpeed, ""
	case isMegatronName(f.name()) && f.signs.has(rankFolder):
		return megatron, ""
	case f.signs.has(adapterFile) && !f.signs.has(optimizerFile):
		return peft, ""
	}
	return noLayout, ""
}

// holdsOrbaxItems recognizes a step's folder from before Orbax wrote a marker in it.
func holdsOrbaxItems(f *folder) bool {
	isItem := func(sub *folder) bool { return sub.signs.has(orbaxFile) && !isStep(sub) }
	return slices.ContainsFunc(f.subfolders, isItem) && isStep(f)
}

func isStep(f *folder) bool { return isStepName(f.name()) || isNumber(f.name()) }

func isDCPMetadata(path string) bool {
	return bytes.Contains(readStart(path, 256), []byte("distributed.checkpoint"))
}

// markerOf returns the name of the file that f's writer leaves for last, or "".
func markerOf(f *folder, l layout) string {
	switch l {
	case huggingFace:
		return trainerMarker
	case lightning:
		return lightningMarker
	case accelerate: // each rank writes its own
		return firstMatch(f.path, "random_states_*.pkl", "random_states_0.pkl")
	case dcp: // and so does each here, if it saves without collectives
		return firstMatch(f.path, "*"+dcpMarker, dcpMarker)
	}
	return ""
}

// firstMatch returns usual if dir has it, and else the first name that matches pattern.
func firstMatch(dir, pattern, usual string) string {
	if exists(filepath.Join(dir, usual)) {
		return usual
	}
	if names, _ := fs.Glob(os.DirFS(dir), pattern); len(names) > 0 { // the pattern is sound
		return names[0]
	}
	return usual
}

// statPart returns the time of a file that a folder checkpoint needs.
func statPart(dir, name string) (modTime int64, f *flaw) {
	info, err := os.Stat(filepath.Join(dir, name))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return 0, missing(name)
	case err != nil:
		return 0, unreadable(err)
	}
	return info.ModTime().UnixNano(), flawOf(info.Mode(), info.Size()).ofPart(name)
}

// readTracker returns the text of a tracker, or "".
func readTracker(dir, name string) string {
	const limit = 4096
	text, _ := io.ReadAll(textfile.NewReader(bytes.NewReader(readStart(filepath.Join(dir, name), limit)))) // from memory
	return strings.TrimSpace(string(text))
}

// deepSpeedTag returns the subfolder that DeepSpeed's tracker in dir names, or "" if
// the file is somebody else's.
func deepSpeedTag(dir string) string {
	tag := readTracker(dir, deepSpeedTracker)
	if !filepath.IsLocal(tag) {
		return ""
	}
	if strings.HasPrefix(tag, "global_step") || hasModelStates(filepath.Join(dir, tag)) {
		return tag
	}
	return ""
}

func hasModelStates(dir string) bool {
	entries, _ := os.ReadDir(dir) // a folder that cannot be read has none to offer
	return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return strings.HasSuffix(e.Name(), "_model_states.pt") })
}

func isMegatronName(name string) bool {
	iteration, ok := strings.CutPrefix(name, "iter_")
	return (ok && isNumber(iteration)) || name == "release"
}

// megatronIteration returns the subfolder that Megatron's tracker in f names, or ""
// if the file is verl's or cannot be read.
func megatronIteration(f *folder) string {
	text := readTracker(f.path, megatronTracker)
	if text == "release" {
		return text
	}
	n, err := strconv.ParseUint(text, 10, 63)
	isVerl := slices.ContainsFunc(f.subfolders, func(sub *folder) bool { return strings.HasPrefix(sub.name(), "global_step") })
	if err != nil || isVerl {
		return ""
	}
	return fmt.Sprintf("iter_%07d", n)
}

// checkTracker says whether the step's folder at path was finished: the tracker beside
// it must name it, or a later step. Layouts that have no tracker need none.
func checkTracker(path string, l layout) *flaw {
	parent, name := filepath.Split(absolute(workingDir(), path))
	own := parseProgress(name)
	if l == deepSpeed {
		tag := deepSpeedTag(parent)
		if tag == name || (own.unit() == steps && own < parseProgress(tag)) {
			return nil
		}
		return incomplete("no file called %s beside it names it", deepSpeedTracker)
	}
	isTracked := l == megatron || (own.unit() == steps && exists(filepath.Join(parent, megatronTracker)))
	if !isTracked {
		return nil
	}
	text := readTracker(parent, megatronTracker)
	last, err := strconv.ParseInt(text, 10, 64)
	if text == name || (err == nil && own.count() <= last) {
		return nil
	}
	return incomplete("no %s beside it names it", megatronTracker)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
