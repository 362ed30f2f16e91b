//go:build !berth_static

package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda"
	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
)

const visibleVariable = "CUDA_VISIBLE_DEVICES"

func probeCUDA(r reporter) {
	r.step("starting the NVIDIA driver")
	status := cuda.Describe()
	cards, reason := cuda.Cards()
	shown := slices.DeleteFunc(slices.Clone(cards), func(d driver.Device) bool { return d.Info().Index < 0 || d.Info().ChildOnly })
	allowed, denied := platform.ForJobs(platform.Real())
	r.driver(status, len(allowed), denied)
	r.nvml(status, len(shown) > 0)
	list, restricted := os.LookupEnv(visibleVariable)
	works := reason == nil || errors.Is(reason, driver.ErrAbsent)
	if restricted && works && len(cards) > 0 {
		f := explainVisible(list, max(len(shown), len(allowed)), len(cards))
		r(event{Finding: &f})
	}
	allowed = slices.DeleteFunc(allowed, func(d driver.Device) bool { return !cuda.Owns(d) })
	r.list("nvml", allowed)
	r.listHidden(slices.DeleteFunc(cards, func(d driver.Device) bool { return slices.Contains(allowed, d) }))
	r.order(shown)
	for _, d := range allowed {
		if status.NVML == nil {
			r.processes(d)
		}
	}
	r.modes(allowed)
	if runtime.GOOS == "linux" {
		f := explainNamespace(proc.OnHost(), status.DriverVersion)
		r(event{Finding: &f})
	}
}

// driver reports how many devices this process may use, or why it has none.
func (r reporter) driver(status cuda.Status, devices int, reason error) {
	switch {
	case runtime.GOOS != "linux":
		r.find("cuda", None, "berth supports CUDA only on Linux", "")
	case reason == nil:
		detail := fmt.Sprintf("%s, driver %s, CUDA %s", text.Count(devices, "device"),
			cmp.Or(status.DriverVersion, "unknown"), cmp.Or(status.CUDAVersion, "unknown"))
		if status.Simulated {
			detail += " (simulated by cudasim, not a real GPU)"
		}
		r.find("cuda", OK, detail, "")
	case errors.Is(reason, driver.ErrAbsent) && status.CardsOnBus > 0 && status.CUDAVersion == "":
		r.find("cuda", Warn, fmt.Sprintf("the PCI bus has %s, but %v", text.Count(status.CardsOnBus, "NVIDIA card"), reason),
			"install NVIDIA's driver, or start a container with --gpus all")
	default:
		r.absent("cuda", reason, Fail)
	}
}

// modes points out the devices that berth treats specially.
func (r reporter) modes(devices []driver.Device) {
	for _, d := range devices {
		name := platform.Name(d)
		if d.Info().Exclusive {
			r.find("compute mode", OK, name+" admits one process at a time, so each job takes it whole", "")
		}
		if d.Info().Overcommits {
			r.find("overcommit", OK, name+" would grant more than is free, so the library checks before it grows", "")
		}
		if d.Info().ChildOnly {
			r.find("mig", OK, name+" is for jobs only: CUDA shows this process another device instead", "")
		}
	}
}

// explainNamespace says whether the driver's pids mean anything in this process's namespace.
func explainNamespace(onHost bool, driverVersion string) Finding {
	f := Finding{Check: "pid namespace", Status: OK}
	var major, minor int
	_, unknown := fmt.Sscanf(driverVersion, "%d.%d", &major, &minor)
	translates := major > 535 || (major == 535 && minor >= 129)
	switch {
	case onHost:
		f.Detail = "the host's"
	case unknown != nil:
		f.Detail = "a container's, and no GPU driver lists processes here"
	case translates:
		f.Detail = "a container's, into which the driver translates pids; jobs outside it show by their memory and load"
	default:
		f.Status, f.Fix = Warn, sharePIDs+", or upgrade the driver to 535.129 or later"
		f.Detail = "a container's, and driver " + driverVersion + " reports the host's pids" + countsTwice
	}
	return f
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
	name := platform.Name(d)
	r.step("listing the processes on " + name)
	all, err := d.(driver.Watcher).Processes()
	all = slices.DeleteFunc(all, func(p driver.Process) bool { return !p.IsJob() })
	switch {
	case err != nil:
		r.find("processes", Warn, err.Error()+countsTwice, "")
	case slices.ContainsFunc(all, func(p driver.Process) bool { return p.Bytes < 0 }):
		r.find("processes", Warn, "the driver gives no memory figure for the processes on "+name+countsTwice, "")
	case len(all) > 0 && !slices.ContainsFunc(all, isVisible):
		r.find("processes", Warn, "the pids on "+name+" are hidden or in another namespace"+countsTwice, "")
	}
}

func isVisible(p driver.Process) bool {
	_, ok := proc.Stat(p.PID)
	return ok
}
