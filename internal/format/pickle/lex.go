package pickle

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
)

// The opcodes, under the names that Python's pickletools gives them.
const (
	opMark, opStop, opPop, opPopMark, opDup                   = '(', '.', '0', '1', '2'
	opNone, opNewTrue, opNewFalse, opFloat, opBinFloat        = 'N', 0x88, 0x89, 'F', 'G'
	opInt, opBinInt, opBinInt1, opBinInt2                     = 'I', 'J', 'K', 'M'
	opLong, opLong1, opLong4                                  = 'L', 0x8a, 0x8b
	opString, opBinString, opShortBinString                   = 'S', 'T', 'U'
	opUnicode, opBinUnicode, opShortBinUnicode, opBinUnicode8 = 'V', 'X', 0x8c, 0x8d
	opBinBytes, opShortBinBytes, opBinBytes8, opByteArray8    = 'B', 'C', 0x8e, 0x96
	opEmptyList, opList, opAppend, opAppends                  = ']', 'l', 'a', 'e'
	opEmptyTuple, opTuple, opTuple1, opTuple2, opTuple3       = ')', 't', 0x85, 0x86, 0x87
	opEmptyDict, opDict, opSetItem, opSetItems                = '}', 'd', 's', 'u'
	opEmptySet, opAddItems, opFrozenSet                       = 0x8f, 0x90, 0x91
	opGet, opBinGet, opLongBinGet                             = 'g', 'h', 'j'
	opPut, opBinPut, opLongBinPut, opMemoize                  = 'p', 'q', 'r', 0x94
	opGlobal, opStackGlobal, opExt1, opExt2, opExt4           = 'c', 0x93, 0x82, 0x83, 0x84
	opReduce, opBuild, opInst, opObj, opNewObj, opNewObjEx    = 'R', 'b', 'i', 'o', 0x81, 0x92
	opPersID, opBinPersID, opProto, opFrame                   = 'P', 'Q', 0x80, 0x95
	opNextBuffer, opReadOnlyBuffer                            = 0x97, 0x98
)

// maxMemo bounds memo indices, which picklers hand out in order from zero.
const maxMemo = 1 << 27

// A token is an opcode with its argument.
type token struct {
	op      byte
	n       uint64 // a number, a memo index, or the length of text
	text    []byte // valid until the next token
	module  string // the first line of opGlobal and opInst
	skipped bool   // text was longer than MaxText
	offset  int64  // of skipped text, or -1 for a line
}

// A lexer splits a pickle into tokens in constant memory.
type lexer struct {
	src io.Reader
	buf *bufio.Reader
	pos int64
	token
}

func newLexer(r io.Reader) *lexer {
	return &lexer{src: r, buf: bufio.NewReaderSize(r, MaxText)}
}

// next reads one token into l.token.
func (l *lexer) next() error {
	op, err := l.buf.ReadByte()
	if err == nil {
		l.pos++
		l.op, l.text, l.skipped = op, nil, false
		err = l.argument()
	}
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (l *lexer) argument() error {
	switch l.op {
	case opMark, opStop, opPop, opPopMark, opDup, opNone, opNewTrue, opNewFalse,
		opEmptyList, opList, opAppend, opAppends, opEmptyTuple, opTuple, opTuple1, opTuple2, opTuple3,
		opEmptyDict, opDict, opSetItem, opSetItems, opEmptySet, opAddItems, opFrozenSet, opMemoize,
		opStackGlobal, opReduce, opBuild, opObj, opNewObj, opNewObjEx, opBinPersID, opNextBuffer, opReadOnlyBuffer:
		return nil
	case opBinInt1, opBinGet, opBinPut, opExt1, opProto:
		return l.number(1)
	case opBinInt2, opExt2:
		return l.number(2)
	case opBinInt, opLongBinGet, opLongBinPut, opExt4:
		return l.number(4)
	case opBinFloat, opFrame:
		return l.number(8)
	case opLong1, opShortBinString, opShortBinUnicode, opShortBinBytes:
		return l.counted(1)
	case opLong4, opBinString, opBinUnicode, opBinBytes:
		return l.counted(4)
	case opBinUnicode8, opBinBytes8, opByteArray8:
		return l.counted(8)
	case opFloat, opInt, opLong, opString, opUnicode, opPersID:
		return l.line()
	case opGet, opPut:
		err := l.line()
		if err == nil {
			l.n, err = strconv.ParseUint(string(l.text[:min(len(l.text), 20)]), 10, 32)
		}
		return err
	case opGlobal, opInst:
		if err := l.line(); err != nil {
			return err
		}
		l.module = string(l.text)
		return l.line()
	}
	return fmt.Errorf("unknown opcode %#02x", l.op)
}

// take reads n bytes, at most MaxText, into l.text.
func (l *lexer) take(n int) (err error) {
	if l.text, err = l.buf.Peek(n); err != nil {
		return err
	}
	l.pos += int64(n)
	_, err = l.buf.Discard(n)
	return err
}

func (l *lexer) number(width int) error {
	if err := l.take(width); err != nil {
		return err
	}
	var b [8]byte
	copy(b[:], l.text)
	l.n = binary.LittleEndian.Uint64(b[:])
	return nil
}

func (l *lexer) counted(width int) error {
	if err := l.number(width); err != nil {
		return err
	}
	if l.n <= MaxText {
		return l.take(int(l.n))
	}
	if l.n > math.MaxInt64/4 {
		return fmt.Errorf("a string claims %d bytes", l.n)
	}
	n := int64(l.n)
	l.text, l.skipped, l.offset = nil, true, l.pos
	l.pos += n
	if s, ok := l.src.(io.Seeker); ok {
		// A seek past the end shows at the next opcode. A pipe cannot seek at all.
		if _, err := s.Seek(n-int64(l.buf.Buffered()), io.SeekCurrent); err == nil {
			l.buf.Reset(l.src)
			return nil
		}
	}
	_, err := io.CopyN(io.Discard, l.buf, n)
	return err
}

func (l *lexer) line() error {
	l.n = 0
	for {
		b, err := l.buf.ReadSlice('\n')
		l.pos += int64(len(b))
		l.n += uint64(len(b))
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
			l.skipped, l.offset = true, -1
		case err != nil:
			return err
		case l.skipped:
			l.text = nil
			return nil
		default:
			l.text = b[:len(b)-1]
			return nil
		}
	}
}

func (l *lexer) fail(err error) error {
	return fmt.Errorf("pickle: at byte %d: %w", l.pos, err)
}

// A Survey is what a first pass over a pickle finds.
type Survey struct {
	Len     int64 // bytes up to and including the STOP opcode
	Opcodes int64
	reused  []uint64 // the set of memo indices that are read back
}

// Scan finds the end of the pickle at the start of r without building a value.
// It may read past that end. If r ends first, the error matches
// io.ErrUnexpectedEOF.
func Scan(r io.Reader) (*Survey, error) {
	s := new(Survey)
	l := newLexer(r)
	for {
		if err := l.next(); err != nil {
			return nil, l.fail(err)
		}
		s.Opcodes++
		switch l.op {
		case opStop:
			s.Len = l.pos
			return s, nil
		case opGet, opBinGet, opLongBinGet:
			if l.n >= maxMemo {
				return nil, l.fail(fmt.Errorf("memo index %d is out of range", l.n))
			}
			if grow := int(l.n/64) + 1 - len(s.reused); grow > 0 {
				s.reused = append(s.reused, make([]uint64, grow)...)
			}
			s.reused[l.n/64] |= 1 << (l.n % 64)
		}
	}
}

func (s *Survey) reuses(i uint64) bool {
	return i/64 < uint64(len(s.reused)) && s.reused[i/64]&(1<<(i%64)) != 0
}
