package cuda

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
	"github.com/berth/berth/internal/testenv"
)

// The simulator's cards have UUIDs that start with a0, a1 and so on in PCI order,
// and its fastest-first order is the reverse.
func TestWhichCardIsWhich(t *testing.T) {
	const visible, byBus = "CUDA_VISIBLE_DEVICES=", "CUDA_DEVICE_ORDER=PCI_BUS_ID"
	for name, c := range map[string]struct {
		env  []string
		want string // for each card in NVML's order: UUID, GiB, index, Number, BusNumber
	}{
		"all":           {nil, "GPU-a0 1 2 2 0, GPU-a1 2 1 1 1, GPU-a2 3 0 0 2"},
		"by bus":        {[]string{byBus}, "GPU-a0 1 0 0 0, GPU-a1 2 1 1 1, GPU-a2 3 2 2 2"},
		"reordered":     {[]string{visible + "2,0"}, "GPU-a0 1 0 2 0, GPU-a1 2 -1 -1 1, GPU-a2 3 1 0 2"},
		"bad entry":     {[]string{visible + "1,x,0"}, "GPU-a0 1 -1 -1 0, GPU-a1 2 0 1 1, GPU-a2 3 -1 -1 2"},
		"loose numbers": {[]string{visible + "1gpu2, 2"}, "GPU-a0 1 1 2 0, GPU-a1 2 0 1 1, GPU-a2 3 -1 -1 2"},
		"one UUID":      {[]string{visible + "GPU-a078e756-c534-a312-81f0-5fce3dac1b8a"}, "GPU-a0 1 0 -1 0, GPU-a1 2 -1 -1 1, GPU-a2 3 -1 -1 2"},
		"UUIDs by bus":  {[]string{visible + "GPU-a2,GPU-a1", byBus}, "GPU-a0 1 -1 0 0, GPU-a1 2 1 1 1, GPU-a2 3 0 2 2"},
		"only card":     {[]string{visible + "GPU-a0", "CUDASIM_DEVICES=1GiB"}, "GPU-a0 1 0 0 0"},
		"none":          {[]string{visible}, "GPU-a0 1 -1 -1 0, GPU-a1 2 -1 -1 1, GPU-a2 3 -1 -1 2"},
		"slices":        {[]string{visible + "MIG-a2", "CUDASIM_DEVICES=80GiB:40GiB+20GiB,1GiB"}, "MIG-a1 40 -1 -1 -1, MIG-a2 20 0 -1 -1, GPU-a3 1 -1 -1 -1"},
		"old NVML":      {[]string{"CUDASIM_FAIL=nvmlDeviceGetMemoryInfo_v2:1+:FUNCTION_NOT_FOUND"}, "GPU-a0 1 2 2 0, GPU-a1 2 1 1 1, GPU-a2 3 0 0 2"},
		"old CUDA":      {[]string{"CUDASIM_FAIL=cuDeviceGetUuid_v2:1+:NOT_FOUND"}, "GPU-a0 1 2 2 0, GPU-a1 2 1 1 1, GPU-a2 3 0 0 2"},
		"no NVML":       {[]string{"CUDASIM_FAIL=nvmlInit:1+:UNKNOWN"}, "GPU-a2 2 0 0 2, GPU-a1 1 1 1 1, GPU-a0 0 2 2 0"},
		"denied card":   {[]string{visible + "0,1", "CUDASIM_FAIL=nvmlDeviceGetHandleByIndex:1:NO_PERMISSION"}, "GPU-a1 2 1 1 -1, GPU-a2 3 0 0 -1"},
	} {
		t.Run(name, func(t *testing.T) {
			if !simulate(t, append([]string{"CUDASIM_DEVICES=1GiB,2GiB,3GiB"}, c.env...)...) {
				return
			}
			cards, _ := Cards()
			visible, _ := shownDevices()
			var rows []string
			for _, d := range cards {
				info, at := d.Info(), d.(driver.Locator).Locate()
				total, _, err := d.Memory()
				check(t, err)
				if _, err = d.(driver.Watcher).Processes(); name != "no NVML" {
					check(t, err)
				}
				d.(driver.Sensor).Sense()
				rows = append(rows, fmt.Sprint(info.UUID[:6], " ", total/gib, info.Index, at.Number, at.BusNumber))
				if info.Index != slices.Index(visible, d) || !info.Simulated || (at.Parent != "") != strings.HasPrefix(info.UUID, "MIG-") {
					t.Errorf("wrong description: %+v at %+v", info, at)
				}
				if info.Index < 0 {
					if _, err := d.Open(); err == nil {
						t.Error("a hidden card opened")
					}
				}
			}
			if got := strings.Join(rows, ", "); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
			if n := readReport(t).Calls["cuDevicePrimaryCtxRetain"]; n != 0 && name != "no NVML" {
				t.Errorf("looking created %d contexts", n)
			}
		})
	}
}

func TestWhyThereIsNoDevice(t *testing.T) {
	for _, c := range []struct {
		env, want string
		normal    bool
	}{
		{"CUDASIM_DEVICES=", "finds no card", true},
		{"CUDA_VISIBLE_DEVICES=", "set and empty", true},
		{"CUDA_VISIBLE_DEVICES=5", `"5" does not start with a card`, true},
		{"CUDA_VISIBLE_DEVICES=0,0", "name each card once", true},
		{"CUDASIM_FAIL=cuInit:1:SYSTEM_DRIVER_MISMATCH", "reboot after a driver upgrade", false},
		{"CUDASIM_QUIRKS=nouvm", "although NVML lists 2 cards", false},
		{"CUDASIM_QUIRKS=nouvm CUDA_VISIBLE_DEVICES=1", "although NVML lists", false},
		{"CUDASIM_QUIRKS=nouvm CUDA_VISIBLE_DEVICES=GPU-a1", "although NVML lists", false},
		{"CUDASIM_QUIRKS=nouvm CUDA_VISIBLE_DEVICES=2", "does not start with a card", true},
		{"CUDASIM_QUIRKS=nomodule", "kernel module is not loaded", false},
		{"CUDASIM_QUIRKS=nomodule CUDA_VISIBLE_DEVICES=0", "kernel module is not loaded", false},
		{"CUDASIM_QUIRKS=nomodule CUDA_VISIBLE_DEVICES=-1", "hides every card", true},
		{"CUDASIM_QUIRKS=nomodule NVIDIA_VISIBLE_DEVICES=void", "given no GPU", true},
		{"CUDASIM_FAIL=cuInit:1:NO_DEVICE,nvmlInit:1:LIB_RM_VERSION_MISMATCH", "reboot after a driver upgrade", false},
		{"CUDASIM_FAIL=cuInit:1:NO_DEVICE,nvmlDeviceGetHandleByIndex:1+:GPU_IS_LOST", "Lost", false},
		{"CUDASIM_FAIL=cuInit:1:NO_DEVICE,nvmlDeviceGetHandleByIndex:1+:NO_PERMISSION", "finds no card", true},
		{"CUDASIM_FAIL=cuInit:1:STUB_LIBRARY", "toolkit's stub", false},
		{"CUDASIM_FAIL=cuDeviceGetName:2:UNKNOWN", "cannot describe cuda:1", false},
	} {
		t.Run(c.env, func(t *testing.T) {
			if !simulate(t, strings.Fields(c.env)...) {
				return
			}
			all, err := shownDevices()
			if len(all) > 0 || !strings.Contains(fmt.Sprint(err), c.want) || errors.Is(err, driver.ErrAbsent) != c.normal {
				t.Errorf("got %d devices and %v; want %q, normal: %v", len(all), err, c.want, c.normal)
			}
		})
	}
}

func TestMemoryAndProcesses(t *testing.T) {
	const reserved, used = 384 * mib, 400*mib + gib
	pid := os.Getpid()
	for quirk, want := range map[string][]driver.Process{
		"none":     {{PID: pid, Bytes: used}},
		"wddm":     {{PID: pid, Bytes: -1}},
		"hostpids": {{PID: pid + 1<<22, Bytes: used}},
		"nopids":   nil,
	} {
		t.Run(quirk, func(t *testing.T) {
			if !simulate(t, "CUDASIM_QUIRKS="+quirk, "CUDASIM_DEVICES=24GiB") {
				return
			}
			d := devices(t)[0]
			_, err := open(t, d).Alloc(gib)
			check(t, err)
			total, free, err := d.Memory()
			if total != 24*gib || free != total-reserved-used || d.Info().Reserved != reserved || err != nil {
				t.Errorf("%d free of %d, %d reserved: %v", free, total, d.Info().Reserved, err)
			}
			if got, err := d.(driver.Watcher).Processes(); !slices.Equal(got, want) || err != nil {
				t.Errorf("got %v, %v; want %v", got, err, want)
			}
		})
	}
}

func TestManyProcesses(t *testing.T) {
	if !simulate(t, "CUDASIM_DEVICES=24GiB") {
		return
	}
	const n = 20 // more than the first call has room for
	d := devices(t)[0]
	for range n {
		hog := exec.Command(filepath.Join(os.Getenv("LD_LIBRARY_PATH"), "hog"), "0", "0", "3600")
		check(t, hog.Start())
		t.Cleanup(func() { _, _ = hog.Process.Kill(), hog.Wait() })
	}
	testenv.Eventually(t, "every process is listed", func() bool {
		all, err := d.(driver.Watcher).Processes()
		check(t, err)
		return len(all) == n
	})
}

func TestUnifiedMemoryIsTheHosts(t *testing.T) {
	if !simulate(t, "CUDASIM_QUIRKS=unified", "CUDASIM_DEVICES=1023GiB") {
		return
	}
	d := devices(t)[0]
	want, _, err := host.New().Memory()
	check(t, err)
	if total, _, err := d.Memory(); total != want || !d.Info().Unified || err != nil {
		t.Errorf("%+v has %d bytes, %v; want the host's %d", d.Info(), total, err, want)
	}
	if n := readReport(t).Calls["cuDevicePrimaryCtxRetain"]; n != 0 {
		t.Errorf("looking created %d contexts", n)
	}
}

func TestWithoutNVML(t *testing.T) {
	if !simulate(t, "CUDASIM_DEVICES=64GiB", "CUDASIM_FAIL=nvmlInit:1:DRIVER_NOT_LOADED,cuDevicePrimaryCtxRetain:2:OUT_OF_MEMORY") {
		return
	}
	d := devices(t)[0]
	const usable = 64*gib - 512*mib
	for _, want := range []int64{usable - 400*mib, 0} { // the second time there is no room for a context
		if total, free, err := d.Memory(); total != usable || free != want || err != nil {
			t.Errorf("%d free of %d, %v; want %d", free, total, err, want)
		}
	}
	checkNoLeak(t)
	if _, err := d.(driver.Watcher).Processes(); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Processes: %v", err)
	}
	if s := Describe(); s.NVML == nil || s.CUDAVersion == "" || !strings.HasPrefix(d.Info().UUID, "GPU-a0") {
		t.Errorf("got %+v and %+v", s, d.Info())
	}
}

func TestLostCardIsAnErrorAndOpensNoContext(t *testing.T) {
	if !simulate(t, "CUDASIM_FAIL=nvmlDeviceGetMemoryInfo:1+:GPU_IS_LOST") {
		return
	}
	if _, _, err := devices(t)[0].Memory(); !strings.Contains(fmt.Sprint(err), "Lost") {
		t.Errorf("got %v", err)
	}
	if n := readReport(t).Calls["cuDevicePrimaryCtxRetain"]; n != 0 {
		t.Errorf("looking created %d contexts", n)
	}
}

func TestGauges(t *testing.T) {
	for name, c := range map[string]struct {
		env  string
		want driver.Readings
	}{
		"all":      {"CUDASIM_FAIL=", driver.Readings{Load: 0, Celsius: 33, Watts: 60, WattsLimit: 350}},
		"old heat": {"CUDASIM_FAIL=nvmlDeviceGetTemperatureV:1+:FUNCTION_NOT_FOUND", driver.Readings{Load: 0, Celsius: 33, Watts: 60, WattsLimit: 350}},
		"no power": {"CUDASIM_FAIL=nvmlDeviceGetPowerUsage:1+:NOT_SUPPORTED", driver.Readings{Load: 0, Celsius: 33, Watts: -1, WattsLimit: 350}},
		"slice":    {"CUDASIM_DEVICES=80GiB:20GiB", driver.Readings{Load: -1, Celsius: 33, Watts: 60, WattsLimit: 350}},
	} {
		t.Run(name, func(t *testing.T) {
			if !simulate(t, "CUDASIM_DEVICES=24GiB", c.env) {
				return
			}
			if got := devices(t)[0].(driver.Sensor).Sense(); got != c.want {
				t.Errorf("got %+v; want %+v", got, c.want)
			}
		})
	}
}

func TestNCCLVersion(t *testing.T) {
	for code, want := range map[int32]string{2804: "2.8.4", 20906: "2.9.6", 23203: "2.32.3"} {
		if got := ncclVersion(code); got != want {
			t.Errorf("%d is %s; want %s", code, got, want)
		}
	}
}
