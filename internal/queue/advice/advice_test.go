package advice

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
		e     Evidence
		cause jobs.Cause
		need  int64
		says  string // at the end
	}{
		{Evidence{Claim: 20 * gib, Peak: 12700 * mib}, "", 0, "sampled peak 12.4 GiB of 20.0 GiB; next time try --mem 14GiB"},
		{Evidence{Claim: 20 * gib, Peak: 12700 * mib, Unseen: gib}, "", 0, "next time try --mem 15GiB"},
		{Evidence{Claim: gib, Peak: 3 * gib, PeakDevice: "cuda:1"}, "", 0, "3.0 GiB of 1.0 GiB on cuda:1; next time try --mem 3584MiB"},
		{Evidence{Peak: 100 * mib}, "", 0, "sampled peak 100.0 MiB; next time try --mem 112MiB"},
		{Evidence{Peak: 22 * gib}, "", 0, "it needs nearly all of the device, so leave out --mem"},
		{Evidence{Claim: gib}, "", 0, "no memory in use when sampled"},
		{Evidence{Claim: gib, Unknown: true}, "", 0, "no memory was seen to be its own"},
		{Evidence{Claim: 8 * gib, Peak: gib, Leftovers: true}, "", 0, "1.0 GiB of 8.0 GiB"},
		{Evidence{Claim: 8 * gib, Peak: gib, Refused: 9 * gib, Output: torch}, "", 0, "next time try --mem 1280MiB"},

		{Evidence{Status: 1, Claim: 8 * gib, Peak: 400 * mib}, exit, 0, "400.0 MiB of 8.0 GiB"},
		{Evidence{Status: 1, Peak: 400 * mib}, exit, 0, "sampled peak 400.0 MiB"},
		{Evidence{Status: 1, Claim: gib, Peak: 3 * gib}, exit, 3584 * mib, "next time try --mem 3584MiB"},
		{Evidence{Status: 1, Claim: 8 * gib, Intruders: taker}, exit, 0, `job abc "big.py" of user 61001 (11.0 GiB past its own claim) | no memory in use when sampled`},
		{Evidence{Status: 137, Signal: syscall.SIGKILL, Claim: gib, Peak: mib, Output: torch}, jobs.CauseSignal, 0, "of 1.0 GiB"},
		{Evidence{Status: 1, Claim: gib, Peak: mib, KernelKilled: true}, exit, 0, "of 1.0 GiB"},
		{Evidence{Status: 1, Claim: gib, Peak: mib, Output: torch, Stopped: jobs.CauseTimeLimit}, jobs.CauseTimeLimit, 0, "of 1.0 GiB"},
		{Evidence{Status: 1, Claim: gib, Peak: mib, Refused: 2 * gib, Output: []byte("KeyError: 'x'")}, exit, 0, "of 1.0 GiB"},

		{Evidence{Status: 1, Claim: 8 * gib, Peak: 400 * mib, Output: torch}, short, 12 * gib, "next time try --mem 12GiB"},
		{Evidence{Status: 1, Claim: 4 * gib, Peak: gib, Output: torch, Auto: true, Again: true}, short, 9 * gib, "next time try --mem 9GiB"},
		{Evidence{Status: 1, Claim: gib, Peak: gib, Refused: 10 * gib}, short, 11 * gib, "next time try --mem 11GiB"},
		{Evidence{Status: 1, Claim: 20 * gib, Peak: 20 * gib, Output: torch}, short, 0, "so leave out --mem"},
		{Evidence{Status: 1, Peak: 7 * gib, Card: 8 * gib, Output: torch}, short, 12 * gib, "a larger one | sampled peak 7.0 GiB; next time try --mem 12GiB"},
		{Evidence{Status: 1, Peak: 23 * gib, Output: torch}, short, 0, "or to use less | sampled peak 23.0 GiB"},
		{Evidence{Status: 1, Claim: 8 * gib, Peak: gib, Output: torch, Intruders: taker}, short, 8 * gib, "past its own claim) | sampled peak 1.0 GiB of 8.0 GiB"},
		{Evidence{Status: 137, Claim: 8 * gib, Peak: gib, KernelKilled: true}, short, 8 * gib, "with --ram | sampled peak 1.0 GiB of 8.0 GiB"},
		{Evidence{Status: 137, Claim: 2 * gib, Peak: 2 * gib, KernelKilled: true, OnHost: true}, short, 3 * gib, "next time try --mem 3GiB"},
		{Evidence{Status: 137, Claim: 20 * gib, Peak: 20 * gib, KernelKilled: true, OnHost: true}, short, 23 * gib, "nearly all of the host's memory"},

		{Evidence{Status: 137, Claim: 4 * gib, Peak: 15 * gib, Over: &ledger.OverClaimError{Device: gpu, Used: 15 * gib, Claim: 4 * gib, Victims: []ledger.Job{other}}},
			over, 17 * gib, `promised to job abc "big.py" of user 61001; ask for --mem 17GiB or more | sampled peak 15.0 GiB of 4.0 GiB; next time try --mem 17GiB`},
	} {
		e := c.e
		e.Asked, e.Most, e.Card, e.Sampled = e.Claim, 23*gib, cmp.Or(e.Card, 24*gib), true
		v := e.Judge()
		said := strings.Join(append(v.Warnings, v.Summary), " | ")
		if v.Cause != c.cause || v.Need != c.need || !strings.HasSuffix(said, c.says) || strings.Contains(said, "out of memory") != (c.cause == short) {
			t.Errorf("got %q, %d MiB, %q\nwant %q, %d MiB, %q", v.Cause, v.Need>>20, said, c.cause, c.need>>20, c.says)
		}
	}
}
