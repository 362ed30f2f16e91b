package pt

import (
	"fmt"
	"math"
	"math/big"
	"strconv"
	"strings"
	"unicode"

	"github.com/berth/berth/internal/format/pickle"
)

// keyName returns a dictionary key as Python's str would. A key that only its
// class could print, such as a parameter in an optimiser's state, is named by its
// position in the dictionary.
func (l *lister) keyName(key any, position int) string {
	if s, ok := key.(string); ok {
		return s
	}
	if o, ok := key.(*pickle.Object); ok {
		if s, ok := objectName(o); ok {
			return s
		}
	}
	const longest = 1024
	room := longest
	if s, ok := repr(key, &room); ok {
		return s
	}
	l.spend(longest - max(room, 0)) // work that no name pays for
	return strconv.Itoa(position)
}

// objectName prints the objects that are common as keys: paths, and members of
// enumerations, which are pickled as their value.
func objectName(o *pickle.Object) (string, bool) {
	class, _ := o.Class.(pickle.Global)
	switch {
	case strings.HasPrefix(class.Module, "pathlib") && len(o.Args) <= 64:
		var parts []string
		for _, arg := range o.Args {
			part, _ := arg.(string)
			parts = append(parts, strings.TrimSuffix(part, "/"))
		}
		return strings.Join(parts, "/"), true
	case len(o.Args) == 1 && o.State == nil:
		switch value := o.Args[0].(type) {
		case string:
			return value, true
		case int64:
			return strconv.FormatInt(value, 10), true
		}
	}
	return "", false
}

// repr is Python's repr for plain values, and the dotted name of a class or dtype.
// It gives up after about *room bytes.
func repr(v any, room *int) (string, bool) {
	switch v := v.(type) {
	case string:
		*room -= len(v)
	case pickle.Bytes:
		*room -= len(v)
	case pickle.Global:
		*room -= len(v.Module) + len(v.Name)
	case *big.Int:
		*room -= v.BitLen() / 3
	}
	*room -= 4
	if *room < 0 {
		return "", false
	}
	switch v := v.(type) {
	case nil:
		return "None", true
	case bool:
		if v {
			return "True", true
		}
		return "False", true
	case int64, *big.Int, pickle.Global:
		return fmt.Sprint(v), true
	case float64:
		return floatRepr(v), true
	case string:
		return quote([]rune(v), unicode.MaxRune), true
	case pickle.Bytes:
		runes := make([]rune, len(v))
		for i := range runes {
			runes[i] = rune(v[i])
		}
		return "b" + quote(runes, unicode.MaxASCII), true
	case *pickle.Tuple:
		var parts []string
		for _, item := range v.Items {
			part, ok := repr(item, room)
			if !ok {
				return "", false
			}
			parts = append(parts, part)
		}
		if len(parts) == 1 {
			return "(" + parts[0] + ",)", true
		}
		return "(" + strings.Join(parts, ", ") + ")", true
	}
	return "", false
}

func floatRepr(f float64) string {
	switch abs := math.Abs(f); {
	case math.IsNaN(f), math.IsInf(f, 0):
		return strings.TrimPrefix(strings.ToLower(fmt.Sprint(f)), "+")
	case abs != 0 && (abs < 1e-4 || abs >= 1e16):
		return strconv.FormatFloat(f, 'e', -1, 64)
	case f == math.Trunc(f):
		return strconv.FormatFloat(f, 'f', 1, 64)
	}
	return strconv.FormatFloat(f, 'f', -1, 64)
}

// quote escapes what is not printable or lies above highest.
func quote(text []rune, highest rune) string {
	mark := '\''
	if s := string(text); strings.Contains(s, "'") && !strings.Contains(s, `"`) {
		mark = '"'
	}
	out := []byte{byte(mark)}
	for _, r := range text {
		switch {
		case r == mark || r == '\\':
			out = append(out, '\\', byte(r))
		case r <= highest && unicode.IsPrint(r):
			out = append(out, string(r)...)
		case r < 0x100 && r != '\t' && r != '\n' && r != '\r':
			out = fmt.Appendf(out, `\x%02x`, r)
		default:
			out = append(out, strings.Trim(strconv.QuoteRuneToASCII(r), "'")...)
		}
	}
	return string(append(out, byte(mark)))
}
