package berthprom_test

import (
	"errors"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/berth/berth"
	"github.com/berth/berth/berthprom"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/testenv"
)

// scrape returns each value by its metric's name and device.
func scrape(registry prometheus.Gatherer) map[string]float64 {
	values := map[string]float64{}
	for _, family := range testenv.Must(registry.Gather()) {
		for _, m := range family.GetMetric() {
			values[family.GetName()+" "+m.GetLabel()[0].GetValue()] += m.GetGauge().GetValue() + m.GetCounter().GetValue()
			for _, label := range m.GetLabel() {
				if label.GetName() == "simulated" && label.GetValue() == "true" {
					values["berth_simulated devices"]++
				}
			}
		}
	}
	return values
}

func TestCollector(t *testing.T) {
	const mib = 1 << 20
	machine := berthtest.New(t, 100*berth.MiB, 200*berth.MiB)
	machine.Occupy(berth.CUDA(1), 50*berth.MiB)
	m := machine.Manager()
	h := testenv.Must(m.Handle(berth.CUDA(0)))
	s := berth.NewScope(h)
	testenv.Must(s.Empty(berth.Uint8, 4*mib))
	if err := errors.Join(testenv.Must(s.Empty(berth.Uint8, 2*mib)).Free(), h.SetLimit(64*berth.MiB)); err != nil {
		t.Fatal(err)
	}
	if _, err := s.Empty(berth.Uint8, 80*mib); err == nil {
		t.Fatal("the limit did not hold")
	}

	collector, registry := berthprom.NewCollector(m), prometheus.NewPedanticRegistry()
	registry.MustRegister(collector)
	got := scrape(registry)
	for key, want := range map[string]float64{
		"live_bytes cuda:0": 4 * mib, "live_peak_bytes cuda:0": 6 * mib, "tensors cuda:0": 1,
		"reserved_bytes cuda:0": float64(h.Stats().Reserved), "limit_bytes cuda:0": 64 * mib,
		"allocations_total cuda:0": 2, "out_of_memory_total cuda:0": 1, "leaks_total cuda:0": 0,
		"device_total_bytes cuda:1": 200 * mib, "device_free_bytes cuda:1": 150 * mib, "device_available_bytes cuda:1": 130 * mib,
		"driver_calls_total cuda:1": 0, "live_bytes cpu": 0, "device_info cpu": 1, "simulated devices": 2,
	} {
		if value, ok := got["berth_"+key]; !ok || value != want {
			t.Errorf("%s is %v (present: %v), want %v", key, value, ok, want)
		}
	}
	if _, ok := got["berth_limit_bytes cuda:1"]; ok {
		t.Error("a device without a limit reports one")
	}
	if problems := testenv.Must(testutil.CollectAndLint(collector)); len(problems) > 0 {
		t.Errorf("lint: %v", problems)
	}

	if err := errors.Join(s.Close(), m.Close()); err != nil {
		t.Fatal(err)
	}
	if got := scrape(registry); len(got) > 0 {
		t.Errorf("a closed Manager reports %v", got)
	}
}

// The list of devices only limits what is chosen; memory can be on any.
func TestUnlistedDeviceIsReported(t *testing.T) {
	m := berthtest.New(t, berth.GiB, berth.GiB).Manager()
	c := m.Config()
	c.Devices = []berth.Device{berth.CUDA(1)}
	if err := m.SetConfig(c); err != nil {
		t.Fatal(err)
	}
	s := berth.NewScope(testenv.Must(m.Handle(berth.CUDA(0))))
	defer s.Close()
	testenv.Must(s.Empty(berth.Uint8, 512))
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(berthprom.NewCollector(m))
	if got := scrape(registry)["berth_live_bytes cuda:0"]; got != 512 {
		t.Errorf("got %v bytes, want 512", got)
	}
}

func TestTwoManagersInOneRegistry(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	for _, name := range []string{"a", "b"} {
		prometheus.WrapRegistererWith(prometheus.Labels{"manager": name}, registry).
			MustRegister(berthprom.NewCollector(berthtest.New(t).Manager()))
	}
	if got := scrape(registry)["berth_device_info cpu"]; got != 2 {
		t.Errorf("%v Managers report, want 2", got)
	}
}

// A SLURM job's GPUs need not begin at cuda:0, where the site leaves all of them visible.
func TestCollectorFindsAJobsGPUs(t *testing.T) {
	c := berthtest.New(t, berth.GiB, berth.GiB).Config()
	job := allotment.Read(allotment.Host([]string{"SLURM_JOB_ID=1", "SLURM_CPUS_ON_NODE=1", "SLURM_JOB_GPUS=1", "SLURM_GPUS_ON_NODE=1"}))
	c.Platform = platform.InJob(c.Platform, job)
	m := testenv.Must(berth.New(c))
	defer m.Close()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(berthprom.NewCollector(m))
	got := scrape(registry)
	if got["berth_device_info cuda:1"] != 1 || got["berth_device_info cuda:0"] != 0 {
		t.Errorf("want cuda:1 and not cuda:0 in %v", got)
	}
}
