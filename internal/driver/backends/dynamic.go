//go:build !berth_static

package backends

import (
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda"
	"github.com/berth/berth/internal/driver/metal"
)

func findCUDA() ([]driver.Device, error)  { return cuda.Devices() }
func findCards() ([]driver.Device, error) { return cuda.Cards() }
func findMetal() ([]driver.Device, error) { return metal.Devices() }
func findNCCL() (string, error)           { return cuda.NCCL() }
