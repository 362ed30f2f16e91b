// Package oom tells from the end of a failed job's output whether it ran out of memory.
//
// No exit status says so, and each framework has its own words. A job may also survive such an
// error and fail later for another reason, so the words count only if no other error follows.
package oom

import (
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text/size"
)

// A Report is an out-of-memory error.
type Report struct {
	Host  bool  // it was for the host's memory, not a GPU's
	Asked int64 // the size of the request that failed; 0 if the error does not say
}

// MaxOutput is how much of the end of an output [Find] looks at, in bytes.
const MaxOutput = 64 << 10

// lastLines is how far from the end the error may be. Launchers add their own long reports.
const lastLines = 200

// hostWords come before gpuWords, since Java's and Ray's errors share a name with PyTorch's.
var hostWords = []string{
	`(^|\s|_array)memoryerror\b`,            // Python, numpy
	`defaultcpuallocator: (can't|not e)`,    // PyTorch
	`std::bad_alloc(\s*$|')`,                // C++
	`runtime: out of memory`,                // Go
	`memory allocation of \d+ bytes failed`, // Rust
	`java\.lang\.outofmemoryerror`,
	`ray\.exceptions\.outofmemoryerror`,
	`cannot allocate memory\W*$`, // ENOMEM
	`: memory exhausted`,         // GNU's tools
	`oom[-_]kill event`,          // SLURM
	`\bcpu is out of memory`,     // berth
}

var gpuWords = []string{
	`(cuda|hip|mps|xpu|gpu).*out of memory`,             // PyTorch, llama.cpp, berth, and the driver's own text
	`outofmemoryerror`,                                  // PyTorch, CuPy
	`resource.?exhausted.*(out of memory|oom|allocate)`, // JAX, TensorFlow
	`oom when allocating`,                               // TensorFlow
	`cuda_error_out_of_memory|cudaerrormemoryallocation`,
	`(cublas|cudnn|cusolver|cusparse)_status_alloc(ation)?_failed`,
	`failed to allocate memory for requested buffer`, // ONNX Runtime
	`no available memory for the cache blocks`,       // vLLM
}

const (
	// survivable matches the warnings of allocators that go on to try a smaller request.
	survivable = `^(w\d{4} |i\d{4} |[\d-]+ [\d:.]+ [iw] )|warning|not a failure`
	// exception matches the last line of a Python traceback, or a Go panic.
	exception = `^([\w.]*(error|exception|interrupt)(:|$)|panic:)`
	// consequence matches the errors with which launchers report that a worker has failed.
	consequence = `childfailed|processexited|processraised|calledprocess|distbackend|enginedead|engine core|worker.*exited`
	// chained matches what Python prints between an exception and one that it led to.
	chained = `^(during handling of|the above exception was)`
	request = `(?:allocate|allocating|buffer of size|asked for|allocation of) ([\d,.]+ ?(?:[kmgt]i?b|bytes)?)`
)

// Find returns the out-of-memory error with which an output ends, if it does.
func Find(output []byte) (Report, bool) {
	isHost := matcher(hostWords...)
	isGPU := matcher(gpuWords...)
	isSurvivable := matcher(survivable)
	isException := matcher(exception)
	isConsequence := matcher(consequence)
	isChained := matcher(chained)
	otherError := false
	for _, line := range slices.Backward(linesOf(output)) {
		host := isHost(line)
		switch {
		case (host || isGPU(line)) && !isSurvivable(line):
			return Report{Host: host, Asked: askedIn(line)}, !otherError
		case isChained(line):
			otherError = false
		case isException(line) && !isConsequence(line):
			if otherError {
				return Report{}, false
			}
			otherError = true
		}
	}
	return Report{}, false
}

// HasException reports whether the end of an output has any Python exception or Go panic.
func HasException(output []byte) bool {
	return slices.ContainsFunc(linesOf(output), matcher(exception))
}

// linesOf returns the last lines of an output, in lower case and without colours.
func linesOf(output []byte) []string {
	text := strings.ToLower(string(output[max(0, len(output)-MaxOutput):]))
	text = regexp.MustCompile("\x1b\\[[0-9;]*m").ReplaceAllString(text, "")
	lines := strings.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' })
	return lines[max(0, len(lines)-lastLines):]
}

// matcher compiles patterns only when a job has failed, so that no other command pays for it.
func matcher(patterns ...string) func(line string) bool {
	return regexp.MustCompile(strings.Join(patterns, "|")).MatchString
}

func askedIn(line string) int64 {
	m := regexp.MustCompile(request).FindStringSubmatch(line)
	if m == nil {
		return 0
	}
	asked, _ := size.Parse(strings.TrimRight(strings.ReplaceAll(m[1], ",", ""), ". ")) // it is only a hint
	return asked
}
