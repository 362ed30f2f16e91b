package onnxfile

import (
	"iter"

	"google.golang.org/protobuf/encoding/protowire"
)

// The field numbers of onnx.proto, each named for its message.
const (
	modelGraph       = 7
	modelOpsetImport = 8

	opsetDomain  = 1
	opsetVersion = 2

	graphNode        = 1
	graphInitializer = 5
	graphInput       = 11
	graphOutput      = 12
	graphValueInfo   = 13

	nodeInput     = 1
	nodeOutput    = 2
	nodeOpType    = 4
	nodeAttribute = 5

	attributeName    = 1
	attributeTensor  = 5
	attributeGraph   = 6
	attributeInts    = 8
	attributeStrings = 9

	tensorDims     = 1
	tensorDataType = 2
	tensorName     = 8
	tensorRawData  = 9
	tensorExternal = 13

	valueName         = 1
	valueType         = 2
	typeTensor        = 1
	tensorElementType = 1
	tensorShape       = 2

	entryKey   = 1
	entryValue = 2
)

// A scanner walks the messages of one model, and remembers whether any was broken.
type scanner struct {
	model     []byte
	malformed bool
}

// A field holds a varint's value, or bytes, which are then not nil.
type field struct {
	number  protowire.Number
	value   uint64
	bytes   []byte
	encoded []byte // the whole field, with its tag
}

func (s *scanner) fields(message []byte) iter.Seq[field] {
	return func(yield func(field) bool) {
		for len(message) > 0 {
			f, ok := firstField(message)
			if !ok {
				s.malformed = true
				return
			}
			if !yield(f) {
				return
			}
			message = message[len(f.encoded):]
		}
	}
}

func firstField(message []byte) (f field, ok bool) {
	number, kind, tagSize := protowire.ConsumeTag(message)
	if tagSize < 0 {
		return f, false
	}
	var size int
	switch rest := message[tagSize:]; kind {
	case protowire.VarintType:
		f.value, size = protowire.ConsumeVarint(rest)
	case protowire.BytesType:
		f.bytes, size = protowire.ConsumeBytes(rest)
	default:
		size = protowire.ConsumeFieldValue(number, kind, rest)
	}
	if size < 0 {
		return f, false
	}
	f.number = number
	f.encoded = message[:tagSize+size]
	return f, true
}

// each yields the bytes of a repeated field.
func (s *scanner) each(message []byte, number protowire.Number) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for f := range s.fields(message) {
			if f.number == number && !yield(f.bytes) {
				return
			}
		}
	}
}

// find follows a path of field numbers. It returns nil if one is absent.
func (s *scanner) find(message []byte, path ...protowire.Number) []byte {
	for _, number := range path {
		var last []byte
		for value := range s.each(message, number) {
			last = value
		}
		message = last
	}
	return message
}

func (s *scanner) text(message []byte, number protowire.Number) string {
	return string(s.find(message, number))
}

// integers returns a repeated field of varints, packed or not.
func (s *scanner) integers(message []byte, number protowire.Number) []int {
	var list []int
	for f := range s.fields(message) {
		if f.number != number {
			continue
		}
		if f.bytes == nil {
			list = append(list, int(f.value))
		}
		for packed := f.bytes; len(packed) > 0; {
			value, size := protowire.ConsumeVarint(packed)
			if size < 0 {
				s.malformed = true
				break
			}
			list = append(list, int(value))
			packed = packed[size:]
		}
	}
	return list
}

// offsetOf returns where a part of the model starts. Both end at the same capacity.
func (s *scanner) offsetOf(part []byte) int64 { return int64(cap(s.model) - cap(part)) }

func appendBytes(message []byte, number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, number, protowire.BytesType), value)
}

func appendVarint(message []byte, number protowire.Number, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(message, number, protowire.VarintType), value)
}
