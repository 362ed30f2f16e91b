// Package onnx runs ONNX models on berth tensors, through ONNX Runtime 1.16 or
// later and without cgo.
//
// Inputs and outputs are not copied, and the runtime takes its own memory from the
// device's pool, so the pool's statistics, limit and leak report cover the model
// too. Under a limit ([berth.Handle.SetLimit]), runs wait their turn for memory.
// To serve more models than fit, give a [Loader] to package modelcache.
//
// The library is looked for in the active conda or Python environment, beside the
// program, on the loader's path and in the system's folders. The environment
// variable BERTH_ONNXRUNTIME names it, or its folder, instead.
package onnx
