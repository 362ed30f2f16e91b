//go:build berth_static

package backends

import "github.com/berth/berth/internal/driver"

var errStatic = driver.Absent("this is the static, CPU-only build of berth; for GPUs use a build without the berth_static tag")

func findCUDA() ([]driver.Device, error)  { return nil, errStatic }
func findCards() ([]driver.Device, error) { return nil, errStatic }
func findMetal() ([]driver.Device, error) { return nil, errStatic }
func findNCCL() (string, error)           { return "", errStatic }
