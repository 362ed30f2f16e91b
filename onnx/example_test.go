package onnx_test

import (
	"context"
	"fmt"
	"log"

	"github.com/berth/berth"
	"github.com/berth/berth/onnx"
)

func Example() {
	m := berth.Default()
	model, err := onnx.Load(m, "classifier.onnx", onnx.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer model.Close()

	s, err := m.NewScope(model.Device().String()) // owns the input and the outputs
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()
	pixels, err := berth.Zeros(s, berth.Float32, 1, 3, 224, 224)
	if err != nil {
		log.Fatal(err)
	}
	outputs, err := model.Run(context.Background(), s, map[string]*berth.Tensor{"pixels": pixels})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(berth.Values[float32](outputs["logits"]))
}
