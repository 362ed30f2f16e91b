package run

import (
	"strings"
	"testing"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/text/size"
)

func chooseAmongThree(list string) (choice, error) {
	machine := platform.Of(virtual.New(0, size.GiB), virtual.New(1, size.GiB), virtual.New(2, size.GiB))
	return choose(machine, &allotment.Job{}, &Options{Devices: &list})
}

func TestDeviceLists(t *testing.T) {
	for list, want := range map[string]string{
		"2,0":            "cuda:2, cuda:0",
		" CUDA:1 , 0,\r": "cuda:1, cuda:0",
		"1 2":            "cuda:1, cuda:2",
		"2,0-1":          "cuda:2, cuda:0, cuda:1",
		"cuda":           "cuda:0, cuda:1, cuda:2",
		"cpu":            "cpu",
		"3":              "", "-1": "", "1-3": "", "1-0": "", "2-0": "", "0-": "", "1,1": "", "0-99999999999": "",
		"cuda:": "", "mps": "", "GPU-": "", "1.0": "", "+1": "", ",": "", "cpu,cpu": "",
	} {
		c, err := chooseAmongThree(list)
		if got := platform.NameList(c.devices); got != want || (err == nil) != (want != "") {
			t.Errorf("--devices %q gives %q, %v; want %q", list, got, err, want)
		}
	}
}

func FuzzDeviceList(f *testing.F) {
	f.Add("cuda:2,0-1")
	f.Fuzz(func(t *testing.T, list string) {
		c, err := chooseAmongThree(list)
		if err == nil && (len(c.devices) < 1 || len(c.devices) > 3) || err != nil && !strings.Contains(err.Error(), "--devices") {
			t.Errorf("%q gives %d devices, %v", list, len(c.devices), err)
		}
	})
}
