package ort

import "testing"

func TestTidyKeepsTheCause(t *testing.T) {
	for message, want := range map[string]string{
		"Non-zero status code returned while running Gather node. Name:'/embed/Gather' Status Message: indices element out of data bounds": "Gather node '/embed/Gather': indices element out of data bounds",
		"Non-zero status code returned while running ConstantOfShape node. Name:'' Status Message: /src/core/framework/op_kernel.cc:83 " +
			"virtual OrtValue* onnxruntime::OpKernelContext::OutputMLValue(int, const onnxruntime::TensorShape&) status.IsOK() was false. " +
			"Calculation for Tensor storage size overflowed\n": "ConstantOfShape node: Calculation for Tensor storage size overflowed",
		"/src/session.cc:9 Load [ONNXRuntimeError] : 1 : FAIL : no graph": "no graph",
		"/src/op.h:12 void f() axis < rank was false. \n":                 "/src/op.h:12 void f() axis < rank was false.", // the condition is all that it says
	} {
		if got := tidy(message); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
