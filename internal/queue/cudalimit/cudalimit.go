// Package cudalimit holds a job's processes to its claim inside NVIDIA's driver, for
// berth run --enforce driver.
//
// It embeds three small C libraries, whose source is in c/. LD_AUDIT makes every process of the job
// load the first, which puts the other two in front of libcuda and NVML. This package only unpacks
// them and writes the job's environment; no Go enters the job.
package cudalimit

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// These are also in c/audit.c and c/account.h.
const (
	prefix      = "BERTH_CUDA_LIMIT"
	checkStatus = 40
	maxDevices  = 63
)

// With the first version of glibc's audit interface, every call between two libraries, and so every
// kernel launch, takes a slow path through the loader.
const leastAuditVersion = 2

// An audit library makes glibc size its static thread-local storage before it has seen the
// program's libraries. One that needs much, such as jemalloc, would then fail to load.
const (
	tlsTunable = "glibc.rtld.optional_static_tls="
	tlsSetting = tlsTunable + "16384"
)

// Check returns why jobs cannot be limited on this machine, or nil if they can.
func Check() error {
	_, err := prepare()
	return err
}

// prepare unpacks the libraries, tries them on this machine's loader, and returns their folder.
var prepare = sync.OnceValues(func() (string, error) {
	dir, err := unpack(libraryFolders())
	if err != nil {
		return "", err
	}
	probe := exec.Command("/bin/sh", "-c", ":")
	probe.Env = []string{"LD_AUDIT=" + auditPath(dir), prefix + "_CHECK=1"}
	said, err := probe.CombinedOutput()
	if probe.ProcessState == nil {
		return "", fmt.Errorf("cannot try the library that limits CUDA: %w", err)
	}
	version := probe.ProcessState.ExitCode() - checkStatus
	switch {
	case version < 1:
		return "", fmt.Errorf("this system's loader does not take berth's library through LD_AUDIT, as glibc's does (%q)",
			strings.TrimSpace(string(said)))
	case version < leastAuditVersion:
		return "", errors.New("this system's glibc would slow every kernel launch under LD_AUDIT; 2.35 and later do not")
	}
	return dir, nil
})

// A Limit is one job's claim, which all its processes share.
type Limit struct {
	dir   string
	uuids []string
	bytes int64
	file  string // the processes publish their use as locks on it
}

// New returns a limit of so many bytes on each of the devices. The job can take nothing on any other.
func New(uuids []string, bytes int64) (*Limit, error) {
	if len(uuids) > maxDevices {
		return nil, fmt.Errorf("a job can be limited on at most %d devices, and this one has %d", maxDevices, len(uuids))
	}
	dir, err := prepare()
	if err != nil {
		return nil, err
	}
	file, err := os.CreateTemp("", "berth-limit-")
	if err != nil {
		return nil, fmt.Errorf("cannot make the file through which the job's processes share their claim: %w; set TMPDIR", err)
	}
	return &Limit{dir: dir, uuids: uuids, bytes: bytes, file: file.Name()}, file.Close()
}

// Environ returns env with the variables that put a process under the limit, in place of any other.
func (l *Limit) Environ(env []string) []string {
	env = addToList(Without(env), "LD_AUDIT", auditPath(l.dir))
	if !strings.Contains(lookUp(env, "GLIBC_TUNABLES"), tlsTunable) {
		env = addToList(env, "GLIBC_TUNABLES", tlsSetting)
	}
	return append(env,
		prefix+"="+strconv.FormatInt(l.bytes, 10),
		prefix+"_DEVICES="+strings.Join(l.uuids, ","),
		prefix+"_DIR="+l.dir,
		prefix+"_FILE="+l.file)
}

// Without returns a copy of env that lacks what [Limit.Environ] added, for a job that is
// submitted from inside a limited one.
func Without(env []string) []string {
	env = slices.Clone(env)
	dir := lookUp(env, prefix+"_DIR")
	if dir == "" {
		return env
	}
	env = removeFromList(env, "LD_AUDIT", auditPath(dir))
	env = removeFromList(env, "GLIBC_TUNABLES", tlsSetting)
	return slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, prefix) })
}

// Wanted returns the most that the job would have held on a device had a refused request been
// granted, or 0 if none has been refused. A job may survive a refusal, as by emptying its cache.
func (l *Limit) Wanted() int64 {
	data, err := os.ReadFile(l.file)
	if err != nil || len(data) != 8 {
		return 0
	}
	return int64(binary.NativeEndian.Uint64(data))
}

// Close deletes the limit's file. A process that starts CUDA afterwards is held to the claim by itself.
func (l *Limit) Close() error { return os.Remove(l.file) }

func lookUp(env []string, name string) string {
	for _, entry := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// The values of LD_AUDIT and GLIBC_TUNABLES are lists with colons between the items.
func listIn(env []string, name string) []string {
	return strings.FieldsFunc(lookUp(env, name), func(r rune) bool { return r == ':' })
}

func addToList(env []string, name, item string) []string {
	return setList(env, name, append(listIn(env, name), item))
}

func removeFromList(env []string, name, item string) []string {
	return setList(env, name, slices.DeleteFunc(listIn(env, name), func(other string) bool { return other == item }))
}

func setList(env []string, name string, items []string) []string {
	env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
	if len(items) == 0 {
		return env
	}
	return append(env, name+"="+strings.Join(items, ":"))
}
