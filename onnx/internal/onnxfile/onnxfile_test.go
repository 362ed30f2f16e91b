package onnxfile

import (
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
			{Name: "table", Type: 2, Shape: []int{1, 2}, Table: true, Raw: []byte("ab")},
			{Name: "tied", Shape: []int{3, 128}, File: "w.data", Offset: 4096},
			{Name: "ids"},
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

func FuzzScan(f *testing.F) {
	f.Add(sample)
	f.Fuzz(func(t *testing.T, model []byte) {
		g, _ := Scan(model)
		total := 0
		for _, w := range g.Weights {
			total += len(w.Raw)
		}
		if total > len(model) {
			t.Errorf("%d bytes of weights in a model of %d", total, len(model))
		}
	})
}
