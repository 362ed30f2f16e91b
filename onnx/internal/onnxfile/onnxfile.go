// Package onnxfile reads from a .onnx file the few facts that ONNX Runtime's C API
// does not give: which weights it has, which ports declare a rank, and a classifier's
// labels. It also rewrites a classifier so that it returns a tensor instead of maps.
//
// The file is a protobuf ModelProto.
package onnxfile

import (
	"errors"
	"strconv"
)

// maxDepth bounds the nesting of subgraphs, well above what protobuf itself accepts.
const maxDepth = 100

// ErrMalformed means that the bytes are not a protobuf message.
var ErrMalformed = errors.New("not an ONNX model")

// A Graph is what is known of a model. It does not point into the model's bytes.
type Graph struct {
	Weights []Weight
	Ranked  map[string]bool // the inputs and outputs that declare a shape

	// Classes holds a classifier's labels in the order of its scores, if they are strings.
	Classes []string

	// Maps holds the keys of each output that [Flatten] turns from maps into a tensor.
	Maps map[string][]string
}

// A Weight is an initializer or a constant, of the main graph or of one inside it.
type Weight struct {
	Name  string
	Type  int32
	Shape []int

	// IsTable is set if the weight is the main graph's, and operators only look rows up
	// in it. The runtime neither repacks such a weight nor rewrites it under the same name.
	IsTable bool

	// The data lies at Offset in File, or else in RawBytes bytes at Offset in the model.
	// With neither, it is stored number by number.
	File     string
	Offset   int64
	RawBytes int64
}

// Scan reads a model. It skips over the weights' data without touching it.
func Scan(model []byte) (Graph, error) {
	s := scanner{model: model}
	graph := s.find(model, modelGraph)
	g := Graph{Ranked: map[string]bool{}}
	onlyGathered := s.onlyGathered(graph)
	for tensor := range s.each(graph, graphInitializer) {
		w := s.weight(tensor)
		w.IsTable = onlyGathered[w.Name]
		g.Weights = append(g.Weights, w)
	}
	g.Weights = s.appendNodeWeights(g.Weights, graph, 0)
	g.Classes = s.stringClasses(graph)

	maps := s.mapValues(graph)
	for f := range s.fields(graph) {
		if f.number != graphInput && f.number != graphOutput {
			continue
		}
		name := s.text(f.bytes, valueName)
		if s.find(f.bytes, valueType, typeTensor, tensorShape) != nil {
			g.Ranked[name] = true
		}
		if keys, ok := maps[name]; ok {
			if g.Maps == nil {
				g.Maps = map[string][]string{}
			}
			g.Maps[name] = keys
		}
	}
	if s.malformed {
		return Graph{}, ErrMalformed
	}
	return g, nil
}

// onlyGathered tells, for each value that a node reads, whether all that read it are
// Gather nodes that take it as their data.
func (s *scanner) onlyGathered(graph []byte) map[string]bool {
	only := map[string]bool{}
	for node := range s.each(graph, graphNode) {
		isData := s.text(node, nodeOpType) == "Gather"
		for input := range s.each(node, nodeInput) {
			soFar, seen := only[string(input)]
			only[string(input)] = isData && (soFar || !seen)
			isData = false // the second input holds the indices
		}
	}
	return only
}

// appendNodeWeights adds the tensors in a graph's nodes: constants, and the weights of
// the branches of an If and the bodies of loops.
func (s *scanner) appendNodeWeights(weights []Weight, graph []byte, depth int) []Weight {
	if depth > maxDepth {
		s.malformed = true
		return weights
	}
	for node := range s.each(graph, graphNode) {
		for attribute := range s.each(node, nodeAttribute) {
			if tensor := s.find(attribute, attributeTensor); tensor != nil {
				weights = append(weights, s.weight(tensor))
			}
			inner := s.find(attribute, attributeGraph)
			for tensor := range s.each(inner, graphInitializer) {
				weights = append(weights, s.weight(tensor))
			}
			weights = s.appendNodeWeights(weights, inner, depth+1)
		}
	}
	return weights
}

func (s *scanner) weight(tensor []byte) Weight {
	w := Weight{Shape: s.integers(tensor, tensorDims)}
	for f := range s.fields(tensor) {
		switch {
		case f.number == tensorName:
			w.Name = string(f.bytes)
		case f.number == tensorDataType:
			w.Type = int32(f.value)
		case f.number == tensorRawData && len(f.bytes) > 0:
			w.Offset = s.offsetOf(f.bytes)
			w.RawBytes = int64(len(f.bytes))
		}
	}
	for entry := range s.each(tensor, tensorExternal) {
		value := s.text(entry, entryValue)
		switch s.text(entry, entryKey) {
		case "location":
			w.File = value
		case "offset":
			offset, err := strconv.ParseInt(value, 10, 64)
			s.malformed = s.malformed || err != nil
			w.Offset = offset
		}
	}
	return w
}
