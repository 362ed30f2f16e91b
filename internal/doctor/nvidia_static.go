//go:build berth_static

package doctor

import (
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
)

func probeCUDA(r reporter) {
	_, reason := backends.Devices(backends.Real(), driver.CUDA)
	r.absent("cuda", reason, Fail)
}
