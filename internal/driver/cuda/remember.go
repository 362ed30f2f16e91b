package cuda

// A probe's good answer is kept in a file of the user's own, named by a digest of all that
// the answer depends on. Whatever is known to break CUDA changes that name: a reboot, a
// suspend, another driver or library file, a reloaded module, a lost card, the environment.
// A bad answer is never kept, and erases the good ones.
//
// A driver can also break and leave no such trace. [Recheck] is for that.

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
)

const (
	recordVersion = 1
	// mostRecords bounds the folder. Each value of CUDA_VISIBLE_DEVICES takes a file.
	mostRecords = 256
)

// A record is the content of one file.
type record struct {
	Version int
	Library string // the fileIdentity of Answer.Library
	Answer  answer
}

// ask returns CUDA's answer from the cheapest source that this program may use.
func (m *machine) ask() (answer, error) {
	if !usesProbe() {
		_, a := startHere()
		return a, nil
	}
	if m.nvml == nil {
		// Most machines without NVML have no driver at all, and need no probe to say so.
		if _, err := openLibrary(); err != nil {
			return loadFailure(err), nil
		}
	}
	m.recordName = m.fingerprint()
	if a, _, ok := recall(m.recordName); ok {
		return a, nil
	}
	return m.probeAndRemember(context.Background())
}

func (m *machine) probeAndRemember(ctx context.Context) (answer, error) {
	a, err := runProbe[answer](ctx)
	if err == nil && !isBroken(m.explain(a)) {
		remember(m.recordName, a)
	}
	return a, err
}

func isBroken(reason error) bool { return reason != nil && !errors.Is(reason, driver.ErrAbsent) }

// Recheck asks a probe whether CUDA still starts, unless some process has found that since
// the given time. It returns an error only if the driver says that it is broken now.
func Recheck(ctx context.Context, since time.Time) error {
	m := thisMachine()
	if !usesProbe() || m.recordName == "" {
		return nil
	}
	if _, written, ok := recall(m.recordName); ok && written.After(since) {
		return nil
	}
	a, err := m.probeAndRemember(ctx)
	if err != nil || a.Status == outOfMemory {
		return nil //nolint:nilerr // a probe that could not run, or had no room beside the job, proves nothing
	}
	if reason := m.explain(a); isBroken(reason) {
		forgetAll()
		return reason
	}
	return nil
}

// fingerprint digests all that is known to decide CUDA's answer.
func (m *machine) fingerprint() string {
	h := sha256.New()
	note := func(text string) { _, _ = fmt.Fprintf(h, "%q\n", text) }

	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	note(string(boot))
	note(timeSuspended().Round(time.Second).String())
	note(fmt.Sprint(m.inventory.DriverVersion, m.nvmlErr, m.inventory.Skipped))
	for _, card := range m.inventory.Devices {
		note(fmt.Sprint(card.UUID, card.MIG, card.Exclusive, card.Prohibited))
	}
	for _, assignment := range slices.Sorted(slices.Values(os.Environ())) {
		if steersDriver(assignment) {
			note(assignment)
		}
	}
	for _, folder := range filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")) {
		note(fileIdentity(filepath.Join(folder, "libcuda.so.1")))
	}
	for _, path := range []string{"/etc/ld.so.cache", "/sys/module/nvidia_uvm", "/run/nvidia-fabricmanager/nv-fabricmanager.pid"} {
		note(fileIdentity(path))
	}
	for _, node := range []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/dxg"} {
		note(fmt.Sprint(unix.Access(node, unix.R_OK|unix.W_OK)))
	}
	for _, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		var limit unix.Rlimit
		_ = unix.Getrlimit(resource, &limit) // the zero value will do
		note(fmt.Sprint(limit.Cur))
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:16])
}

// steersDriver reports whether a variable can change which driver loads, or what it does.
func steersDriver(assignment string) bool {
	name, _, _ := strings.Cut(assignment, "=")
	isLogPath := name == "CUDA_LOG_FILE" || name == "CUDASIM_REPORT"
	isLimit := name == "BERTH_CUDA_LIMIT" // under --enforce driver, CUDA gives the claim as a card's size
	isDrivers := strings.HasPrefix(name, "CUDA") || strings.HasPrefix(name, "LD_") || name == containerVariable
	return isLimit || (isDrivers && !isLogPath)
}

// fileIdentity changes whenever the file at path is written, replaced or removed.
func fileIdentity(path string) string {
	info, err := os.Stat(path)
	if err != nil {
		return ""
	}
	return fmt.Sprint(info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano(), info.Mode())
}

// recordFolder lies on the machine itself, unlike many homes, and needs no session.
func recordFolder() string {
	return filepath.Join(os.TempDir(), fmt.Sprintf("berth-cuda-%d", os.Geteuid()))
}

// isPrivate reports whether folder is one that only this user can have written to.
func isPrivate(folder string) bool {
	info, err := os.Lstat(folder)
	return err == nil && info.IsDir() && info.Mode().Perm() == 0o700 && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}

// recall returns a remembered answer, and when it was last given.
func recall(name string) (a answer, written time.Time, ok bool) {
	if !isPrivate(recordFolder()) {
		return answer{}, time.Time{}, false
	}
	path := filepath.Join(recordFolder(), name)
	info, err := os.Stat(path)
	if err != nil {
		return answer{}, time.Time{}, false
	}
	data, _ := os.ReadFile(path) // what cannot be read does not decode
	a, ok = decodeRecord(data)
	return a, info.ModTime(), ok
}

func decodeRecord(data []byte) (a answer, ok bool) {
	var r record
	if json.Unmarshal(data, &r) != nil || r.Version != recordVersion {
		return answer{}, false
	}
	return r.Answer, r.Library == fileIdentity(r.Answer.Library)
}

// remember keeps an answer if it can. If not, the next process asks a probe again.
func remember(name string, a answer) {
	folder := recordFolder()
	if err := os.Mkdir(folder, 0o700); (err != nil && !errors.Is(err, fs.ErrExist)) || !isPrivate(folder) {
		return
	}
	if entries, _ := os.ReadDir(folder); len(entries) >= mostRecords {
		forgetAll()
	}
	data, _ := json.Marshal(record{Version: recordVersion, Library: fileIdentity(a.Library), Answer: a})
	draft := filepath.Join(folder, fmt.Sprintf("%s.%d", name, os.Getpid()))
	if os.WriteFile(draft, data, 0o600) != nil || os.Rename(draft, filepath.Join(folder, name)) != nil {
		_ = os.Remove(draft)
	}
}

// forgetAll erases the answers that this user's processes have remembered.
func forgetAll() {
	folder := recordFolder()
	if !probeEnabled.Load() || !isPrivate(folder) {
		return
	}
	entries, _ := os.ReadDir(folder)
	for _, e := range entries {
		_ = os.Remove(filepath.Join(folder, e.Name())) // another process may be doing the same
	}
}
