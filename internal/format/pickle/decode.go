package pickle

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
)

// Options adjusts [Decode]. The zero value reads plain data.
type Options struct {
	// MaxMemory bounds the estimated size of all values built. Zero is 256 MiB.
	MaxMemory int64

	// Raise, if not nil, is asked for a new MaxMemory whenever the values pass it.
	Raise func() int64

	// Survey is the result of [Scan] on the same bytes, or nil. Picklers
	// remember every object they write. With a Survey only those that are used
	// again are remembered here, so what a hook discards can be collected.
	Survey *Survey

	// Persistent resolves a persistent id. If it is nil, one is an error.
	Persistent func(id any) (any, error)

	// Call may supply the result of calling a global. If Call is nil or returns
	// nil, the result is an *Object. Later changes to a supplied value (items,
	// state) are dropped unless it has one of this package's types, or is [Stateful].
	Call func(fn Global, args []any) (any, error)

	// Wanted, if not nil, says which of the hooks' values the caller is looking
	// for. With a Survey, a large batch of items that cannot lead to one is then
	// replaced by a [Gap], and takes no memory.
	Wanted func(v any) bool
}

// ErrTooLarge reports a pickle that passes one of the limits on memory or depth.
var ErrTooLarge = errors.New("too large or too deeply nested to read safely")

const (
	maxStack = 1 << 21 // picklers add items 1,000 at a time; only a tuple is written whole
	maxMarks = 10_000  // Python's own recursion limit stops a pickler well before this

	slotCost   = 24 // an interface value, and the slack in a growing slice
	objectCost = 144
)

var errUnderflow = errors.New("an opcode lacks its operands")

// A mark is the state of a machine at the start of a batch of values.
type mark struct {
	height      int // of the stack
	spent, pins int64
}

// A machine is Python's unpickler without the calls. Every opcode takes time
// and memory in proportion to its own length or to the values it pops, and
// nothing recurses, so only the budget and the two stacks need limits.
type machine struct {
	*lexer
	Options
	budget int64
	stack  []any
	marks  []mark
	pins   int64 // see prune.go

	dense  []any          // the memo while its indices come in order
	sparse map[uint64]any // the rest of the memo
	puts   uint64
}

// Decode reads the pickle at the start of r, and may read past its end. If r
// ends first, the error matches io.ErrUnexpectedEOF.
func Decode(r io.Reader, o Options) (any, error) {
	o.MaxMemory = cmp.Or(o.MaxMemory, 256<<20)
	m := machine{lexer: newLexer(r), Options: o, budget: o.MaxMemory, sparse: map[uint64]any{}}
	for {
		err := m.next()
		if err == nil && m.op == opStop {
			var top []any
			if top, err = m.pop(1); err == nil {
				return top[0], nil
			}
		}
		if err == nil {
			err = m.step()
		}
		if err == nil && (m.overBudget() || len(m.stack) > maxStack || len(m.marks) > maxMarks) {
			err = ErrTooLarge
		}
		if err != nil {
			return nil, m.fail(err)
		}
	}
}

// overBudget reports whether the values and the stack have passed MaxMemory.
func (m *machine) overBudget() bool {
	stack := slotCost * int64(len(m.stack))
	if m.budget < stack && m.Raise != nil {
		raised := m.Raise()
		m.budget += raised - m.MaxMemory
		m.MaxMemory = raised
	}
	return m.budget < stack
}

// step runs one opcode: it pops the operands, and pushes what apply makes of them.
func (m *machine) step() error {
	var in []any
	var err error
	switch m.op {
	case opProto:
		if m.n > 5 {
			return fmt.Errorf("protocol %d is newer than this reader", m.n)
		}
		return nil
	case opFrame, opReadOnlyBuffer:
		return nil
	case opMark:
		m.marks = append(m.marks, mark{len(m.stack), m.MaxMemory - m.budget, m.pins})
		return nil
	case opPop, opPopMark:
		if m.op == opPop && len(m.stack) > m.floor() {
			_, err = m.pop(1)
		} else {
			_, err = m.popMark(0)
		}
		return err
	case opMemoize, opPut, opBinPut, opLongBinPut:
		return m.remember()
	case opDup, opTuple1, opBinPersID:
		in, err = m.pop(1)
	case opTuple2, opAppend, opStackGlobal, opReduce, opNewObj, opBuild:
		in, err = m.pop(2)
	case opTuple3, opSetItem, opNewObjEx:
		in, err = m.pop(3)
	case opList, opTuple, opDict, opFrozenSet, opInst, opObj:
		in, err = m.popMark(0)
	case opAppends, opAddItems, opSetItems:
		m.prune()
		in, err = m.popMark(1)
	}
	if err != nil {
		return err
	}
	m.budget -= slotCost * int64(len(in))
	v, err := m.apply(in)
	m.watch(v)
	m.stack = append(m.stack, v)
	return err
}

// apply returns the result of the current opcode. It must not keep in, which is
// part of the stack.
func (m *machine) apply(in []any) (any, error) {
	switch m.op {
	case opNone:
		return nil, nil
	case opNewTrue, opNewFalse:
		return m.op == opNewTrue, nil
	case opDup:
		m.stack = append(m.stack, in[0])
		return in[0], nil
	case opGet, opBinGet, opLongBinGet:
		return m.recall()
	case opEmptyList, opList, opEmptySet, opFrozenSet:
		m.budget -= slotCost
		return &List{Items: keep(in)}, nil
	case opEmptyTuple, opTuple, opTuple1, opTuple2, opTuple3:
		m.budget -= slotCost
		return &Tuple{Items: keep(in)}, nil
	case opEmptyDict, opDict:
		m.budget -= slotCost
		return setItems(new(Dict), in)
	case opSetItem, opSetItems:
		return setItems(in[0], in[1:])
	case opAppend, opAppends, opAddItems:
		return appendItems(in[0], in[1:]), nil
	case opBuild:
		switch target := in[0].(type) {
		case *Object:
			target.State = in[1]
		case Stateful:
			target.SetState(in[1])
		}
		return in[0], nil
	case opGlobal:
		return m.global(m.module, string(m.text)), nil
	case opExt1, opExt2, opExt4:
		return m.global("copyreg", "extension"+strconv.FormatUint(m.n, 10)), nil
	case opStackGlobal:
		module, ok1 := in[0].(string)
		name, ok2 := in[1].(string)
		if !ok1 || !ok2 {
			return nil, errors.New("the name of a class is not a string")
		}
		return Global{module, name}, nil
	case opInst:
		return m.call(m.global(m.module, string(m.text)), keep(in), nil)
	case opObj:
		if len(in) == 0 {
			return nil, errUnderflow
		}
		return m.call(in[0], keep(in[1:]), nil)
	case opReduce, opNewObj, opNewObjEx:
		args, ok := in[1].(*Tuple)
		if !ok {
			return nil, errors.New("the arguments of a call are not a tuple")
		}
		named, _ := in[len(in)-1].(*Dict)
		return m.call(in[0], args.Items, named)
	case opPersID, opBinPersID:
		if m.Persistent == nil {
			return nil, errors.New("it refers to data outside itself")
		}
		m.budget -= objectCost
		if m.op == opPersID {
			return m.Persistent(string(m.text))
		}
		return m.Persistent(in[0])
	case opNextBuffer:
		return nil, errors.New("it refers to an out-of-band buffer")
	}
	m.budget -= 16 + int64(len(m.text))
	return m.scalar()
}

func (m *machine) global(module, name string) Global {
	m.budget -= 48 + int64(len(module)+len(name))
	return Global{module, name}
}

func (m *machine) call(class any, args []any, named *Dict) (any, error) {
	m.budget -= objectCost
	if fn, ok := class.(Global); ok && m.Call != nil {
		if v, err := m.Call(fn, args); v != nil || err != nil {
			return v, err
		}
	}
	o := &Object{Class: class, Args: args, New: m.op == opNewObj || m.op == opNewObjEx}
	if named != nil {
		o.Named = named.Pairs
	}
	return o, nil
}

func appendItems(to any, items []any) any {
	switch to := to.(type) {
	case *List:
		to.Items = append(to.Items, items...)
	case *Object:
		to.Items = append(to.Items, items...)
	}
	return to
}

func setItems(to any, items []any) (any, error) {
	if len(items)%2 != 0 {
		return nil, errors.New("a key has no value")
	}
	var pairs *[]Pair
	switch to := to.(type) {
	case *Dict:
		pairs = &to.Pairs
	case *Object:
		pairs = &to.Pairs
	default:
		return to, nil
	}
	*pairs = slices.Grow(*pairs, len(items)/2)
	for i := 0; i < len(items); i += 2 {
		*pairs = append(*pairs, Pair{items[i], items[i+1]})
	}
	return to, nil
}

// floor is the height below which the stack is hidden by the last mark.
func (m *machine) floor() int {
	if len(m.marks) == 0 {
		return 0
	}
	return m.marks[len(m.marks)-1].height
}

func (m *machine) pop(n int) ([]any, error) {
	at := len(m.stack) - n
	if at < m.floor() {
		return nil, errUnderflow
	}
	top := m.stack[at:]
	m.stack = m.stack[:at]
	return top, nil
}

// popMark pops all above the last mark, the mark, and `below` values under it.
func (m *machine) popMark(below int) ([]any, error) {
	if len(m.marks) == 0 {
		return nil, errUnderflow
	}
	n := len(m.stack) - m.floor() + below
	m.marks = m.marks[:len(m.marks)-1]
	return m.pop(n)
}

func (m *machine) remember() error {
	if len(m.stack) == m.floor() {
		return errUnderflow
	}
	i, v := m.n, m.stack[len(m.stack)-1]
	if m.op == opMemoize {
		i = m.puts
	}
	m.puts++
	if m.Survey != nil && !m.Survey.reuses(i) {
		return nil
	}
	m.pins++
	switch {
	case i < uint64(len(m.dense)):
		m.dense[i] = v
	case i == uint64(len(m.dense)):
		m.budget -= slotCost
		m.dense = append(m.dense, v)
	default:
		m.budget -= 2 * slotCost
		m.sparse[i] = v
	}
	return nil
}

func (m *machine) recall() (any, error) {
	if m.n < uint64(len(m.dense)) {
		return m.dense[m.n], nil
	}
	if v, ok := m.sparse[m.n]; ok {
		return v, nil
	}
	return nil, fmt.Errorf("it refers to object %d, which was never stored", m.n)
}

// keep copies values off the stack. Unlike slices.Clone it lets go of the
// stack's array when there are none.
func keep(in []any) []any { return append([]any(nil), in...) }
