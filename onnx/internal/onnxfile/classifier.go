package onnxfile

// skl2onnx and onnxmltools end a classifier with a ZipMap node, which turns its matrix of
// scores into one map from label to score for each row. berth has no maps, and building
// them is most of a small model's time. So each ZipMap becomes an Identity, and the
// labels are kept beside the model.

import "strconv"

const (
	elementFloat = 1 // what ZipMap takes

	// identityOpset is imported by a model that had no standard operator before.
	identityOpset = 13
)

// labels returns a classifier's or a ZipMap's labels, and whether they are strings.
func (s *scanner) labels(node []byte) (labels []string, areStrings bool) {
	for attribute := range s.each(node, nodeAttribute) {
		switch s.text(attribute, attributeName) {
		case "classlabels_strings":
			for label := range s.each(attribute, attributeStrings) {
				labels = append(labels, string(label))
				areStrings = true
			}
		case "classlabels_int64s":
			for _, label := range s.integers(attribute, attributeInts) {
				labels = append(labels, strconv.Itoa(label))
			}
		}
	}
	return labels, areStrings
}

// stringClasses returns the labels of the last node that has any as strings.
func (s *scanner) stringClasses(graph []byte) (classes []string) {
	for node := range s.each(graph, graphNode) {
		if labels, areStrings := s.labels(node); areStrings {
			classes = labels
		}
	}
	return classes
}

// mapValues returns the keys of each value that a ZipMap makes or an Identity passes on.
// It returns none if any other node reads such a value, since that needs real maps.
// A graph lists a node after those that make its inputs.
func (s *scanner) mapValues(graph []byte) map[string][]string {
	values := map[string][]string{}
	for node := range s.each(graph, graphNode) {
		operator := s.text(node, nodeOpType)
		if operator == "ZipMap" {
			values[s.text(node, nodeOutput)], _ = s.labels(node)
		}
		for input := range s.each(node, nodeInput) {
			keys, isMap := values[string(input)]
			switch {
			case isMap && operator == "Identity":
				values[s.text(node, nodeOutput)] = keys
			case isMap:
				return nil
			}
		}
	}
	return values
}

// Flatten returns a copy of a model in which each output of [Graph.Maps] is a matrix of
// floats, with a column for each key. [Scan] must have accepted the model.
func Flatten(model []byte) []byte {
	s := scanner{model: model}
	var flat []byte
	hasStandardOperators := false
	for f := range s.fields(model) {
		if f.number == modelGraph {
			flat = appendBytes(flat, modelGraph, s.flattenGraph(f.bytes))
			continue
		}
		if f.number == modelOpsetImport {
			domain := s.text(f.bytes, opsetDomain)
			hasStandardOperators = hasStandardOperators || domain == "" || domain == "ai.onnx"
		}
		flat = append(flat, f.encoded...)
	}
	if !hasStandardOperators {
		flat = appendBytes(flat, modelOpsetImport, appendVarint(nil, opsetVersion, identityOpset))
	}
	return flat
}

func (s *scanner) flattenGraph(graph []byte) []byte {
	maps := s.mapValues(graph)
	isMap := func(name string) bool {
		_, ok := maps[name]
		return ok
	}
	var flat []byte
	for f := range s.fields(graph) {
		declaresValue := f.number == graphOutput || f.number == graphValueInfo
		switch {
		case f.number == graphNode && s.text(f.bytes, nodeOpType) == "ZipMap" && isMap(s.text(f.bytes, nodeOutput)):
			node := appendBytes(nil, nodeInput, s.find(f.bytes, nodeInput))
			node = appendBytes(node, nodeOutput, s.find(f.bytes, nodeOutput))
			node = appendBytes(node, nodeOpType, []byte("Identity"))
			flat = appendBytes(flat, graphNode, node)
		case declaresValue && isMap(s.text(f.bytes, valueName)):
			floats := appendBytes(nil, typeTensor, appendVarint(nil, tensorElementType, elementFloat))
			value := appendBytes(nil, valueName, s.find(f.bytes, valueName))
			flat = appendBytes(flat, f.number, appendBytes(value, valueType, floats))
		default:
			flat = append(flat, f.encoded...)
		}
	}
	return flat
}
