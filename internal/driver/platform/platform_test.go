package platform

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/testenv"
)

func TestOf(t *testing.T) {
	gpu := virtual.New(0, 1<<30)
	s := Of(gpu)
	for range 2 {
		found, err := Devices(s, driver.CUDA)
		if err != nil || len(found) != 1 || found[0] != gpu {
			t.Fatalf("got %v, %v", found, err)
		}
		found[0] = nil // the caller's to change
	}
	if cpu, err := Devices(s, driver.CPU); err != nil || cpu[0].Info().Kind != driver.CPU {
		t.Errorf("got %v, %v", cpu, err)
	}
	for _, k := range []driver.Kind{driver.MPS, "xpu"} {
		if _, err := Devices(s, k); !errors.Is(err, driver.ErrAbsent) || !strings.Contains(err.Error(), string(k)) {
			t.Errorf("%s: %v", k, err)
		}
	}
}

func TestDriversLoadWhenAskedFor(t *testing.T) {
	if !testenv.InChild(t, "LD_LIBRARY_PATH="+testenv.CUDASim(t), "CUDASIM_DEVICES=1GiB", "CUDA_VISIBLE_DEVICES=0",
		"CUDASIM_REPORT="+filepath.Join(t.TempDir(), "report")) {
		return
	}
	for _, k := range []driver.Kind{driver.CPU, driver.CUDA} {
		if found, err := Devices(Real(), k); len(found) != 1 {
			t.Fatalf("%s: %v, %v", k, found, err)
		}
		if _, err := os.Stat(os.Getenv("CUDASIM_REPORT")); (err == nil) != (k == driver.CUDA) {
			t.Errorf("the driver's report after asking for %s: %v", k, err)
		}
	}
}

func TestStaticBuildLeavesDriversOut(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "-tags=berth_static", ".", "../../doctor").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for _, name := range []string{"ebitengine/purego", "driver/cuda", "driver/metal"} {
		if strings.Contains(string(out), name) {
			t.Errorf("it links %s", name)
		}
	}
}
