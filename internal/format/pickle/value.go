// Package pickle reads Python pickles, protocols 0 to 5, as inert data.
//
// Nothing is imported or called. Where Python would call a class or function,
// the result is an [Object] that records the call. A decoded value is one of:
//
//	nil, bool, int64, *big.Int, float64, string
//	Bytes, Blob, Gap, Global
//	*List, *Tuple, *Dict, *Object
//	whatever a hook in Options returned
//
// Values may be shared and may contain themselves, so code that walks them must
// bound its depth and its work.
package pickle

// Bytes is a Python bytes or bytearray value.
type Bytes string

// Blob stands for a string, bytes value or integer longer than [MaxText] bytes.
// Its content is skipped: in a checkpoint it is a NumPy array or source code.
type Blob struct {
	Offset int64 // of the content in the pickle; -1 if it is written with escapes
	Len    int64
}

// A Stateful is a value from a hook that takes the state which a pickle sets on it.
type Stateful interface{ SetState(state any) }

// A Gap stands for items of a list that were dropped under [Options.Wanted], or,
// as the value of a pair, for pairs of a dictionary.
type Gap struct{ Len int }

// MaxText is the length of the longest string that is kept.
const MaxText = 32 << 10

// Global names a class or function.
type Global struct{ Module, Name string }

func (g Global) String() string { return g.Module + "." + g.Name }

// List is a Python list, or a set in the order it was written.
type List struct{ Items []any }

// Tuple is a Python tuple.
type Tuple struct{ Items []any }

// Pair is one item of a dictionary.
type Pair struct{ Key, Value any }

// Dict is a Python dict, in the order it was written.
type Dict struct{ Pairs []Pair }

// Get returns the value under a string key, or nil if there is none or d is
// nil. It takes time in proportion to the size of d.
func (d *Dict) Get(key string) any {
	if d == nil {
		return nil
	}
	for i := len(d.Pairs) - 1; i >= 0; i-- {
		if k, ok := d.Pairs[i].Key.(string); ok && k == key {
			return d.Pairs[i].Value
		}
	}
	return nil
}

// Object records a call that was not made, and what was done to its result.
type Object struct {
	Class any    // usually a Global
	Args  []any  // positional arguments
	Named []Pair // keyword arguments
	New   bool   // the call was to Class.__new__, as for a named tuple
	State any    // the argument of __setstate__, usually the attributes as a *Dict
	Items []any  // what was appended
	Pairs []Pair // what was stored by key
}
