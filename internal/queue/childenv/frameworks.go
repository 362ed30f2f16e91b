package childenv

import (
	"slices"

	"github.com/berth/berth/internal/system/allotment"
)

// greedyFrameworks take most of a card when they start, whatever they need. Each has a setting
// against that, and variables by which a user says how it should take memory.
var greedyFrameworks = []struct {
	setting   string
	variables []string
}{
	{"XLA_PYTHON_CLIENT_PREALLOCATE=false", []string{ // JAX
		"XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR",
	}},
	{"TF_FORCE_GPU_ALLOW_GROWTH=true", []string{"TF_FORCE_GPU_ALLOW_GROWTH"}}, // TensorFlow
}

// GrowOnDemand returns the assignments that make JAX and TensorFlow take GPU memory as they need
// it. It leaves a framework alone if the user has set one of its variables.
func GrowOnDemand(env allotment.Env) []string {
	var assignments []string
	for _, framework := range greedyFrameworks {
		if !slices.ContainsFunc(framework.variables, func(name string) bool { return env.Get(name) != "" }) {
			assignments = append(assignments, framework.setting)
		}
	}
	return assignments
}
