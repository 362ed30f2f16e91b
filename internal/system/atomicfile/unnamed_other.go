//go:build !linux

package atomicfile

import (
	"errors"
	"os"
)

// Only Linux has files without a name.

func createUnnamed(_, _ string) *os.File { return nil }

func linkUnnamed(*os.File, string) error { return errors.ErrUnsupported }
