package run

// A job starts on the strength of a remembered answer from the driver, or of one that is as
// old as the job's wait. If the driver has broken since, PyTorch would fall back to the CPU
// and take days to exit with 0. So the driver is asked again beside the job, which costs
// its start nothing.

import (
	"context"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
)

// recheckAfter spares the shortest commands, which end before a driver could answer.
const recheckAfter = 2 * time.Second

// recheckDriver asks again whether the driver of a job that has just started works. If it
// does not, onBroken hears why. The result ends the asking, waits for onBroken, and returns
// what that was told.
func recheckDriver(devices []driver.Device, onBroken func(error)) (finish func() error) {
	started := time.Now()
	ctx, cancel := context.WithCancel(context.Background())
	verdict := make(chan error, 1)
	timer := time.AfterFunc(recheckAfter, func() {
		err := platform.Recheck(ctx, devices, started)
		if err != nil {
			err = brokenDriver(err)
			onBroken(err)
		}
		verdict <- err
	})
	return func() error {
		cancel()
		if timer.Stop() {
			return nil
		}
		return <-verdict
	}
}
