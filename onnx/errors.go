package onnx

import (
	"errors"
	"strings"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
)

// runtimeError makes the runtime's message one printable line. It may quote names
// from the model.
func runtimeError(err error) error {
	return errors.New(text.Safe(strings.Join(strings.Fields(err.Error()), " ")))
}

// waitingMayCure reports whether err is a lack of memory that could pass. A request
// larger than the device must not hold up the line.
func waitingMayCure(err error) bool {
	if full, ok := errors.AsType[*berth.OutOfMemoryError](err); ok && full.Total > 0 {
		return full.Requested <= full.Total
	}
	return errors.Is(err, berth.ErrOutOfMemory)
}

// outOfMemory describes h for a request of n bytes that it has no room for.
func outOfMemory(h *berth.Handle, n int64) *berth.OutOfMemoryError {
	stats := h.Stats()
	memory, _ := h.Memory() // without the device's figures, the pool's still help
	return &berth.OutOfMemoryError{
		Device:    h.Device(),
		Requested: berth.Size(n),
		Total:     memory.Total,
		Free:      memory.Free,
		Live:      stats.Live,
		Cached:    max(stats.Reserved-stats.Live, 0),
		Others:    max(memory.Total-memory.Free-stats.Reserved, 0),
		Limit:     stats.Limit,
	}
}
