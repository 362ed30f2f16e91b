package berth

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/berth/berth/internal/text/size"
)

// A Size is a number of bytes. A *Size is a [flag.Value]. In JSON it is written as a
// number, and read from a number or from text such as "8GiB".
type Size int64

// Units of Size.
const (
	KiB Size = 1 << 10
	MiB Size = 1 << 20
	GiB Size = 1 << 30
)

// ParseSize reads a size such as "8GiB", "8G", "1.5 gb", "512m" or plain bytes.
// Every unit is binary, as in SLURM and Docker.
func ParseSize(s string) (Size, error) {
	n, err := size.Parse(s)
	if err != nil {
		return 0, fmt.Errorf("berth: %w", err)
	}
	return Size(n), nil
}

// String rounds s for people, as in "1.5 GiB".
func (s Size) String() string { return size.Format(int64(s)) }

// Set reads text as [ParseSize] does. On an error s is unchanged.
func (s *Size) Set(text string) error {
	n, err := ParseSize(text)
	if err == nil {
		*s = n
	}
	return err
}

// UnmarshalText is [Size.Set].
func (s *Size) UnmarshalText(text []byte) error { return s.Set(string(text)) }

// UnmarshalJSON reads a number of bytes, or a string as [ParseSize] does.
func (s *Size) UnmarshalJSON(data []byte) error {
	if !bytes.HasPrefix(data, []byte(`"`)) {
		return json.Unmarshal(data, (*int64)(s))
	}
	var text string
	if err := json.Unmarshal(data, &text); err != nil {
		return err
	}
	return s.Set(text)
}
