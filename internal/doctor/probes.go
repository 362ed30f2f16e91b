package doctor

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/allot"
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// What follows when a job cannot be matched with the memory that it uses, and the remedy.
const (
	countsTwice = ", so a job's claim counts on top of its use"
	sharePIDs   = "in a container, share the host's pids, as with docker run --pid=host"
)

type probe struct {
	name string
	run  func(reporter)
}

// probes returns the parts of an examination, in the order of the report.
func probes() []probe {
	return []probe{
		{"host", probeHost},
		{"cuda", probeCUDA},
		{"metal", probeMetal},
		{"nccl", probeNCCL},
		{"onnxruntime", probeONNX},
		{"ledger", probeLedger},
	}
}

// absent reports the reason for not having something, which fails the check
// only if it is installed and broken.
func (r reporter) absent(check string, reason error, broken Status) {
	if errors.Is(reason, driver.ErrAbsent) {
		broken = None
	}
	r.find(check, broken, reason.Error(), "")
}

// list adds devices that this process may use to the report.
func (r reporter) list(check string, devices []driver.Device) {
	for _, d := range devices {
		row, err := r.describe(d)
		if err != nil {
			r.find(check, Fail, "cannot read memory figures: "+err.Error(), "")
		}
		row.Device = platform.Name(d)
		if err == nil && row.Kind != driver.CPU {
			row.Idle = r.idle(d)
		}
		r(event{Device: &row})
	}
}

// idle reports the ledger's own verdict on a GPU. It returns nil if there is none to be had,
// which is the finding of the ledger's probe.
func (r reporter) idle(d driver.Device) *bool {
	name := platform.Name(d)
	r.step("asking the ledger about " + name)
	survey, err := ledger.New(ledger.DefaultDir(), nil).Survey(ledger.Devices(d), 0)
	if err != nil {
		return nil
	}
	usage := survey.Devices[0]
	switch {
	case usage.Idle:
		r.find("idle", OK, name+" is idle", "")
	case usage.Claimed > 0 || usage.Drained:
		r.find("idle", OK, name+" is not idle: "+usage.Blocker, "")
	default:
		r.find("idle", Warn, name+" is not idle: "+usage.Blocker,
			"a job without --mem waits until that ends; with --mem it can share the GPU")
	}
	return &usage.Idle
}

// listHidden adds cards that this process may not use.
func (r reporter) listHidden(cards []driver.Device) {
	for _, d := range cards {
		row, _ := r.describe(d) // its figures are no concern of this process
		r(event{Device: &row})
	}
}

func (r reporter) describe(d driver.Device) (Device, error) {
	row := Device{Info: d.Info(), SMIIndex: -1}
	if l, ok := d.(driver.Locator); ok {
		row.SMIIndex = l.Locate().SMIIndex
	}
	r.step("reading the memory of " + row.Name)
	total, free, err := d.Memory()
	if err == nil {
		row.Total, row.Free = total, free
	}
	return row, err
}

func probeHost(r reporter) {
	r.step("reading the limits of this process")
	r.list("limits", []driver.Device{platform.Host()})
	a, err := allot.Detect()
	if err != nil {
		r.find("limits", Warn, err.Error(), "")
	} else {
		r.find("limits", OK, fmt.Sprintf("%s (%s), %s of memory (%s)",
			text.Count(a.Cores, "core"), a.CoresFrom, size.Format(a.Memory), a.MemoryFrom), "")
	}
	for _, warning := range a.Warnings {
		r.find("limits", Warn, warning, "")
	}
	for i, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		var limit unix.Rlimit
		if unix.Getrlimit(resource, &limit) == nil && limit.Cur < 1<<47 {
			flag := []string{"ulimit -v", "ulimit -d"}[i]
			r.find("limits", Warn, fmt.Sprintf("%s caps addresses at %s, so pools may use fixed segments and CUDA may not start",
				flag, size.Format(int64(limit.Cur))), "run `"+flag+" unlimited`, and limit memory with a cgroup instead")
		}
	}
	if mode, err := os.ReadFile("/sys/kernel/mm/transparent_hugepage/enabled"); err == nil {
		if strings.Contains(string(mode), "[never]") {
			r.find("huge pages", Warn, "transparent huge pages are off, so loading onto the CPU is slower",
				"as root, write madvise to /sys/kernel/mm/transparent_hugepage/enabled")
		} else {
			r.find("huge pages", OK, "available for host tensors", "")
		}
	}
}

func probeMetal(r reporter) {
	r.step("loading Metal and testing its device")
	devices, err := platform.Devices(platform.Real(), driver.MPS)
	if err != nil {
		r.absent("metal", err, Fail)
		return
	}
	r.find("metal", OK, devices[0].Info().Name+" passed its self-test", "")
	r.list("metal", devices)
}

func probeNCCL(r reporter) {
	r.step("loading NCCL")
	version, err := platform.NCCL()
	if err != nil {
		r.absent("nccl", err, Warn)
		return
	}
	r.find("nccl", OK, "version "+version, "")
}

func probeONNX(r reporter) {
	r.step("loading ONNX Runtime")
	rt, err := ort.Open()
	switch {
	case errors.Is(err, ort.ErrNotInstalled), errors.Is(err, dl.ErrStatic):
		r.find("onnxruntime", None, err.Error(), "")
	case err != nil:
		r.find("onnxruntime", Warn, err.Error(), "")
	default:
		describeONNX(r, rt)
	}
}

// describeONNX also loads the CUDA provider, which a CUDA build lists whether or not it can.
func describeONNX(r reporter, rt *ort.Runtime) {
	providers := slices.Clone(rt.Providers)
	for i, p := range providers {
		providers[i] = ort.ProviderName(p)
	}
	found := fmt.Sprintf("version %s for %s, at %s", rt.Version, strings.Join(providers, ", "), rt.Path)
	if slices.Contains(providers, ort.CUDA) {
		r.step("loading ONNX Runtime's CUDA provider")
		if err := rt.CheckCUDA(); err != nil {
			r.find("onnxruntime", Warn, found+"; "+err.Error(),
				"install the CUDA and cuDNN libraries that this build needs, and put them on LD_LIBRARY_PATH")
			return
		}
	}
	r.find("onnxruntime", OK, found, "")
}

func probeLedger(r reporter) {
	dir := ledger.DefaultDir()
	r.step("checking the ledger in " + dir)
	l := ledger.New(dir, func(message string) { r.find("ledger", Warn, message, "") })
	advice, err := l.Check()
	var jobs []ledger.Job
	if err == nil {
		jobs, err = l.Jobs()
	}
	info, missing := os.Stat(dir)
	switch {
	case err != nil:
		r.find("ledger", Fail, err.Error(), "")
	case missing != nil:
		r.find("ledger", OK, dir+" will be made by the first job", "")
	default:
		r.find("ledger", OK, fmt.Sprintf("%s (%s) keeps locks and holds %s", dir, info.Mode(), text.Count(len(jobs), "job")), "")
	}
	for _, sentence := range advice {
		problem, fix, _ := strings.Cut(sentence, "; ")
		r.find("ledger", Warn, problem, fix)
	}
}
