package berth

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/ledger"
)

// A Platform is the machine that a Manager runs on. Only package berthtest makes one.
type Platform = backends.Set

// A Config holds a Manager's settings. Start from [DefaultConfig]: every field means
// what it says, zero included.
type Config struct {
	// Devices are the GPUs that the Manager may choose, in order of preference. Nil
	// means all; an empty list, or only the CPU, means none. A device that is asked for
	// by name need not be listed.
	Devices []Device

	// Headroom is the fraction of each GPU's total, from 0 to 1, that placement and
	// leases leave alone. A plain allocation may use it.
	Headroom float64

	// Retries is how many times placement looks for room, or for a borrow to end,
	// RetryWait apart. Zero still looks once.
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

	// LedgerDir is the directory through which processes share the devices. Empty
	// means no ledger. It is fixed by [New].
	LedgerDir string

	// Platform is nil for the real machine. It is fixed by [New].
	Platform *Platform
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
	}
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
