package cuda

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// An answer is all that only CUDA can say about a machine: whether it starts, and which
// cards it shows in which order. It travels as JSON from a probe, and is remembered so.
type answer struct {
	Failure string // why CUDA did not load, start or describe a card; empty if it did
	Missing bool   // libcuda is not installed
	Status  status // of cuInit

	Library   string // the path of libcuda, if it could be found out
	Version   int32  // the newest CUDA that it supports, as 1000*major + 10*minor
	Simulated bool
	Cards     []shownCard // in CUDA's order
}

// A shownCard is a card or MIG slice as CUDA describes it.
type shownCard struct {
	Handle      uintptr // a CUdevice, valid only in the process that asked
	Name        string
	UUID        string // without its GPU- or MIG- prefix
	BusID       string // in CUDA's spelling; empty if unknown
	Total       int64
	Integrated  bool
	ComputeMode int64
}

var (
	// startHere starts CUDA in this process, for good.
	startHere = sync.OnceValues(func() (library, answer) {
		startedHere.Store(true)
		return start()
	})
	startedHere atomic.Bool
)

func start() (library, answer) {
	lib, err := openLibrary()
	if err != nil {
		return lib, loadFailure(err)
	}
	a := answer{Library: mappedPath("libcuda.so"), Simulated: lib.simulated()}
	var version, count int32
	if lib.call("cuDriverGetVersion", uintptr(unsafe.Pointer(&version))) == nil {
		a.Version = version
	}
	err = lib.call("cuInit", 0)
	if err == nil {
		err = lib.call("cuDeviceGetCount", uintptr(unsafe.Pointer(&count)))
	}
	if err != nil {
		a.Status, _ = errors.AsType[status](err)
		a.Failure = "the NVIDIA driver does not start: " + err.Error()
		return lib, a
	}
	for ordinal := range int(count) {
		card, err := lib.describe(ordinal)
		if err != nil {
			a.Cards = nil
			a.Failure = fmt.Sprintf("the NVIDIA driver cannot describe cuda:%d: %v", ordinal, err)
			break
		}
		a.Cards = append(a.Cards, card)
	}
	return lib, a
}

func loadFailure(err error) answer {
	return answer{Missing: dl.IsMissing(err), Failure: "the NVIDIA driver does not load: " + err.Error()}
}

// mappedPath returns the path of a loaded library whose file name starts as given, or "".
func mappedPath(name string) string {
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "/"+name) {
			return strings.TrimSpace(line[strings.IndexByte(line, '/'):])
		}
	}
	return ""
}

func (l library) describe(ordinal int) (shownCard, error) {
	var handle int32
	if err := l.call("cuDeviceGet", uintptr(unsafe.Pointer(&handle)), uintptr(ordinal)); err != nil {
		return shownCard{}, err
	}
	card := shownCard{Handle: uintptr(handle)}
	var name, busID [256]byte
	if err := l.call("cuDeviceGetName", uintptr(unsafe.Pointer(&name)), uintptr(len(name)), card.Handle); err != nil {
		return shownCard{}, err
	}
	card.Name = dl.Text(name[:])
	integrated, err := l.attribute(card.Handle, attributeIntegrated)
	if err != nil {
		return shownCard{}, err
	}
	card.Integrated = integrated != 0

	// A card is usable without these three.
	if l.call("cuDeviceGetPCIBusId", uintptr(unsafe.Pointer(&busID)), uintptr(len(busID)), card.Handle) == nil {
		card.BusID = dl.Text(busID[:])
	}
	var total int64
	if l.call("cuDeviceTotalMem_v2", uintptr(unsafe.Pointer(&total)), card.Handle) == nil {
		card.Total = total
	}
	card.ComputeMode, _ = l.attribute(card.Handle, attributeComputeMode)

	card.UUID, err = l.uuid(card.Handle)
	return card, err
}

func (l library) uuid(handle uintptr) (string, error) {
	var id [16]byte
	err := l.call("cuDeviceGetUuid_v2", uintptr(unsafe.Pointer(&id)), handle)
	if errors.Is(err, notFound) { // before CUDA 11.4
		err = l.call("cuDeviceGetUuid", uintptr(unsafe.Pointer(&id)), handle)
	}
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]), err
}
