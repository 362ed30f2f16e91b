package cuda

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/testenv"
)

const (
	mib = 1 << 20
	gib = 1 << 30
)

// simulate reruns the test in a process of its own on cudasim, with a 24 GiB and an
// 8 GiB card unless env says otherwise, and reports whether this is that process.
// There the test fails if it breaks a rule of the driver.
func simulate(t *testing.T, env ...string) bool {
	t.Helper()
	const inChild = "BERTH_TEST_SIMULATED"
	if os.Getenv(inChild) != "" {
		t.Cleanup(func() {
			if r := readReport(t); len(r.Violations) > 0 {
				t.Errorf("violations: %q", r.Violations)
			}
		})
		return true
	}
	t.Parallel()
	return testenv.InChild(t, append([]string{
		inChild + "=1",
		"LD_LIBRARY_PATH=" + testenv.CUDASim(t),
		"CUDASIM_DEVICES=24GiB,8GiB",
		"CUDASIM_STATE=" + t.TempDir(),
		"CUDASIM_REPORT=" + filepath.Join(t.TempDir(), "%p.json"),
	}, env...)...)
}

func TestMain(m *testing.M) {
	if os.Getenv("BERTH_TEST_SIMULATED") == "" && os.Getenv(hardwareVariable) == "" {
		for _, name := range []string{"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDASIM_QUIRKS", "CUDASIM_FAIL", "CUDASIM_CONTEXT", containerVariable} {
			_ = os.Unsetenv(name)
		}
	}
	m.Run()
}

type report struct {
	Calls        map[string]int
	Live         map[string]int64
	Injected     int
	NVMLSessions int `json:"nvml_sessions"`
	Violations   []string
}

func readReport(t *testing.T) (r report) {
	t.Helper()
	data, err := os.ReadFile(strings.ReplaceAll(os.Getenv("CUDASIM_REPORT"), "%p", strconv.Itoa(os.Getpid())))
	check(t, err)
	check(t, json.Unmarshal(data, &r))
	return r
}

func checkNoLeak(t *testing.T) {
	t.Helper()
	for what, n := range readReport(t).Live {
		if n != 0 {
			t.Errorf("leaked %d %s", n, what)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func devices(t *testing.T) []driver.Device {
	t.Helper()
	all, err := shownDevices()
	check(t, err)
	return all
}

// shownDevices returns the cards that CUDA shows, in its order.
func shownDevices() ([]driver.Device, error) {
	cards, err := Cards()
	cards = slices.DeleteFunc(cards, func(d driver.Device) bool { return !d.(*device).isShown() })
	slices.SortFunc(cards, func(a, b driver.Device) int { return a.Info().Index - b.Info().Index })
	return cards, err
}

func open(t *testing.T, d driver.Device) driver.Context {
	t.Helper()
	ctx, err := d.Open()
	check(t, err)
	t.Cleanup(func() { _ = ctx.Close() })
	return ctx
}
