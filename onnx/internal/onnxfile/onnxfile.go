// Package onnxfile reads from a .onnx file the few facts that ONNX Runtime's C API
// does not give: which weights it has, and which ports declare a rank.
//
// The file is a protobuf ModelProto. The field numbers below are those of onnx.proto.
package onnxfile

import (
	"errors"
	"iter"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	modelGraph = 7

	graphNode        = 1
	graphInitializer = 5
	graphInput       = 11
	graphOutput      = 12

	nodeInput  = 1
	nodeOpType = 4

	tensorDims     = 1
	tensorDataType = 2
	tensorName     = 8
	tensorRawData  = 9
	tensorExternal = 13

	valueName   = 1
	valueType   = 2
	typeTensor  = 1
	tensorShape = 2

	entryKey   = 1
	entryValue = 2
)

// ErrMalformed means that the bytes are not a protobuf message.
var ErrMalformed = errors.New("not an ONNX model")

// A Graph is what is known of a model's main graph.
type Graph struct {
	Weights []Weight
	Ranked  map[string]bool // the inputs and outputs that declare a shape
}

// A Weight is an initializer.
type Weight struct {
	Name  string
	Type  int32
	Shape []int

	// Table is set if operators only look rows up in the weight. The runtime
	// neither repacks such a weight nor rewrites it under the same name.
	Table bool

	// The data is Raw, a part of the scanned bytes, or lies in File at Offset.
	// With neither, it is stored number by number.
	Raw    []byte
	File   string
	Offset int64
}

// Scan reads a model. It skips over the weights' data without touching it.
func Scan(model []byte) (Graph, error) {
	var s scanner
	g := Graph{Ranked: map[string]bool{}}
	onlyGathered := map[string]bool{}
	for f := range s.fields(s.find(model, modelGraph)) {
		switch f.number {
		case graphNode:
			gather := string(s.find(f.bytes, nodeOpType)) == "Gather"
			for input := range s.fields(f.bytes) {
				if input.number == nodeInput {
					so, seen := onlyGathered[string(input.bytes)]
					onlyGathered[string(input.bytes)] = gather && (so || !seen)
					gather = false // the second input holds the indices
				}
			}
		case graphInitializer:
			g.Weights = append(g.Weights, s.weight(f.bytes))
		case graphInput, graphOutput:
			if s.find(f.bytes, valueType, typeTensor, tensorShape) != nil {
				g.Ranked[string(s.find(f.bytes, valueName))] = true
			}
		}
	}
	if s.malformed {
		return Graph{}, ErrMalformed
	}
	for i, w := range g.Weights {
		g.Weights[i].Table = onlyGathered[w.Name]
	}
	return g, nil
}

func (s *scanner) weight(tensor []byte) Weight {
	var w Weight
	for f := range s.fields(tensor) {
		switch f.number {
		case tensorName:
			w.Name = string(f.bytes)
		case tensorDataType:
			w.Type = int32(f.value)
		case tensorRawData:
			w.Raw = f.bytes
		case tensorDims:
			if f.bytes == nil {
				w.Shape = append(w.Shape, int(f.value))
			}
			for packed := f.bytes; len(packed) > 0; {
				d, n := protowire.ConsumeVarint(packed)
				if n < 0 {
					s.malformed = true
					break
				}
				w.Shape, packed = append(w.Shape, int(d)), packed[n:]
			}
		case tensorExternal:
			switch value := string(s.find(f.bytes, entryValue)); string(s.find(f.bytes, entryKey)) {
			case "location":
				w.File = value
			case "offset":
				var err error
				w.Offset, err = strconv.ParseInt(value, 10, 64)
				s.malformed = s.malformed || err != nil
			}
		}
	}
	return w
}

// A scanner walks messages, and remembers whether any was broken.
type scanner struct{ malformed bool }

// A field holds a varint's value, or bytes, which are then not nil.
type field struct {
	number protowire.Number
	value  uint64
	bytes  []byte
}

func (s *scanner) fields(message []byte) iter.Seq[field] {
	return func(yield func(field) bool) {
		for len(message) > 0 {
			number, kind, tag := protowire.ConsumeTag(message)
			f, n := field{number: number}, -1
			switch {
			case tag < 0:
			case kind == protowire.VarintType:
				f.value, n = protowire.ConsumeVarint(message[tag:])
			case kind == protowire.BytesType:
				f.bytes, n = protowire.ConsumeBytes(message[tag:])
			default:
				n = protowire.ConsumeFieldValue(number, kind, message[tag:])
			}
			if n < 0 {
				s.malformed = true
				return
			}
			if !yield(f) {
				return
			}
			message = message[tag+n:]
		}
	}
}

// find follows a path of field numbers. It returns nil if one is absent.
func (s *scanner) find(message []byte, path ...protowire.Number) []byte {
	for _, number := range path {
		var found []byte
		for f := range s.fields(message) {
			if f.number == number {
				found = f.bytes
			}
		}
		message = found
	}
	return message
}
