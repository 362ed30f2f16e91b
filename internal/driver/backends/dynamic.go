//go:build !berth_static

package backends

import (
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda"
	"github.com/berth/berth/internal/driver/metal"
)

func findMetal() ([]driver.Device, error)  { return metal.Devices() }
func findNVIDIA() ([]driver.Device, error) { return cuda.Cards() }

// NCCL returns the version of NVIDIA's collective library, such as "2.27.5". The
// error matches [driver.ErrAbsent] unless the library is installed and broken.
func NCCL() (version string, err error) { return cuda.NCCL() }
