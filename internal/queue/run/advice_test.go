package run

import (
	"cmp"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text/size"
)

func TestJudge(t *testing.T) {
	const gib, mib = size.GiB, size.MiB
	const short, over, exit = jobs.CauseOutOfMemory, jobs.CauseOverClaim, jobs.CauseExit
	gpu := ledger.Device{Name: "cuda:0"}
	torch := []byte("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
	other := ledger.Job{ID: "abc", Name: "big.py", UID: 61001}
	taker := []ledger.Intruder{{Job: other, Device: gpu, Excess: 11 * gib}}
	for _, c := range []struct {
		e     evidence
		cause jobs.Cause
		need  int64
		says  string // at the end
	}{
		{evidence{claim: 20 * gib, peak: 12700 * mib}, "", 0, "sampled peak 12.4 GiB of 20.0 GiB; next time try --mem 14GiB"},
		{evidence{claim: 20 * gib, peak: 12700 * mib, unseen: gib}, "", 0, "next time try --mem 15GiB"},
		{evidence{claim: gib, peak: 3 * gib, peakDevice: "cuda:1"}, "", 0, "3.0 GiB of 1.0 GiB on cuda:1; next time try --mem 3584MiB"},
		{evidence{peak: 100 * mib}, "", 0, "sampled peak 100.0 MiB; next time try --mem 112MiB"},
		{evidence{peak: 22 * gib}, "", 0, "it needs nearly all of the device, so leave out --mem"},
		{evidence{claim: gib}, "", 0, "no memory in use when sampled"},
		{evidence{claim: gib, unknown: true}, "", 0, "no memory was seen to be its own"},
		{evidence{claim: 8 * gib, peak: gib, leftovers: true}, "", 0, "1.0 GiB of 8.0 GiB"},
		{evidence{claim: 8 * gib, peak: gib, refused: 9 * gib, output: torch}, "", 0, "next time try --mem 1280MiB"},

		{evidence{status: 1, claim: 8 * gib, peak: 400 * mib}, exit, 0, "400.0 MiB of 8.0 GiB"},
		{evidence{status: 1, peak: 400 * mib}, exit, 0, "sampled peak 400.0 MiB"},
		{evidence{status: 1, claim: gib, peak: 3 * gib}, exit, 3584 * mib, "next time try --mem 3584MiB"},
		{evidence{status: 1, claim: 8 * gib, intruders: taker}, exit, 0, `job abc "big.py" of user 61001 (11.0 GiB past its own claim) | no memory in use when sampled`},
		{evidence{status: 137, signal: syscall.SIGKILL, claim: gib, peak: mib, output: torch}, jobs.CauseSignal, 0, "of 1.0 GiB"},
		{evidence{status: 1, claim: gib, peak: mib, kernelKilled: true}, exit, 0, "of 1.0 GiB"},
		{evidence{status: 1, claim: gib, peak: mib, output: torch, stopped: jobs.CauseTimeLimit}, jobs.CauseTimeLimit, 0, "of 1.0 GiB"},
		{evidence{status: 1, claim: gib, peak: mib, refused: 2 * gib, output: []byte("KeyError: 'x'")}, exit, 0, "of 1.0 GiB"},

		{evidence{status: 1, claim: 8 * gib, peak: 400 * mib, output: torch}, short, 12 * gib, "next time try --mem 12GiB"},
		{evidence{status: 1, claim: gib, peak: gib, refused: 10 * gib}, short, 11 * gib, "next time try --mem 11GiB"},
		{evidence{status: 1, claim: 20 * gib, peak: 20 * gib, output: torch}, short, 0, "so leave out --mem"},
		{evidence{status: 1, peak: 7 * gib, card: 8 * gib, output: torch}, short, 12 * gib, "a larger one | sampled peak 7.0 GiB; next time try --mem 12GiB"},
		{evidence{status: 1, peak: 23 * gib, output: torch}, short, 0, "or to use less | sampled peak 23.0 GiB"},
		{evidence{status: 1, claim: 8 * gib, peak: gib, output: torch, intruders: taker}, short, 8 * gib, "past its own claim) | sampled peak 1.0 GiB of 8.0 GiB"},
		{evidence{status: 137, claim: 8 * gib, peak: gib, kernelKilled: true}, short, 8 * gib, "with --ram | sampled peak 1.0 GiB of 8.0 GiB"},
		{evidence{status: 137, claim: 2 * gib, peak: 2 * gib, kernelKilled: true, onHost: true}, short, 3 * gib, "next time try --mem 3GiB"},
		{evidence{status: 137, claim: 20 * gib, peak: 20 * gib, kernelKilled: true, onHost: true}, short, 23 * gib, "nearly all of the host's memory"},

		{evidence{status: 137, claim: 4 * gib, peak: 15 * gib, over: &ledger.OverClaimError{Device: gpu, Used: 15 * gib, Claim: 4 * gib, Victims: []ledger.Job{other}}},
			over, 17 * gib, `promised to job abc "big.py" of user 61001; ask for --mem 17GiB or more | sampled peak 15.0 GiB of 4.0 GiB; next time try --mem 17GiB`},
	} {
		e := c.e
		e.asked, e.most, e.card, e.sampled = e.claim, 23*gib, cmp.Or(e.card, 24*gib), true
		v := e.judge()
		said := strings.Join(append(v.warnings, v.summary), " | ")
		if v.cause != c.cause || v.need != c.need || !strings.HasSuffix(said, c.says) || strings.Contains(said, "out of memory") != (c.cause == short) {
			t.Errorf("got %q, %d MiB, %q\nwant %q, %d MiB, %q", v.cause, v.need>>20, said, c.cause, c.need>>20, c.says)
		}
	}
}
