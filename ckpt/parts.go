package ckpt

import (
	"slices"
	"strings"
)

// Many scripts save each step as a folder of parts: step_100/model and step_100/optim,
// or model.pt beside optimizer.pt. Such a folder is one checkpoint, and no part of it
// is. It differs from a run's folder in that it holds no series: nothing in it is
// named after another step, or is called last or best.

// isMadeOfParts reports whether f, which has no known layout, is one step's folder.
func isMadeOfParts(f *folder) bool {
	if isStepName(f.name()) {
		return !holdsSeries(f, true) && holdsTensors(f)
	}
	hasPair := f.signs.has(optimizerFile) && f.signs.has(tensorFile|ckptEntry)
	return (hasPair || slices.ContainsFunc(f.subfolders, isNamedPart)) && !holdsSeries(f, false)
}

// isNamedPart reports whether f has a name and a content that only a part has.
func isNamedPart(f *folder) bool {
	if f.signs.has(dcpShard | dcpMetadata) {
		return partWords.covers(f.name())
	}
	return f.signs.has(tensorFile|optimizerFile) && optimizerWords.covers(f.name())
}

func holdsTensors(f *folder) bool {
	const anyTensors = tensorFile | optimizerFile | ckptEntry | dcpShard | dcpMetadata | deepSpeedStates | orbaxFile
	return f.signs.has(anyTensors) || slices.ContainsFunc(f.subfolders, holdsTensors)
}

// holdsSeries reports whether f has checkpoints in it, at any depth, rather than
// parts of one. In a folder that is named after a step, a bare number in a file's
// name counts shards, and any subfolder may be a part.
func holdsSeries(f *folder, inStep bool) bool {
	if f.signs.has(ckptEntry) && !f.signs.has(optimizerFile) {
		return true
	}
	for c := range f.allFiles {
		isCounted := !inStep && c.progress.unit() == numbered && !hasRank(c.name)
		isOtherStep := c.progress.unit() > numbered && c.progress != f.progress
		if isCounted || isOtherStep || labelWords.anyIn(c.name) {
			return true
		}
	}
	return slices.ContainsFunc(f.subfolders, func(sub *folder) bool {
		isOtherDCP := !inStep && sub.signs.has(dcpShard) && !partWords.anyIn(sub.name())
		return isOtherDCP || isCheckpointOfItsOwn(sub) || holdsSeries(sub, inStep)
	})
}

// isCheckpointOfItsOwn reports whether f cannot be a part of the folder above it.
func isCheckpointOfItsOwn(f *folder) bool {
	if f.signs.has(deepSpeedStates) {
		return false
	}
	isNamedSo := isStepName(f.name()) || labelWords.anyIn(f.name()) || strings.HasSuffix(f.name(), ckptSuffix)
	return (isNamedSo && holdsTensors(f)) || f.signs.has(trainerState|randomStates|deepSpeedLatest|megatronLatest)
}

// newPartsCandidate returns the candidate for a folder that is made of parts.
func (k *collector) newPartsCandidate(f *folder) *candidate {
	c := k.newFolderCandidate(f, otherFolder)
	var parts []string
	for _, e := range c.inventory().top().entries {
		if !e.isDir && isTensorName(e.name) {
			parts = append(parts, e.name)
		}
	}
	soleLayout := plainFile
	for _, sub := range f.subfolders {
		if holdsTensors(sub) && !isByproduct(sub.name()) {
			parts = append(parts, sub.name())
			soleLayout, _ = layoutOf(sub)
		}
	}
	// NeMo takes the folder above its weights.
	isNeMo := slices.Equal(parts, []string{"weights"}) && (isCheckpointOfItsOwn(f) || exists(f.path+"/context"))
	if len(parts) == 1 && soleLayout != noLayout && !isNeMo && isSingleFile(parts[0], soleLayout) {
		c.folder.solePart = parts[0]
		c.folder.layout = soleLayout
	}
	return c
}

// isSingleFile is false for the one shard or rank that an unfinished save has got to.
func isSingleFile(name string, l layout) bool {
	return l != plainFile || (!hasRank(name) && !strings.Contains(name, "-of-"))
}
