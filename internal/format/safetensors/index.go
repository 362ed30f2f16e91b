package safetensors

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/text/textfile"
)

// ErrNotIndex reports sound JSON that has no weight_map.
var ErrNotIndex = errors.New(`a JSON file without a "weight_map", so not the index of a sharded model`)

// ReadIndex calls place for each tensor in the index of a sharded model, with
// the name of the file that holds it, and returns place's error as it is.
func ReadIndex(r io.ReaderAt, size int64, place func(tensor, shard string) error) error {
	if size > maxHeader {
		return fmt.Errorf("a JSON file of %d bytes, and the limit for an index is %d", size, maxHeader)
	}
	s := newStream(textfile.NewReader(io.NewSectionReader(r, 0, size)))
	var found bool
	var placeErr error
	err := s.object(func(key string) error {
		if key != "weight_map" {
			return s.value(new(json.RawMessage), maxValue)
		}
		found = true
		return s.object(func(tensor string) error {
			var shard string
			if err := s.value(&shard, maxEntry); err != nil {
				return fmt.Errorf("tensor %.100q: %w", tensor, err)
			}
			placeErr = place(tensor, shard)
			return placeErr
		})
	})
	if err == nil {
		err = s.end()
	}
	switch {
	case placeErr != nil:
		return placeErr
	case errors.Is(err, io.ErrUnexpectedEOF):
		return stored.Truncated("the JSON ends early")
	case err != nil:
		return fmt.Errorf("malformed JSON index: %w", err)
	case !found:
		return ErrNotIndex
	}
	return nil
}
