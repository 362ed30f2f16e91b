//go:build !berth_static

package platform

import (
	"context"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda"
	"github.com/berth/berth/internal/driver/metal"
)

func findMetal() ([]driver.Device, error)  { return metal.Devices() }
func findNVIDIA() ([]driver.Device, error) { return cuda.Cards() }

// NCCL returns the version of NVIDIA's collective library, such as "2.27.5". The
// error matches [driver.ErrAbsent] unless the library is installed and broken.
func NCCL() (version string, err error) { return cuda.NCCL() }

// UseProbe keeps this process from starting a compute library, such as CUDA, until it opens
// a device. It asks a short-lived copy of the program instead, and remembers good answers.
// A program may call it only as the first thing in main: in such a copy it does not return.
func UseProbe() { cuda.UseProbe() }

// Recheck returns an error if the driver of the given devices has broken since an answer
// of it was remembered. It takes as long as the driver does to start, unless another
// process has asked since the given time.
func Recheck(ctx context.Context, devices []driver.Device, since time.Time) error {
	if len(devices) == 0 || !cuda.Owns(devices[0]) {
		return nil
	}
	return cuda.Recheck(ctx, since)
}
