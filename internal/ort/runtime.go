package ort

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// ErrNotInstalled matches the error of [Open] where no library exists and no
// setting names one. Any other error means that something is broken.
var ErrNotInstalled = errors.New("ONNX Runtime is not installed")

// A Runtime is the loaded library. There is one in a process, and it stays.
type Runtime struct {
	Path      string
	Version   string
	Providers []string // such as "CUDAExecutionProvider"

	table   *[tableSize]dl.Func
	builtin uintptr // the runtime's own host allocator

	malloc malloc

	// loading is a lock that is held while a session is made, because allocators reach
	// a session only by being registered in the one environment for that time. It guards
	// the fields below.
	loading          chan struct{}
	env              uintptr
	hasSharedThreads bool
}

var opened struct {
	sync.Mutex
	runtime *Runtime
}

// Open finds and loads the library. It starts no thread and touches no GPU. A
// failure is not remembered.
func Open() (*Runtime, error) {
	opened.Lock()
	defer opened.Unlock()
	if opened.runtime != nil {
		return opened.runtime, nil
	}
	if allocEntry == 0 {
		return nil, fmt.Errorf("berth runs ONNX Runtime on amd64 and arm64, not on %s", runtime.GOARCH)
	}
	f := finder{getenv: os.Getenv, darwin: runtime.GOOS == "darwin", system: systemFolders}
	if program, err := os.Executable(); err == nil {
		f.executable = filepath.Dir(program)
	}
	r, err := openFirst(f.candidates())
	opened.runtime = r
	return r, err
}

func openFirst(names []string, setting string) (*Runtime, error) {
	var broken error
	for _, name := range names {
		r, err := open(name)
		switch {
		case err == nil:
			return r, nil
		case errors.Is(err, dl.ErrStatic):
			return nil, err
		case !dl.IsMissing(err):
			broken = cmp.Or(broken, err)
		}
	}
	switch {
	case broken != nil:
		return nil, fmt.Errorf("cannot use ONNX Runtime: %w; set %s to a library that works, or %s", broken, Variable, InstallHint)
	case setting != "":
		return nil, fmt.Errorf("%s is %q, which is neither ONNX Runtime's library nor a folder that holds it; "+
			"correct it or unset it", Variable, setting)
	}
	return nil, fmt.Errorf("%w; %s", ErrNotInstalled, InstallHint)
}

func open(name string) (*Runtime, error) {
	lib, err := dl.Open(name)
	if err != nil {
		return nil, err
	}
	getBase, err := lib.Lookup("OrtGetApiBase")
	if err != nil {
		return nil, err
	}
	base := (*apiBase)(dl.Pointer(getBase.Call()))
	r := &Runtime{
		Path:    pathOf(lib, getBase),
		Version: dl.GoString(dl.Func(base.getVersionString).Call()),
		malloc:  findMalloc(lib),
		loading: make(chan struct{}, 1),
	}
	// Asking an old runtime for a newer API makes it print to stderr.
	var table uintptr
	if !tooOld(r.Version) {
		table = dl.Func(base.getAPI).Call(apiVersion)
	}
	if table == 0 {
		return nil, fmt.Errorf("%s is version %s, and 1.%d or later is needed", r.Path, r.Version, apiVersion)
	}
	r.table = (*[tableSize]dl.Func)(dl.Pointer(table))
	if err := r.try(fnGetAllocatorWithDefaultOptions, uintptr(unsafe.Pointer(&r.builtin))); err != nil {
		return nil, err
	}
	return r, r.listProviders()
}

func tooOld(version string) bool {
	rest, ok := strings.CutPrefix(version, "1.")
	minor, _, _ := strings.Cut(rest, ".")
	n, err := strconv.Atoi(minor)
	return ok && err == nil && n < apiVersion
}

// pathOf asks the loader which file holds f.
func pathOf(lib *dl.Library, f dl.Func) string {
	var info [4]uintptr // Dl_info, which starts with the file's name
	dladdr, err := lib.Lookup("dladdr")
	if err != nil {
		return lib.Name()
	}
	found := int32(dladdr.Call(uintptr(f), uintptr(unsafe.Pointer(&info))))
	if found == 0 {
		return lib.Name()
	}
	return dl.GoString(info[0])
}

func (r *Runtime) listProviders() error {
	var list uintptr
	var n int32
	if err := r.try(fnGetAvailableProviders, uintptr(unsafe.Pointer(&list)), uintptr(unsafe.Pointer(&n))); err != nil {
		return err
	}
	for _, name := range unsafe.Slice((*uintptr)(dl.Pointer(list)), n) {
		r.Providers = append(r.Providers, dl.GoString(name))
	}
	return r.try(fnReleaseAvailableProviders, list, uintptr(n))
}

// try calls a function that returns an OrtStatus.
//
//go:uintptrescapes
func (r *Runtime) try(f function, args ...uintptr) error {
	status := r.table[f].Call(args...)
	if status == 0 {
		return nil
	}
	message := dl.GoString(r.table[fnGetErrorMessage].Call(status))
	r.release(fnReleaseStatus, status)
	return errors.New(tidy(message))
}

// release calls one of the Release functions, which take null too.
func (r *Runtime) release(f function, object uintptr) {
	if object != 0 {
		r.table[f].Call(object)
	}
}

// A sequence makes calls until one fails, and keeps that error.
type sequence struct {
	r   *Runtime
	err error
}

//go:uintptrescapes
func (s *sequence) call(f function, args ...uintptr) {
	if s.err == nil {
		s.err = s.r.try(f, args...)
	}
}

// takeString returns the string that the runtime's own allocator made at addr, and frees it.
func (s *sequence) takeString(addr uintptr) string {
	text := dl.GoString(addr)
	s.call(fnAllocatorFree, s.r.builtin, addr)
	return text
}
