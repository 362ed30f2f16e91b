//go:build berth_static

package doctor

import (
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
)

func probeCUDA(r reporter) {
	_, reason := platform.Devices(platform.Real(), driver.CUDA)
	r.absent("cuda", reason, Fail)
}
