package pt

import (
	"encoding/binary"
	"math"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/format/pickle"
)

// NumPy's scalars become plain values. They are common as keys, and in long lists
// that can be dropped only if they share no container, as a dtype would be.

// A numpyType is the value of a call to numpy.dtype.
type numpyType struct {
	code      string // such as "f8"
	extension string // the name of a type from ml_dtypes, which has no code
	bigEndian bool
}

// SetState takes (version, byte order, ...).
func (t *numpyType) SetState(state any) {
	if tuple, ok := state.(*pickle.Tuple); ok && len(tuple.Items) > 1 {
		t.bigEndian = tuple.Items[1] == ">"
	}
}

// numpyValue returns the value of a call to dtype or scalar, or else nil.
func numpyValue(name string, args []any) any {
	switch arg := first(args).(type) {
	case string:
		if name == "dtype" {
			return &numpyType{code: arg[:min(len(arg), maxKey)]}
		}
	case pickle.Global:
		if name == "dtype" && strings.HasPrefix(arg.Module, "ml_dtypes") {
			return &numpyType{extension: arg.Name[:min(len(arg.Name), maxKey)]}
		}
	case *numpyType:
		data, ok := args[len(args)-1].(pickle.Bytes)
		if ok && name == "scalar" && arg.code != "" && len(data) <= maxKey {
			return numpyScalar(arg.code[0], []byte(data))
		}
	}
	return nil
}

func numpyScalar(kind byte, data []byte) any {
	var word [8]byte
	size := copy(word[:], data)
	bits := binary.LittleEndian.Uint64(word[:])
	switch {
	case kind == 'U':
		var text strings.Builder
		for ; len(data) >= 4; data = data[4:] {
			text.WriteRune(rune(binary.LittleEndian.Uint32(data)))
		}
		return text.String()
	case size == 0 || size < len(data):
	case kind == 'b':
		return bits != 0
	case kind == 'i':
		return int64(bits<<(64-8*size)) >> (64 - 8*size)
	case kind == 'u' && bits <= math.MaxInt64:
		return int64(bits)
	case kind == 'u':
		return strconv.FormatUint(bits, 10)
	case kind == 'f' && size == 8:
		return math.Float64frombits(bits)
	case kind == 'f' && size == 4:
		// It prints with the fewest digits that tell float32 values apart.
		f, _ := strconv.ParseFloat(strconv.FormatFloat(float64(math.Float32frombits(uint32(bits))), 'e', -1, 32), 64)
		return f
	}
	return nil
}
