package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/ledger"
)

// A Platform is the machine that a Manager runs on. Only package berthtest makes one.
type Platform = platform.Set

// A Config holds a Manager's settings. In one that you write out, a zero field means its
// default. To set a field to zero, change it in the result of [DefaultConfig] or
// [Manager.Config], where every field means what it says.
type Config struct {
	// Devices are the GPUs that the Manager may choose, in order of preference. Nil
	// means all; an empty list, or only the CPU, means none. A device that is asked for
	// by name need not be listed.
	Devices []Device

	// Headroom is the fraction of each GPU's total, from 0 to 1, that placement and
	// leases leave alone. A plain allocation may use it.
	Headroom float64

	// Retries is how many times placement looks for room, or for a borrow to end,
	// RetryWait apart. It looks at least once.
	Retries   int
	RetryWait time.Duration

	// Sleep does the waiting between retries. Nil means a timer.
	Sleep func(context.Context, time.Duration) error

	// Logger gets the Manager's records. Nil means [slog.Default].
	Logger *slog.Logger

	// LogLevel is the level at which [Manager.Log] and placement decisions are written.
	// It is not a filter.
	LogLevel slog.Level

	// Spill lets a full GPU move idle tensors to the host, least recently used first.
	// They keep their device, and come back when next used.
	Spill bool

	// RecordStacks keeps the call stack of each new tensor, for leak reports and
	// profiles. It costs about a microsecond a tensor.
	RecordStacks bool

	// LedgerDir is the directory through which processes share the devices. Clear it
	// in DefaultConfig's result for no ledger. It is fixed by [New].
	LedgerDir string

	// Platform is nil for the real machine. It is fixed by [New].
	Platform *Platform

	hasDefaults bool // they are filled in, so a zero field means zero
}

// DefaultConfig returns all devices, a headroom of 0.1, 10 retries 100 ms apart,
// decisions logged at the debug level, and the ledger in $BERTH_LEDGER_DIR or else
// /tmp/berth-ledger.
func DefaultConfig() Config {
	return Config{
		Headroom:  0.1,
		Retries:   10,
		RetryWait: 100 * time.Millisecond,
		LogLevel:  slog.LevelDebug,
		LedgerDir: ledger.DefaultDir(),

		hasDefaults: true,
	}
}

// withDefaults fills the zero fields of a Config that the caller wrote out.
func (c Config) withDefaults() Config {
	if c.hasDefaults {
		return c
	}
	defaults := DefaultConfig()
	c.Headroom = cmp.Or(c.Headroom, defaults.Headroom)
	c.Retries = cmp.Or(c.Retries, defaults.Retries)
	c.RetryWait = cmp.Or(c.RetryWait, defaults.RetryWait)
	c.LogLevel = cmp.Or(c.LogLevel, defaults.LogLevel)
	c.LedgerDir = cmp.Or(c.LedgerDir, defaults.LedgerDir)
	c.hasDefaults = true
	return c
}

func (c Config) check() error {
	isFraction := c.Headroom >= 0 && c.Headroom <= 1 // false for NaN
	switch {
	case !isFraction:
		return fmt.Errorf("berth: Headroom is %v; it is a fraction from 0 to 1, such as 0.1", c.Headroom)
	case c.Retries < 0:
		return fmt.Errorf("berth: Retries is %d; it cannot be negative", c.Retries)
	case c.RetryWait < 0:
		return fmt.Errorf("berth: RetryWait is %v; it cannot be negative", c.RetryWait)
	case slices.ContainsFunc(c.Devices, Device.IsZero):
		return errors.New("berth: Devices holds the zero Device; name each device, or leave the list nil for all")
	}
	return nil
}

// settings is a checked Config, which never changes once a Manager has it.
type settings struct {
	Config
	gpus []*Handle // of Config.Devices, if that is not nil
}

// noSettings stand in for those of a Manager that New did not make: it has no GPUs.
var noSettings = settings{Config: Config{Devices: []Device{}}}

// retry calls try until it reports that it is done, at most Retries times and at
// least once. It returns an error only if the waiting was cut short.
func (s *settings) retry(ctx context.Context, try func() (done bool)) error {
	sleep := s.Sleep
	if sleep == nil {
		sleep = sleepOnTimer
	}
	for tries := 1; !try() && tries < s.Retries; tries++ {
		err := sleep(ctx, s.RetryWait)
		if err == nil {
			err = ctx.Err()
		}
		if err != nil {
			return fmt.Errorf("berth: stopped waiting: %w", err)
		}
	}
	return nil
}

func sleepOnTimer(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *settings) logger() *slog.Logger {
	if s.Logger != nil {
		return s.Logger
	}
	return slog.Default()
}

func (s *settings) logsDecisions() bool { return s.logger().Enabled(context.Background(), s.LogLevel) }
