package ort

import (
	"regexp"
	"strings"
	"sync"
)

var (
	// failedCheck matches the C++ source position, function and condition of a check that
	// has a message of its own.
	failedCheck = lazyRegexp(`/\S+\.(?:cc|cpp|h):\d+ .*? was false\. +(\S)`)

	// failedNode matches the preamble of an operator's error.
	failedNode = lazyRegexp(`Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: `)
)

// lazyRegexp keeps the compiling out of the command's start-up.
func lazyRegexp(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// tidy drops the C++ source positions and status codes that bury the cause in some messages.
func tidy(message string) string {
	if _, rest, ok := strings.Cut(message, "[ONNXRuntimeError] : "); ok && strings.HasPrefix(message, "/") {
		if parts := strings.SplitN(rest, " : ", 3); len(parts) == 3 {
			message = parts[2]
		}
	}
	message = failedCheck().ReplaceAllString(message, "$1")
	message = failedNode().ReplaceAllString(message, "$1 node '$2': ")
	return strings.TrimSpace(strings.ReplaceAll(message, " node '': ", " node: "))
}
