package gguf

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/format/stored"
)

// The types of the metadata's values.
const (
	typeUint8 = iota
	typeInt8
	typeUint16
	typeInt16
	typeUint32
	typeInt32
	typeFloat32
	typeBool
	typeString
	typeArray
	typeUint64
	typeInt64
	typeFloat64
)

// widths gives the bytes of each type, or for a string and an array of its start.
var widths = [...]int{
	typeUint8: 1, typeInt8: 1, typeBool: 1, typeUint16: 2, typeInt16: 2, typeUint32: 4, typeInt32: 4, typeFloat32: 4,
	typeUint64: 8, typeInt64: 8, typeFloat64: 8, typeString: 8, typeArray: 12,
}

const (
	maxNesting  = 8
	maxMetadata = 64 << 20 // bytes of text
)

// A decoder reads a header. After its first error it returns zero values.
type decoder struct {
	from      *bufio.Reader
	pos, size int64
	order     binary.ByteOrder
	kept      int // bytes of the metadata's text so far
	err       error
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

// has reports whether n more items of a width can follow.
func (d *decoder) has(n uint64, width int) bool {
	switch {
	case n > uint64(d.size-d.pos)/uint64(width):
		d.fail(stored.Truncated("the file ends inside its header"))
	case n > uint64(maxHeader-d.pos)/uint64(width):
		d.fail(fmt.Errorf("its header is larger than the limit of %d MiB", maxHeader>>20))
	}
	return d.err == nil
}

func (d *decoder) read(p []byte) {
	if d.has(uint64(len(p)), 1) {
		_, d.err = io.ReadFull(d.from, p)
		d.pos += int64(len(p))
	}
}

// number reads an unsigned integer of a width.
func (d *decoder) number(width int) uint64 {
	var word [8]byte
	if d.order == binary.BigEndian {
		d.read(word[8-width:])
		return binary.BigEndian.Uint64(word[:])
	}
	d.read(word[:width])
	return binary.LittleEndian.Uint64(word[:])
}

func (d *decoder) text(limit uint64) string {
	n := d.number(8)
	if d.has(n, 1) && n > limit {
		d.fail(fmt.Errorf("a string in its header has %d bytes, and the limit is %d", n, limit))
	}
	if d.err != nil {
		return ""
	}
	b := make([]byte, n)
	d.read(b)
	return string(b)
}

func (d *decoder) metadata(keys int) map[string]string {
	var metadata map[string]string
	for i := 0; i < keys && d.err == nil; i++ {
		key := strings.ToValidUTF8(d.text(maxName), "\ufffd")
		var value string
		if kind := d.number(4); kind == typeString {
			value = strings.ToValidUTF8(d.text(maxMetadata), "\ufffd")
		} else {
			value = string(d.appendJSON(nil, kind, 0))
		}
		d.kept += len(value)
		d.checkKept(0)
		if metadata == nil {
			metadata = map[string]string{}
		}
		metadata[key] = value
	}
	return metadata
}

// checkKept fails if the metadata, with n bytes more, passes its limit.
func (d *decoder) checkKept(n int) {
	if d.kept+n > maxMetadata {
		d.fail(fmt.Errorf("its metadata is larger than the limit of %d MiB", maxMetadata>>20))
	}
}

// appendJSON reads a value of a type.
func (d *decoder) appendJSON(out []byte, kind uint64, depth int) []byte {
	if !d.isType(kind) {
		return out
	}
	switch kind {
	case typeString:
		quoted, _ := json.Marshal(d.text(maxMetadata / 8)) // a string always encodes
		return append(out, quoted...)
	case typeArray:
		return d.appendArray(out, depth)
	}
	word := d.number(widths[kind])
	switch kind {
	case typeBool:
		return strconv.AppendBool(out, word != 0)
	case typeFloat32:
		return appendFloat(out, float64(math.Float32frombits(uint32(word))), 32)
	case typeFloat64:
		return appendFloat(out, math.Float64frombits(word), 64)
	case typeInt8, typeInt16, typeInt32, typeInt64:
		spare := 64 - 8*widths[kind]
		return strconv.AppendInt(out, int64(word<<spare)>>spare, 10)
	}
	return strconv.AppendUint(out, word, 10)
}

func (d *decoder) isType(kind uint64) bool {
	if kind >= uint64(len(widths)) {
		d.fail(fmt.Errorf("corrupt: a value in its metadata has the unknown type %d", kind))
	}
	return d.err == nil
}

func (d *decoder) appendArray(out []byte, depth int) []byte {
	if depth == maxNesting {
		d.fail(errors.New("its metadata is nested too deeply"))
	}
	kind := d.number(4)
	n := d.number(8)
	if !d.isType(kind) || !d.has(n, widths[kind]) {
		return out
	}
	d.checkKept(len(out) + 2*int(n)) // each takes a character and a comma at least
	out = append(out, '[')
	for i := uint64(0); i < n && d.err == nil; i++ {
		if i > 0 {
			out = append(out, ',')
		}
		out = d.appendJSON(out, kind, depth+1)
		d.checkKept(len(out))
	}
	return append(out, ']')
}

// appendFloat spells what JSON has no number for as Python's json module does.
func appendFloat(out []byte, f float64, width int) []byte {
	switch {
	case math.IsInf(f, 1):
		return append(out, "Infinity"...)
	case math.IsInf(f, -1):
		return append(out, "-Infinity"...)
	}
	return strconv.AppendFloat(out, f, 'g', -1, width)
}
