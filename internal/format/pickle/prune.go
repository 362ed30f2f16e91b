package pickle

// A checkpoint may hold millions of plain values, such as a history of losses or
// a vocabulary, which take many times their pickled size. Picklers add items to
// a container in batches, so a batch can be dropped as soon as it is complete.
//
// That is right only if nothing in the batch is wanted, and nothing outside it
// can reach what was built for it. So a machine counts pins: wanted values,
// values put in the memo, and containers taken from the memo. A batch during
// which the count stood still is garbage, and its memory is refunded.

// minPruned is the least memory that a batch must take to be dropped. Hooks can
// rely on smaller containers being whole.
const minPruned = 4 << 10

// watch counts the result of the current opcode if it is a pin.
func (m *machine) watch(v any) {
	if m.Wanted == nil {
		return
	}
	switch m.op {
	case opGet, opBinGet, opLongBinGet:
		switch v.(type) {
		case *List, *Tuple, *Dict, *Object:
			m.pins++
		}
	case opReduce, opNewObj, opNewObjEx, opInst, opObj, opPersID, opBinPersID:
	default:
		return
	}
	if m.Wanted(v) {
		m.pins++
	}
}

// prune replaces the values above the last mark with a Gap, if it may.
func (m *machine) prune() {
	if m.Wanted == nil || len(m.marks) == 0 {
		return
	}
	start := m.marks[len(m.marks)-1]
	n := len(m.stack) - start.height
	spent := m.MaxMemory - m.budget - start.spent
	if m.pins != start.pins || spent+slotCost*int64(n) < minPruned {
		return
	}
	clear(m.stack[start.height:])
	m.stack = m.stack[:start.height]
	m.budget += spent
	if m.op == opSetItems {
		m.stack = append(m.stack, nil, Gap{n / 2})
	} else {
		m.stack = append(m.stack, Gap{n})
	}
}
