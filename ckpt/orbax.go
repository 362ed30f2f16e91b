package ckpt

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
)

// checkOrbax checks that Orbax committed a step, and that each array store has its data.
func checkOrbax(root string, v *inventory) *flaw {
	if v.top().has(orbaxMarker) {
		var metadata map[string]json.RawMessage
		text, err := os.ReadFile(filepath.Join(root, orbaxMarker))
		if err != nil || json.Unmarshal(text, &metadata) != nil {
			return incomplete("%s cannot be read", orbaxMarker)
		}
		if string(metadata["commit_timestamp_nsecs"]) == "null" {
			return incomplete("%s says that it was not committed", orbaxMarker)
		}
	}
	files := 0
	for path, e := range v.files {
		isData := e.name == "manifest.ocdbt" || e.name == "_METADATA" || filepath.Base(filepath.Dir(path)) == "d"
		if isData && e.size == 0 {
			return emptyFile.ofPart(path)
		}
		if isData && isCutOCDBT(filepath.Join(root, path), e.size) {
			return truncatedFile.ofPart(path)
		}
		if e.name != orbaxMarker {
			files++
		}
	}
	if files == 0 {
		return incomplete("it holds no arrays")
	}
	return nil
}

// isCutOCDBT reports whether a file of TensorStore's is shorter than its first record.
// A manifest or a node starts with a magic number and its own length.
func isCutOCDBT(path string, size int64) bool {
	head := readStart(path, 12)
	if len(head) < 12 {
		return len(head) > 0 && head[0] == 0x0c
	}
	return string(head[:2]) == "\x0c\xdb" && binary.LittleEndian.Uint64(head[4:]) > uint64(size)
}
