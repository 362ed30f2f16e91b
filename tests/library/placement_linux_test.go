package library

import (
	"encoding/json"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

// The real CUDA back end on the simulated driver, with another process as neighbour.
func TestPlacementBesideAHog(t *testing.T) {
	sim, dir := testenv.CUDASim(t), t.TempDir()
	if !testenv.InChild(t, "LD_LIBRARY_PATH="+sim, "CUDASIM_DEVICES=8GiB,8GiB", "CUDASIM_STATE="+dir,
		"CUDASIM_REPORT="+filepath.Join(dir, "report-%p.json"), "CUDA_VISIBLE_DEVICES=0,1") {
		return
	}
	c := berth.DefaultConfig()
	c.LedgerDir, c.Retries = dir, 0
	m, err := berth.New(c)
	r := &rig{t: t, m: m}
	r.ok(err)

	free := func(index int) berth.Size {
		memory, err := r.handle(berth.CUDA(index)).Memory()
		r.ok(err)
		return memory.Free
	}
	hog := func(index int) (stop func()) {
		cmd := exec.CommandContext(t.Context(), filepath.Join(sim, "hog"), "6GiB", "3600")
		cmd.Env = append(os.Environ(), "CUDA_VISIBLE_DEVICES="+strconv.Itoa(index))
		r.ok(cmd.Start())
		stop = sync.OnceFunc(func() {
			_ = cmd.Process.Kill()
			_ = cmd.Wait()
		})
		t.Cleanup(stop)
		testenv.Eventually(t, "the hog to take its memory", func() bool { return free(index) < 2*berth.GiB })
		return stop
	}
	x, err := newMarked(r.handle(berth.CPU()), 3<<20, rand.New(rand.NewPCG(1, 1)))
	r.ok(err)
	request := berth.Request{Bytes: 4 * berth.GiB}
	lands := func(want berth.Device) func(berth.Device, error) {
		return func(got berth.Device, err error) {
			t.Helper()
			if err = errors.Join(err, x.verify()); err != nil || got != want || x.Device() != want {
				t.Fatalf("went to %v (%v), want %v", got, err, want)
			}
		}
	}

	stopFirst := hog(0)
	lands(berth.CUDA(1))(m.Place(t.Context(), x, request))

	hog(1)
	stopFirst()
	testenv.Eventually(t, "the hog's memory to return", func() bool { return free(0) > 7*berth.GiB })
	lands(berth.CUDA(1))(m.Send(t.Context(), x, berth.Request{}))
	lands(berth.CUDA(0))(m.Send(t.Context(), x, request))

	hog(0)
	_, err = m.Send(t.Context(), x, berth.Request{Bytes: request.Bytes, RequireGPU: true})
	if oom, ok := errors.AsType[*berth.OutOfMemoryError](err); !ok || oom.Others < 5*berth.GiB {
		t.Errorf("got %v, want an error that counts the hog", err)
	}
	lands(berth.CPU())(m.Send(t.Context(), x, request))

	r.ok(errors.Join(x.Free(), m.Close()))
	var report struct {
		Count      *int `json:"violation_count"`
		Violations []any
	}
	data, err := os.ReadFile(strings.Replace(os.Getenv("CUDASIM_REPORT"), "%p", strconv.Itoa(os.Getpid()), 1))
	r.ok(errors.Join(err, json.Unmarshal(data, &report)))
	if report.Count == nil || *report.Count != 0 {
		t.Errorf("the driver reports %v", report.Violations)
	}
}
