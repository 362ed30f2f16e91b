package ort

import (
	"strings"

	"github.com/berth/berth/internal/text"
)

var (
	// failedCheck matches the C++ source position, function and condition of a check that
	// has a message of its own.
	failedCheck = text.Pattern(`/\S+\.(?:cc|cpp|h):\d+ .*? was false\. +(\S)`)

	// failedNode matches the preamble of an operator's error.
	failedNode = text.Pattern(`Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: `)
)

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
