package main

// The models are written here, since the GPU machine may have no exporter. The field numbers
// are those of onnx.proto.

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

const width = 1024

func message(field protowire.Number, parts ...[]byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, field, protowire.BytesType), slices.Concat(parts...))
}

func word(field protowire.Number, s string) []byte { return message(field, []byte(s)) }

func number(field protowire.Number, n uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, field, protowire.VarintType), n)
}

func node(operator, a, b, output string, attributes ...[]byte) []byte {
	return message(1, word(1, a), word(1, b), word(2, output), word(4, operator), slices.Concat(attributes...))
}

// model wraps a graph's nodes and weights. The input and the output are matrices of floats.
func model(input, output string, graph []byte) []byte {
	matrix := message(2, message(1, number(1, 1), message(2, message(1), message(1, number(1, width)))))
	ports := slices.Concat(message(11, word(1, input), matrix), message(12, word(1, output), matrix))
	return slices.Concat(number(1, 8), message(7, word(2, "check"), graph, ports), message(8, number(2, 13)))
}

// layersModel multiplies v0 by eight random matrices of 4 MiB, to give v8.
func layersModel() []byte {
	random := rand.New(rand.NewPCG(1, 1))
	var graph []byte
	for i := range 8 {
		values := make([]float32, width*width)
		for j := range values {
			values[j] = float32(random.NormFloat64()) / 32 // which keeps the rows' length
		}
		data, _ := binary.Append(nil, binary.LittleEndian, values) // floats have a fixed size
		weight := fmt.Sprint("w", i)
		graph = append(graph, message(5, number(1, width), number(1, width), number(2, 1), word(8, weight), message(9, data))...)
		graph = append(graph, node("MatMul", fmt.Sprint("v", i), weight, fmt.Sprint("v", i+1))...)
	}
	return model("v0", "v8", graph)
}

// growingModel repeats v1 ten times, to give v10, and frees a block of each size on the way.
func growingModel() []byte {
	firstAxis := message(5, word(1, "axis"), number(3, 0), number(20, 2))
	var graph []byte
	for i := 1; i < 10; i++ {
		graph = append(graph, node("Concat", fmt.Sprint("v", i), "v1", fmt.Sprint("v", i+1), firstAxis)...)
	}
	return model("v1", "v10", graph)
}
