package platform

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/testenv"
)

// An altered is a virtual GPU with another description.
type altered struct {
	driver.Device
	info driver.Info
}

func (a altered) Info() driver.Info { return a.info }

func gpu(index int, alter func(*driver.Info)) driver.Device {
	d := virtual.New(index, 1<<30)
	info := d.Info()
	info.UUID = "GPU-a" + string(rune('0'+index)) + "000000-1111-2222-3333-444444444444"
	if alter != nil {
		alter(&info)
	}
	return altered{d, info}
}

func threeGPUs() *Set { return Of(gpu(0, nil), gpu(1, nil), gpu(2, nil)) }

func TestPick(t *testing.T) {
	for typed, want := range map[string]string{
		"1":                                    "cuda:1",
		" CUDA:1\r\n":                          "cuda:1",
		"2,0-1":                                "cuda:2, cuda:0, cuda:1",
		"cuda:1-2 cpu":                         "cuda:1, cuda:2, cpu",
		"cuda":                                 "cuda:0, cuda:1, cuda:2",
		"cpu:0":                                "cpu",
		"gpu-A2":                               "cuda:2",
		"a1000000-1111-2222-3333-444444444444": "cuda:1",
		"GPU-a":                                "write more of it",
		"1,cuda:1":                             "named twice",
		"3":                                    "choose from cuda:0, cuda:1, cuda:2, cpu",
		"1-3":                                  "there is no",
		"mps":                                  "there is no",
		"xpu:0":                                "is no device",
		"2-1":                                  "is no device",
		"cuda:":                                "is no device",
		" , ":                                  "empty",
		strings.Repeat("1,", 1<<16):            "the limit is",
	} {
		devices, err := Pick(threeGPUs(), typed)
		if got := NameList(devices); got != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%.40q gives %q, %v; want %q", typed, got, err, want)
		}
	}
}

func FuzzPick(f *testing.F) {
	f.Add("cuda:2,0-1 GPU-a0")
	f.Fuzz(func(t *testing.T, typed string) {
		devices, err := Pick(threeGPUs(), typed)
		if err != nil {
			return
		}
		again, err := Pick(threeGPUs(), NameList(devices))
		if NameList(again) != NameList(devices) {
			t.Errorf("%q gives %s, and those names give %s, %v", typed, NameList(devices), NameList(again), err)
		}
	})
}

func TestWhichGPUsAProcessMayUse(t *testing.T) {
	machine := Of(
		gpu(0, nil),
		gpu(1, nil),
		gpu(2, func(i *driver.Info) { i.Prohibited = true }),
		gpu(3, func(i *driver.Info) { i.ChildOnly = true }),
		gpu(4, func(i *driver.Info) { i.Index = -1 }),
	)
	const inSLURM = "SLURM_CPUS_ON_NODE=4 SLURM_JOB_ID=7 "
	for env, want := range map[string][2]string{
		"":                           {"cuda:0, cuda:1", "cuda:0, cuda:1, cuda:3"},
		inSLURM:                      {"", ""},
		inSLURM + "SLURM_JOB_GPUS=1": {"cuda:1", "cuda:1"},
		inSLURM + "SLURM_JOB_GPUS=1 CUDA_VISIBLE_DEVICES=0,1,2,3": {"cuda:1", "cuda:1"},
		inSLURM + "SLURM_GPUS_ON_NODE=4":                          {"cuda:0, cuda:1", "cuda:0, cuda:1, cuda:3"},
		inSLURM + "CUDA_VISIBLE_DEVICES=0,1":                      {"cuda:0, cuda:1", "cuda:0, cuda:1, cuda:3"},
	} {
		s := InJob(machine, allotment.Read(allotment.Host(strings.Fields(env))))
		gpus, err := GPUs(s)
		forJobs, _ := ForJobs(s)
		if got := [2]string{NameList(gpus), NameList(forJobs)}; got != want || errors.Is(err, driver.ErrAbsent) != (want[0] == "") {
			t.Errorf("with %q: %q, %v; want %q", env, got, err, want)
		}
		if _, err := Find(s, driver.CUDA, 0); (err == nil) != strings.Contains(want[0], "cuda:0") {
			t.Errorf("with %q, finding cuda:0: %v", env, err)
		}
		if len(Cards(s)) != 5 {
			t.Errorf("with %q the machine has %s", env, NameList(Cards(s)))
		}
	}
}

func TestVisibility(t *testing.T) {
	s := threeGPUs()
	two := testenv.Must(Pick(s, "2,0"))
	for _, c := range []struct {
		devices  []driver.Device
		byNumber bool
		want     []string
	}{
		{two, true, []string{"CUDA_VISIBLE_DEVICES=2,0", "CUDA_DEVICE_ORDER=PCI_BUS_ID"}},
		{two[1:], false, []string{"CUDA_VISIBLE_DEVICES=" + two[1].Info().UUID}},
		{[]driver.Device{Host()}, true, []string{"CUDA_VISIBLE_DEVICES="}},
	} {
		if got := Visibility(s, c.devices, c.byNumber); !slices.Equal(got, c.want) {
			t.Errorf("got %q; want %q", got, c.want)
		}
	}
}
