package library

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"reflect"
	"regexp"
	"runtime"
	"slices"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/testenv"
)

func TestZeroMeansTheDefaultInAWrittenConfig(t *testing.T) {
	t.Setenv(ledger.EnvDir, t.TempDir())
	want := berth.DefaultConfig()
	want.Spill = true
	m := testenv.Must(berth.New(berth.Config{Spill: true}))
	defer m.Close()
	if got := m.Config(); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}

	want.Headroom, want.Retries = 0, 0
	is(t, m.SetConfig(want), nil)
	if got := m.Config(); got.Headroom != 0 || got.Retries != 0 {
		t.Errorf("zeros in DefaultConfig's result became %+v", got)
	}

	r := newRig(t, berth.GiB)
	dir := r.m.Config().LedgerDir
	r.ok(r.m.SetConfig(berth.Config{Retries: 3}))
	if got := r.m.Config(); got.Retries != 3 || got.Headroom != 0.1 || got.LedgerDir != dir {
		t.Errorf("SetConfig gave %+v", got)
	}
}

func TestSelectPassesOverAFullOrClaimedGPU(t *testing.T) {
	r := newRig(t, 100*berth.MiB, 100*berth.MiB, 400*berth.MiB)
	selects := func(want berth.Device) {
		t.Helper()
		if got := r.m.Select(); got != want {
			t.Fatalf("selected %s; want %s", got, want)
		}
	}
	selects(berth.CUDA(0))
	vacate := r.Occupy(berth.CUDA(0), 100*berth.MiB)
	selects(berth.CUDA(1))
	if d := testenv.Must(r.m.Ensure("cuda")); d != berth.CUDA(1) || r.m.Current() != d {
		t.Errorf("a bare cuda is %s, and the current device %s", d, r.m.Current())
	}

	neighbour := testenv.Must(berth.New(r.Config()))
	defer neighbour.Close()
	testenv.Must(neighbour.TryAcquire(berth.LeaseRequest{Bytes: 90 * berth.MiB, Among: []berth.Device{berth.CUDA(1)}}))
	selects(berth.CUDA(2))
	r.Occupy(berth.CUDA(2), 200*berth.MiB)
	selects(berth.CUDA(2)) // none is mostly empty, and this has the most

	s := r.scope(berth.CUDA(2))
	r.bytes(s, 40*berth.MiB)
	vacate()
	selects(berth.CUDA(2)) // it stays with its tensors
	r.bytes(s, 120*berth.MiB)
	selects(berth.CUDA(0)) // until they fill the GPU
	if d := r.m.Current(); d != berth.CUDA(1) {
		t.Errorf("the current device became %s", d)
	}
}

func TestTheCPUIsNoAnswerForMoreThanItHas(t *testing.T) {
	for _, gpus := range [][]berth.Size{nil, {berth.GiB}} {
		r := newRig(t, gpus...)
		r.configure(func(c *berth.Config) { c.Retries = 0 })
		request := berth.Request{Bytes: 2 * testenv.Must(r.handle(berth.CPU()).Memory()).Total}
		x := r.floats(r.scope(berth.CPU()), 1)
		for _, err := range []error{second(r.m.FindDevice(t.Context(), request)), second(r.m.Place(t.Context(), x, request)), second(r.m.Send(t.Context(), x, request))} {
			r.fails(err, berth.ErrOutOfMemory, "cpu is out of memory")
		}
	}
}

func TestUntouchedHostTensorsCannotPassFreeMemory(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("macOS swaps to make room")
	}
	r := newRig(t)
	s := r.scope(berth.CPU())
	free := testenv.Must(s.Handle().Memory()).Free
	r.bytes(s, free/10*6)
	is(t, second(s.Empty(berth.Uint8, int(free/10*6))), berth.ErrOutOfMemory)
}

func TestLogMemoryCoversTheDevicesInUse(t *testing.T) {
	r := newRig(t, berth.GiB, berth.GiB, berth.GiB)
	var logged bytes.Buffer
	r.configure(func(c *berth.Config) { c.Logger = slog.New(slog.NewTextHandler(&logged, nil)) })
	r.floats(r.scope(berth.CPU()), 1)
	r.floats(r.scope(berth.CUDA(2)), 1)
	r.m.LogMemory("now")
	got := regexp.MustCompile(`device=\S+`).FindAllString(logged.String(), -1)
	if want := []string{"device=cuda:2", "device=cpu"}; !slices.Equal(got, want) {
		t.Errorf("got %q; want %q", got, want)
	}
}

func TestOnlyTheJobsGPUsAreTaken(t *testing.T) {
	if !testenv.InChild(t, "LD_LIBRARY_PATH="+testenv.CUDASim(t), "CUDASIM_DEVICES=1GiB,1GiB", "CUDASIM_STATE="+t.TempDir(),
		"SLURM_JOB_ID=7", "CUDA_DEVICE_ORDER=PCI_BUS_ID", "SLURM_CPUS_ON_NODE=1", "SLURM_JOB_GPUS=1", "SLURM_GPUS_ON_NODE=1") {
		return
	}
	m := testenv.Must(berth.New(berth.Config{LedgerDir: t.TempDir()}))
	defer m.Close()
	if d := m.Select(); d != berth.CUDA(1) || testenv.Must(m.Ensure("cuda")) != d {
		t.Errorf("selected %s out of %v", d, m.Devices())
	}
	is(t, second(m.Handle(berth.CUDA(0))), berth.ErrUnavailable)
}

func TestNamesOfDevices(t *testing.T) {
	r := newRig(t, berth.GiB, berth.GiB)
	for name, want := range map[string]berth.Device{"": berth.CUDA(0), " Auto\n": berth.CUDA(0), "1": berth.CUDA(1), "cpu": berth.CPU()} {
		s := testenv.Must(r.m.NewScope(name))
		if got := s.Handle().Device(); got != want {
			t.Errorf("%q is %s; want %s", name, got, want)
		}
		r.ok(s.Close())
	}
	r.fails(second(r.m.NewScope("2")), berth.ErrUnavailable, "choose from")
	r.fails(second(r.m.NewScope("0,1")), nil, "write one of them")
	r.fails(second(r.m.NewScope("gpu")), nil, "unknown device")
}

func TestSettingsFromJSON(t *testing.T) {
	type settings struct {
		Device            berth.Device
		Text, Number, Nil berth.Size
	}
	got := settings{Device: berth.CPU(), Nil: 3}
	is(t, json.Unmarshal([]byte(`{"Device": "auto", "Text": "1.5 GiB", "Number": 1024, "Nil": null}`), &got), nil)
	if out := string(testenv.Must(json.Marshal(got))); out != `{"Device":"","Text":1610612736,"Number":1024,"Nil":3}` {
		t.Errorf("got %s", out)
	}
	for _, bad := range []string{`"lots"`, `"-1GiB"`, `1.5`, `true`} {
		if json.Unmarshal([]byte(bad), new(berth.Size)) == nil {
			t.Errorf("%s was accepted", bad)
		}
	}
}
