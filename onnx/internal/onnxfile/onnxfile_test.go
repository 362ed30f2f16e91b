package onnxfile

import (
	"bytes"
	"errors"
	"reflect"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
)

func message(number protowire.Number, parts ...[]byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), slices.Concat(parts...))
}

func str(number protowire.Number, s string) []byte { return message(number, []byte(s)) }

func number(n protowire.Number, v uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, n, protowire.VarintType), v)
}

var sample = slices.Concat(number(1, 9), message(modelGraph,
	message(graphNode, str(nodeInput, "tied"), str(nodeOpType, "Transpose")),
	message(graphNode, str(nodeInput, "tied"), str(nodeInput, "ids"), str(nodeOpType, "Gather")),
	message(graphNode, str(nodeInput, "table"), str(nodeInput, "ids"), str(nodeOpType, "Gather")),
	message(graphNode, message(nodeAttribute, message(attributeTensor, str(tensorName, "constant")))),
	message(graphNode, message(nodeAttribute, message(attributeGraph, message(graphInitializer, str(tensorName, "nested"))))),
	message(graphInitializer, number(tensorDims, 1), number(tensorDims, 2), number(tensorDataType, 2), str(tensorName, "table"), str(tensorRawData, "ab")),
	message(graphInitializer, message(tensorDims, []byte{3, 0x80, 1}), str(tensorName, "tied"),
		message(tensorExternal, str(entryKey, "location"), str(entryValue, "w.data")),
		message(tensorExternal, str(entryKey, "offset"), str(entryValue, "4096"))),
	message(graphInitializer, str(tensorName, "ids")),
	message(graphInput, str(valueName, "scalar"), message(valueType, message(typeTensor, message(tensorShape)))),
	message(graphOutput, str(valueName, "any"), message(valueType, message(typeTensor))),
))

func TestScan(t *testing.T) {
	want := Graph{
		Weights: []Weight{
			{Name: "table", Type: 2, Shape: []int{1, 2}, IsTable: true, Offset: int64(bytes.Index(sample, str(tensorRawData, "ab")) + 2), RawBytes: 2},
			{Name: "tied", Shape: []int{3, 128}, File: "w.data", Offset: 4096},
			{Name: "ids"},
			{Name: "constant"},
			{Name: "nested"},
		},
		Ranked: map[string]bool{"scalar": true},
	}
	if got, err := Scan(sample); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
	if _, err := Scan(sample[:len(sample)-1]); !errors.Is(err, ErrMalformed) {
		t.Errorf("a truncated model gave %v", err)
	}
}

func classifier(reader string) []byte {
	return message(modelGraph,
		message(graphNode, str(nodeInput, "scores"), str(nodeOutput, "zipped"), str(nodeOpType, "ZipMap"),
			message(nodeAttribute, str(attributeName, "classlabels_int64s"), number(attributeInts, 7), number(attributeInts, 1<<64-1))),
		message(graphNode, str(nodeInput, "zipped"), str(nodeOutput, "out"), str(nodeOpType, reader)),
		message(graphOutput, str(valueName, "out")),
	)
}

func TestMaps(t *testing.T) {
	g, err := Scan(classifier("Identity"))
	if want := (map[string][]string{"out": {"7", "-1"}}); err != nil || !reflect.DeepEqual(g.Maps, want) {
		t.Errorf("got %v, %v", g.Maps, err)
	}
	if flat := Flatten(classifier("Identity")); bytes.Contains(flat, []byte("ZipMap")) {
		t.Errorf("flattened to %q", flat)
	}
	if g, _ := Scan(classifier("SequenceAt")); g.Maps != nil {
		t.Errorf("maps that an operator reads were taken for a tensor: %v", g.Maps)
	}
}

func FuzzScan(f *testing.F) {
	f.Add(sample)
	f.Add(classifier("Identity"))
	f.Fuzz(func(t *testing.T, model []byte) {
		g, err := Scan(model)
		for _, w := range g.Weights {
			if w.File == "" && w.RawBytes > int64(len(model)) {
				t.Errorf("%d bytes of weights in a model of %d", w.RawBytes, len(model))
			}
		}
		if err != nil {
			return
		}
		if _, err := Scan(Flatten(model)); err != nil {
			t.Errorf("the flattened model is broken: %v", err)
		}
	})
}
