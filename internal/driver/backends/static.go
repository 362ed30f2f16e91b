//go:build berth_static

package backends

import "github.com/berth/berth/internal/driver"

var errStatic = driver.Absent("this is the static, CPU-only build of berth; for GPUs use a build without the berth_static tag")

func findMetal() ([]driver.Device, error)  { return nil, errStatic }
func findNVIDIA() ([]driver.Device, error) { return nil, errStatic }

// NCCL says that the static build loads no library.
func NCCL() (version string, err error) { return "", errStatic }
