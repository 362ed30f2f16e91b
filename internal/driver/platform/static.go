//go:build berth_static

package platform

import (
	"context"
	"time"

	"github.com/berth/berth/internal/driver"
)

var errStatic = driver.Absent("this is the static, CPU-only build of berth; for GPUs use a build without the berth_static tag")

func findMetal() ([]driver.Device, error)  { return nil, errStatic }
func findNVIDIA() ([]driver.Device, error) { return nil, errStatic }

// NCCL says that the static build loads no library.
func NCCL() (version string, err error) { return "", errStatic }

// UseProbe does nothing, since the static build has no driver to ask.
func UseProbe() {}

// Recheck finds nothing, since the static build has no driver to break.
func Recheck(context.Context, []driver.Device, time.Time) error { return nil }
