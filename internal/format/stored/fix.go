package stored

import (
	"encoding/binary"
	"slices"

	"github.com/berth/berth/internal/memory/dtype"
)

// A Fix is a set of changes that turn stored elements into their values.
type Fix uint8

// The changes. PyTorch saves its lazy conjugation and negation as flags.
const (
	BigEndian Fix = 1 << iota
	Conjugate
	Negate
)

func isComplex(d dtype.DType) bool {
	return d == dtype.Complex32 || d == dtype.Complex64 || d == dtype.Complex128
}

// CanNegate reports whether Negate has a meaning for d, as in PyTorch.
func CanNegate(d dtype.DType) bool {
	return d.Size() > 1 || d == dtype.Int8 || d == dtype.Uint8
}

// Apply changes whole elements in place.
func (f Fix) Apply(b []byte, d dtype.DType) {
	if f == 0 {
		return
	}
	size := int(d.Size())
	part := size // a complex number is two floats
	if isComplex(d) {
		part /= 2
	}
	if f&BigEndian != 0 {
		swap(b, part)
	}
	if f&Conjugate != 0 && isComplex(d) {
		flipSigns(b, size)
	}
	switch {
	case f&Negate == 0:
	case d.IsFloat() || isComplex(d):
		flipSigns(b, part)
	default:
		negateIntegers(b, size)
	}
}

func swap(b []byte, size int) {
	switch size {
	case 1:
	case 4:
		for ; len(b) >= 4; b = b[4:] {
			binary.LittleEndian.PutUint32(b, binary.BigEndian.Uint32(b))
		}
	case 8:
		for ; len(b) >= 8; b = b[8:] {
			binary.LittleEndian.PutUint64(b, binary.BigEndian.Uint64(b))
		}
	default:
		for ; len(b) >= size; b = b[size:] {
			slices.Reverse(b[:size])
		}
	}
}

// flipSigns flips the top bit of each run of size bytes.
func flipSigns(b []byte, size int) {
	for i := size - 1; i < len(b); i += size {
		b[i] ^= 0x80
	}
}

func negateIntegers(b []byte, size int) {
	for ; len(b) >= size; b = b[size:] {
		carry := 1
		for i := range size {
			sum := int(^b[i]) + carry
			b[i] = byte(sum)
			carry = sum >> 8
		}
	}
}
