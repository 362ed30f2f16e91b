//go:build !berth_static

package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda"
	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
)

const visibleVariable = "CUDA_VISIBLE_DEVICES"

func probeCUDA(r reporter) {
	r.step("starting the NVIDIA driver")
	visible, reason := cuda.Devices()
	cards, _ := cuda.Cards()
	status := cuda.Describe()
	if reason != nil {
		r.absent("cuda", reason, Fail)
	} else {
		detail := fmt.Sprintf("%s, driver %s, CUDA %s", text.Count(len(visible), "device"),
			cmp.Or(status.DriverVersion, "unknown"), cmp.Or(status.CUDAVersion, "unknown"))
		if status.Simulated {
			detail += " (simulated by cudasim, not a real GPU)"
		}
		r.find("cuda", OK, detail, "")
	}
	if len(cards) == 0 && !status.Simulated {
		r.missingCards(os.DirFS("/"), unix.Access("/dev/nvidiactl", unix.R_OK|unix.W_OK))
	}
	r.nvml(status, len(visible) > 0)
	if list, set := os.LookupEnv(visibleVariable); set && len(cards) > 0 && (reason == nil || errors.Is(reason, driver.ErrAbsent)) {
		f := explainVisible(list, len(visible), len(cards))
		r(event{Finding: &f})
	}
	r.list("nvml", visible)
	r.list("nvml", slices.DeleteFunc(cards, func(d driver.Device) bool { return d.Info().Index >= 0 }))
	r.order(visible)
	for _, d := range visible {
		if status.NVML == nil {
			r.processes(d)
		}
	}
}

func (r reporter) nvml(status cuda.Status, needed bool) {
	const loss = "; without NVML, reading free memory opens a context and no process can be listed"
	switch err := status.NVML; {
	case err == nil:
	case !needed && (dl.IsMissing(err) || errors.Is(err, driver.ErrAbsent)):
	case dl.IsMissing(err):
		r.find("nvml", Warn, "libnvidia-ml.so.1 was not found"+loss,
			"install the driver's utilities, or in a container add utility to NVIDIA_DRIVER_CAPABILITIES")
	default:
		r.find("nvml", Warn, err.Error()+loss, "nvidia-smi should fail in the same way; after a driver upgrade, reboot")
	}
	for _, err := range status.Skipped {
		r.find("nvml", Warn, err.Error(), "")
	}
}

// missingCards says why cards that are on the PCI bus do not show. The error is
// that of reaching the driver's control device.
func (r reporter) missingCards(root fs.FS, control error) {
	vendors, _ := fs.Glob(root, "sys/bus/pci/devices/*/vendor")
	n := 0
	for _, file := range vendors {
		vendor, _ := fs.ReadFile(root, file)
		class, _ := fs.ReadFile(root, path.Join(path.Dir(file), "class"))
		if strings.HasPrefix(string(vendor), "0x10de") && strings.HasPrefix(string(class), "0x03") { // a display controller
			n++
		}
	}
	if n == 0 {
		return
	}
	found := "the PCI bus has " + text.Count(n, "NVIDIA card")
	_, module := fs.Stat(root, "sys/module/nvidia")
	switch {
	case module != nil:
		r.find("cuda", Warn, found+", but the nvidia kernel module is not loaded",
			"install NVIDIA's driver; if it is installed, see whether nouveau or Secure Boot keeps it out")
	case errors.Is(control, fs.ErrPermission):
		r.find("cuda", Warn, found+", but this user may not open /dev/nvidiactl", "join the group that owns it")
	default:
		r.find("cuda", Warn, found+", but this process is given none",
			"start a container with --gpus all, or ask SLURM for one with --gres=gpu:1")
	}
}

// explainVisible compares the list with what CUDA made of it. CUDA stops at the
// first entry that it cannot use, so that entry is the one after the last device.
func explainVisible(list string, visible, cards int) Finding {
	f := Finding{Check: visibleVariable, Status: OK}
	f.Detail = fmt.Sprintf("%q shows %d of %s", list, visible, text.Count(cards, "device"))
	entries := strings.Split(strings.TrimSuffix(list, ","), ",")
	if list == "" || visible >= len(entries) || entries[visible] == "-1" || list == "NoDevFiles" {
		return f // the last two are how people and SLURM say "no more"
	}
	f.Status = Warn
	f.Fix = fmt.Sprintf("list numbers from 0 to %d, or UUIDs from the table, with only commas between", cards-1)
	isUUID := func(entry string) bool { return strings.HasPrefix(entry, "GPU-") || strings.HasPrefix(entry, "MIG-") }
	bad := entries[visible]
	repeat := slices.IndexFunc(entries, func(e string) bool {
		return e != "" && slices.Contains(entries[slices.Index(entries, e)+1:], e)
	})
	switch {
	case visible == 0 && repeat >= 0:
		f.Detail += fmt.Sprintf(": %q is there twice, which hides them all", entries[repeat])
		f.Fix = "name each card once"
	case visible > 0 && isUUID(bad) != isUUID(entries[0]):
		f.Detail += fmt.Sprintf(": numbers and UUIDs do not mix, so CUDA stops at %q", bad)
	default:
		f.Detail += fmt.Sprintf(": CUDA cannot use %q, and ignores all from there on", bad)
	}
	return f
}

// order points out that CUDA's numbers are not nvidia-smi's.
func (r reporter) order(visible []driver.Device) {
	for _, d := range visible {
		if at := d.(driver.Locator).Locate(); at.Number >= 0 && at.BusNumber >= 0 && at.Number != at.BusNumber {
			r.find("device order", OK, fmt.Sprintf("fastest first, so CUDA's card %d is nvidia-smi's %d; "+
				"CUDA_DEVICE_ORDER=PCI_BUS_ID makes them agree", at.Number, at.SMIIndex), "")
			return
		}
	}
}

// processes checks that jobs on d can be matched with the memory that they use.
func (r reporter) processes(d driver.Device) {
	name := deviceName(d.Info())
	r.step("listing the processes on " + name)
	all, err := d.(driver.Watcher).Processes()
	switch {
	case err != nil:
		r.find("processes", Warn, err.Error()+countsTwice, "")
	case slices.ContainsFunc(all, func(p driver.Process) bool { return p.Bytes < 0 }):
		r.find("processes", Warn, "the driver gives no memory figure for the processes on "+name+countsTwice, "")
	case len(all) > 0 && !slices.ContainsFunc(all, func(p driver.Process) bool { _, ok := proc.Stat(p.PID); return ok }):
		r.find("processes", Warn, "the pids on "+name+" are hidden or in another namespace"+countsTwice, "")
	}
}
