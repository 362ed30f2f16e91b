package nvml

// NVML keeps three lists of a card's processes: those that compute, those that compute
// through an MPS server, and those that draw. Being on the first does not make a process
// a job. Parts of the desktop keep a compute context for video encoding, and the MPS
// server keeps one while it waits for clients. They are told from jobs by name and size.

import (
	"errors"
	"path"
	"slices"
	"strings"
	"unsafe"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text/size"
)

// Processes returns each process on the device once.
func (d *Device) Processes() ([]driver.Process, error) {
	var processes []driver.Process
	err := d.ask(func(handle uintptr) error {
		compute, err := d.lib.list(handle, "nvmlDeviceGetComputeRunningProcesses")
		if err != nil {
			return err
		}
		// Many boards and drivers keep neither of these lists.
		clients, _ := d.lib.list(handle, "nvmlDeviceGetMPSComputeRunningProcesses")
		graphics, _ := d.lib.list(handle, "nvmlDeviceGetGraphicsRunningProcesses")
		processes = merge(append(compute, clients...), graphics, d.lib.programOf)
		return nil
	})
	return processes, err
}

// merge joins the lists, and says what each process is there for.
func merge(compute, graphics []processInfo, programOf func(pid int) string) []driver.Process {
	var all []driver.Process
	for _, entry := range slices.Concat(compute, graphics) {
		bytes := int64(entry.usedGPUMemory)
		if entry.usedGPUMemory == valueNotAvailable {
			bytes = -1
		}
		// Each entry gives all that its process uses, so entries are not added up.
		at := slices.IndexFunc(all, func(p driver.Process) bool { return p.PID == int(entry.pid) })
		if at >= 0 {
			all[at].Bytes = max(all[at].Bytes, bytes)
		} else {
			all = append(all, driver.Process{PID: int(entry.pid), Bytes: bytes})
		}
	}
	for i, p := range all {
		isThis := func(entry processInfo) bool { return int(entry.pid) == p.PID }
		if !slices.ContainsFunc(compute, isThis) {
			all[i].Graphics = true
			continue
		}
		program := programOf(p.PID)
		all[i].Graphics = isDesktop(program, p.Bytes, slices.ContainsFunc(graphics, isThis))
		all[i].Server = !all[i].Graphics && isIdleServer(program, p.Bytes)
	}
	return all
}

// desktopPrograms are the starts of the names of programs that serve a desktop and keep a
// compute context. The kernel cuts a name at 15 bytes.
var desktopPrograms = []string{
	"gnome-remote-de", "gnome-shell", "kwin", "plasmashell", "xorg", "xwayland", "nautilus", "snapd-desktop",
	"chrome", "chromium", "firefox", "nxnode", "rustdesk", "anydesk", "teamviewer", "sunshine", "dcvagent",
}

const (
	// mostForDesktop is a little over the most that reports show for a remote desktop.
	mostForDesktop = 768 * size.MiB
	// Reports show 25 to 60 MiB for a waiting MPS server, which is less than any context.
	leastForServer, mostForServer = 20 * size.MiB, 64 * size.MiB
)

// isDesktop judges a process that computes. Simulators and renderers draw too, and are
// jobs, so an unknown program must also be small.
func isDesktop(program string, bytes int64, draws bool) bool {
	program = strings.ToLower(program)
	isKnown := slices.ContainsFunc(desktopPrograms, func(start string) bool { return strings.HasPrefix(program, start) })
	isScript := strings.HasPrefix(program, "python")
	return isKnown || (draws && !isScript && bytes <= mostForDesktop)
}

// isIdleServer recognises an MPS server without clients' memory, which it holds on cards
// before Volta. A process of another namespace has no name here, and only its size tells.
func isIdleServer(program string, bytes int64) bool {
	if program == "" {
		return bytes >= leastForServer && bytes <= mostForServer
	}
	return strings.HasPrefix(program, "nvidia-cuda-mps") && bytes <= 4*mostForServer
}

// programOf returns the file name of a process's program, or "". l.mu must be held.
func (l *Library) programOf(pid int) string {
	if info, ok := proc.Stat(pid); ok {
		return info.Name
	}
	var buf [256]byte
	if l.call("nvmlSystemGetProcessName", uintptr(pid), uintptr(unsafe.Pointer(&buf)), uintptr(len(buf))) != nil {
		return ""
	}
	program, _, _ := strings.Cut(dl.Text(buf[:]), " ")
	if program == "" {
		return ""
	}
	return path.Base(program)
}

// listRevision returns the suffix of the process lists whose entries are a
// processInfo. Drivers 535.43 to 535.86 wrote longer entries under _v3, and are
// known by having the first of these two symbols without the second.
func listRevision(has func(symbol string) bool) string {
	longer := has("nvmlDeviceGetConfComputeMemSizeInfo") && !has("nvmlDeviceGetRunningProcessDetailList")
	if longer || !has("nvmlDeviceGetComputeRunningProcesses_v3") {
		return "_v2"
	}
	return "_v3"
}

// list reads one process list. l.mu must be held.
func (l *Library) list(handle uintptr, base string) ([]processInfo, error) {
	const mostEntries = 1 << 16
	symbol := base + listRevision(l.lib.Has)
	var err error
	// The list can grow between two calls, so each try leaves room to spare.
	for room := uint32(16); room <= mostEntries; {
		// Twice the room, so that longer entries could never overrun the Go heap.
		entries := make([]processInfo, 2*room)
		count := room
		err = l.call(symbol, handle, uintptr(unsafe.Pointer(&count)), uintptr(unsafe.Pointer(&entries[0])))
		if err == nil {
			return entries[:min(count, room)], nil
		}
		if !errors.Is(err, insufficientSize) {
			break
		}
		room = 2 * min(max(count, room), mostEntries)
	}
	return nil, err
}
