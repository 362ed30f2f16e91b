package pickle

import (
	"errors"
	"math"
	"math/big"
	"math/bits"
	"slices"
	"strconv"
	"strings"
)

// scalar returns the value of a token that stands for a number or a string.
func (t *token) scalar() (any, error) {
	if t.skipped {
		return Blob{Offset: t.offset, Len: int64(t.n)}, nil
	}
	switch t.op {
	case opBinInt1, opBinInt2:
		return int64(t.n), nil
	case opBinInt:
		return int64(int32(t.n)), nil
	case opBinFloat:
		return math.Float64frombits(bits.ReverseBytes64(t.n)), nil
	case opFloat:
		f, err := strconv.ParseFloat(string(t.text), 64)
		if err != nil {
			return nil, errors.New("malformed float")
		}
		return f, nil
	case opInt, opLong:
		return decimal(string(t.text))
	case opLong1, opLong4:
		return twosComplement(t.text), nil
	case opBinBytes, opShortBinBytes, opBinBytes8, opByteArray8:
		return Bytes(t.text), nil
	case opString:
		return unquote(string(t.text))
	case opUnicode:
		return rawUnicode(t.text), nil
	}
	return string(t.text), nil
}

func decimal(s string) (any, error) {
	if s == "00" || s == "01" {
		return s == "01", nil
	}
	n, ok := new(big.Int).SetString(strings.TrimSuffix(s, "L"), 10)
	if !ok {
		return nil, errors.New("malformed integer")
	}
	return narrow(n), nil
}

// twosComplement decodes a little-endian signed integer of any length.
func twosComplement(b []byte) any {
	if len(b) == 0 {
		return int64(0)
	}
	if len(b) <= 8 {
		n := int64(int8(b[len(b)-1]))
		for i := len(b) - 2; i >= 0; i-- {
			n = n<<8 | int64(b[i])
		}
		return n
	}
	b = slices.Clone(b)
	slices.Reverse(b)
	n := new(big.Int).SetBytes(b)
	if b[0] >= 0x80 {
		n.Sub(n, new(big.Int).Lsh(big.NewInt(1), uint(8*len(b))))
	}
	return narrow(n)
}

func narrow(n *big.Int) any {
	if n.IsInt64() {
		return n.Int64()
	}
	return n
}

// unquote decodes the repr of a Python 2 string.
func unquote(s string) (any, error) {
	isQuoted := len(s) >= 2 && s[0] == s[len(s)-1] && (s[0] == '\'' || s[0] == '"')
	if !isQuoted {
		return nil, errors.New("a string lacks its quotes")
	}
	var out []byte
	for quote, rest := s[0], s[1:len(s)-1]; rest != ""; {
		if rest[0] != '\\' {
			out = append(out, rest[0])
			rest = rest[1:]
			continue
		}
		r, _, tail, err := strconv.UnquoteChar(rest, quote)
		if err != nil {
			return nil, errors.New("malformed escape in a string")
		}
		out = append(out, byte(r))
		rest = tail
	}
	return string(out), nil
}

// rawUnicode decodes Python's raw-unicode-escape: Latin-1 with \u and \U escapes.
func rawUnicode(b []byte) string {
	var out strings.Builder
	for i := 0; i < len(b); i++ {
		r := rune(b[i])
		if r == '\\' && i+1 < len(b) && b[i+1]|0x20 == 'u' {
			end := i + 6
			if b[i+1] == 'U' {
				end += 4
			}
			if end <= len(b) {
				if n, err := strconv.ParseUint(string(b[i+2:end]), 16, 31); err == nil {
					r = rune(n)
					i = end - 1
				}
			}
		}
		out.WriteRune(r)
	}
	return out.String()
}
