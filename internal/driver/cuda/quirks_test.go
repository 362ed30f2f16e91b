package cuda

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/testenv"
)

func TestResidentsAreNoJobs(t *testing.T) {
	for _, quirks := range []string{"desktop,mps", "desktop,mps,hostpids"} {
		t.Run(quirks, func(t *testing.T) {
			if !simulate(t, "CUDASIM_DEVICES=24GiB", "CUDASIM_QUIRKS="+quirks) {
				return
			}
			d := devices(t)[0]
			open(t, d)
			all := testenv.Must(d.(driver.Watcher).Processes())
			jobs := slices.DeleteFunc(slices.Clone(all), func(p driver.Process) bool { return !p.IsJob() })
			if len(all) != 5 || len(jobs) != 1 || jobs[0].Bytes != 400*mib {
				t.Errorf("the jobs are %+v of %+v", jobs, all)
			}
		})
	}
}

func TestExclusiveMode(t *testing.T) {
	for _, fail := range []string{"", "nvmlInit:1+:UNKNOWN"} {
		t.Run(fail, func(t *testing.T) {
			if simulate(t, "CUDASIM_QUIRKS=exclusive", "CUDASIM_FAIL="+fail) && !devices(t)[0].Info().Exclusive {
				t.Error("it is not noticed")
			}
		})
	}
}

func TestGrowthStopsAtFreeMemoryWhereTheDriverWouldNotRefuse(t *testing.T) {
	for _, quirk := range []string{"unified", "wsl"} {
		t.Run(quirk, func(t *testing.T) {
			if !simulate(t, "CUDASIM_DEVICES=16GiB", "CUDASIM_QUIRKS="+quirk) {
				return
			}
			d := devices(t)[0]
			ctx := open(t, d)
			total, _, err := d.Memory()
			check(t, err)
			step := total / 64 &^ (2*mib - 1)
			var held int64
			for i := 0; err == nil && held <= total; i++ {
				if i%2 == 0 {
					_, err = ctx.Alloc(step)
				} else {
					_, err = ctx.(driver.Mapper).NewPage(step)
				}
				held = readReport(t).Live["device_bytes"]
			}
			if !errors.Is(err, driver.ErrOutOfMemory) || held == 0 || held > total {
				t.Fatalf("it took %d of %d, then: %v", held, total, err)
			}
			check(t, ctx.Close())
			_, err = open(t, d).Alloc(step)
			check(t, err)
		})
	}
}

func TestNotReadyForGoodMeansNoRoom(t *testing.T) {
	if !simulate(t, "CUDASIM_FAIL=cuMemSetAccess:1+:NOT_READY") {
		return
	}
	m := open(t, devices(t)[0]).(driver.Mapper)
	err := m.Map(testenv.Must(m.Reserve(2*mib)), []driver.Page{testenv.Must(m.NewPage(2 * mib))})
	if !errors.Is(err, driver.ErrOutOfMemory) || !strings.Contains(err.Error(), "cuMemSetAccess: CUDA_ERROR_NOT_READY") {
		t.Errorf("got %v", err)
	}
}

func TestOldDriversShowOneSlice(t *testing.T) {
	for visible, want := range map[string]string{
		"NOTHING=":                           "MIG-a1 0 alone, MIG-a2 1 alone child, GPU-a3 2 child",
		"CUDA_VISIBLE_DEVICES=MIG-a2,MIG-a1": "MIG-a1 1 alone child, MIG-a2 0 alone, GPU-a3 -1",
		"CUDA_VISIBLE_DEVICES=GPU-a3":        "MIG-a1 -1 alone, MIG-a2 -1 alone, GPU-a3 0",
	} {
		t.Run(visible, func(t *testing.T) {
			if !simulate(t, "CUDASIM_DEVICES=80GiB:40GiB+20GiB,1GiB", "CUDASIM_QUIRKS=oldmig", "CUDA_DEVICE_ORDER=PCI_BUS_ID", visible) {
				return
			}
			var rows []string
			for _, d := range testenv.Must(Cards()) {
				info := d.Info()
				row := fmt.Sprint(info.UUID[:6], " ", info.Index)
				if info.Alone {
					row += " alone"
				}
				if info.ChildOnly {
					row += " child"
				}
				rows = append(rows, row)
			}
			if got := strings.Join(rows, ", "); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		})
	}
}

func TestReadingsConnectAgain(t *testing.T) {
	if !simulate(t, "CUDASIM_DEVICES=80GiB:40GiB+20GiB,1GiB") {
		return
	}
	for i, d := range devices(t) {
		d.(driver.Disconnecter).Disconnect()
		if n := readReport(t).NVMLSessions; n != 0 {
			t.Errorf("%d sessions are open after Disconnect", n)
		}
		total, _, err := d.Memory()
		if want := []int64{gib, 20 * gib, 40 * gib}[i]; total != want || err != nil {
			t.Errorf("device %d has %d bytes, %v; want %d", i, total, err, want)
		}
	}
}
