// Package driver defines what a back end supplies. A driver does what it is
// told and holds no policy: caching, limits and placement live above it.
//
// [Device] and [Context] are required. The other interfaces are optional
// capabilities, asserted once; each comment names the fallback. Every method is
// safe for concurrent use from any goroutine.
package driver

import (
	"errors"
	"fmt"

	"github.com/berth/berth/internal/text/errtext"
)

// Kind names a family of devices, in PyTorch's spelling.
type Kind string

// The kinds that have a back end.
const (
	CPU  Kind = "cpu"
	CUDA Kind = "cuda"
	MPS  Kind = "mps"
)

// Numbered reports whether the name of a device of this kind carries its index. A
// machine has one host and one Metal device, and they go without.
func (k Kind) Numbered() bool { return k != CPU && k != MPS }

var (
	// ErrOutOfMemory matches an error that only means "no room now".
	ErrOutOfMemory = errors.New("out of memory")

	// ErrAbsent matches the reason for having no device of a kind on a normal
	// machine: no driver, no card, or every card hidden. Any other reason means
	// that a driver is installed but broken.
	ErrAbsent = errors.New("no such device on this machine")
)

type (
	// Addr is an address on a device. It is never a Go pointer.
	Addr uintptr
	// Stream is a caller's own queue of work, such as a CUstream.
	Stream uintptr
	// Event marks a point in a stream.
	Event uintptr
)

// A Page is a piece of physical memory that a [Mapper] maps whole.
type Page struct {
	Handle uint64
	Size   int64
}

// Info describes a device. It does not change.
type Info struct {
	Kind      Kind
	Index     int // what PyTorch would call it in this process; -1 for a card hidden from it
	Name      string
	UUID      string // the same in every process on the machine; never empty
	Simulated bool
	Unified   bool  // its memory is the host's, so the two are one budget
	Reserved  int64 // the part of its total that the driver keeps, and that is never free

	// Physical is the size of the device as its compute library gives it, or 0 if that is not
	// known. It can exceed the total of Memory, which for unified memory heeds cgroups.
	Physical int64

	Exclusive  bool // its compute mode admits one process at a time
	Prohibited bool // its compute mode admits none

	// Overcommits is set where the driver grants more than is free, so that its refusal
	// cannot be waited for: with unified memory, and under WSL.
	Overcommits bool
	// HidesProcesses is set where a [Watcher] may leave out processes that use the device:
	// in a container, and under WSL. Their memory and load still show.
	HidesProcesses bool

	// Alone is set if a process that is given this device sees no other, as with MIG
	// slices under older drivers.
	Alone bool
	// ChildOnly is set if this process cannot open the device, only because the driver
	// shows it another instead. A child can be given it. Its Index follows those shown.
	ChildOnly bool
}

// A Device can be looked at without being opened. Only Open creates a context.
type Device interface {
	Info() Info
	Memory() (total, free int64, err error)
	Open() (Context, error)
}

// A Context allocates and copies on one device. Write and Read are complete when
// they return, and keep no reference to the slice.
type Context interface {
	Alloc(n int64) (Addr, error)
	Free(Addr) error
	Write(dst Addr, src []byte) error
	Read(dst []byte, src Addr) error
	Sync() error
	Close() error
}

// A Mapper is a Context with virtual memory. Without it, a pool uses fixed
// segments from Alloc.
//
// Sizes and addresses are multiples of Granularity. Map lays the pages end to
// end and makes them accessible, all or none. Unmap takes whole mapped pages and
// does not wait for queued work. A page's contents need not survive Unmap.
type Mapper interface {
	Granularity() int64
	Reserve(n int64) (Addr, error)
	Unreserve(Addr) error
	NewPage(n int64) (Page, error)
	FreePage(Page) error
	Map(Addr, []Page) error
	Unmap(Addr, int64) error
}

// A Fencer is a Context that can tell when a stream's work so far has finished.
// Without it, callers use Sync.
type Fencer interface {
	Record(Stream) (Event, error)
	Done(Event) (bool, error)
	Wait(Event) error
	FreeEvent(Event) error
}

// A Stager is a Context that copies in the background through page-locked
// buffers, which it frees on Close. A buffer given to StartWrite or StartRead
// comes from Staging and stays untouched until the event is done; the caller
// frees the event. Without it, callers use Write and Read.
type Stager interface {
	Fencer
	Staging(n int64) ([]byte, error)
	StartWrite(dst Addr, src []byte) (Event, error)
	StartRead(dst []byte, src Addr) (Event, error)
}

// A Copier is a Context that copies from itself or another context without the
// host. The copy is complete on return, and the ranges do not overlap. Without
// it, or when it returns [errors.ErrUnsupported], callers go through the host.
type Copier interface {
	Copy(dst Addr, from Context, src Addr, n int64) error
}

// Strides describe Count runs of Width bytes. Run i starts at i*Src in the source and at
// i*Dst in the destination, and both are at least Width.
type Strides struct{ Width, Count, Dst, Src int64 }

// Check returns an error unless a slice of n bytes holds every run at the given stride.
func (s Strides) Check(n int, stride int64) error {
	if s.Width > 0 && s.Count > 0 && (s.Count-1)*stride+s.Width > int64(n) {
		return fmt.Errorf("%d runs of %d bytes, %d apart, do not fit in %d bytes", s.Count, s.Width, stride, n)
	}
	return nil
}

// A StridedCopier is a Context that copies many runs in one call. The copy is complete on
// return, and no two runs overlap. Without it, or when it returns [errors.ErrUnsupported],
// callers copy run by run.
type StridedCopier interface {
	CopyStrided(dst, src Addr, s Strides) error
	WriteStrided(dst Addr, src []byte, s Strides) error
	ReadStrided(dst []byte, src Addr, s Strides) error
}

// A Zeroer is a Context that clears memory in place, completely on return.
// Without it, callers write zeros.
type Zeroer interface {
	Zero(dst Addr, n int64) error
}

// HostVisible is a Context whose memory the CPU addresses. The slice's capacity
// equals its length, and touching it never faults, even after the memory is freed.
type HostVisible interface {
	Bytes(Addr, int64) []byte
}

// A Process is a user of a device, as the driver sees it. The PID may belong to
// another namespace.
type Process struct {
	PID   int
	Bytes int64 // negative where unknown
	// Graphics is set if it only draws, or is a part of the desktop that also computes a
	// little, as remote desktops and browsers do. It is no job.
	Graphics bool
	// Server is set for an MPS server that holds no work of its own. It is no job either:
	// its clients are listed beside it.
	Server bool
}

// IsJob reports whether the process is there to compute.
func (p Process) IsJob() bool { return !p.Graphics && !p.Server }

// A Watcher is a Device that lists its processes. Without it, leases count in full.
type Watcher interface {
	Processes() ([]Process, error)
}

// Readings are a card's gauges at one moment. A negative figure is unknown.
type Readings struct {
	Load       float64 // percent of recent time in which a kernel ran
	Celsius    float64
	Watts      float64
	WattsLimit float64
}

// A Sensor is a Device with gauges. Without it, every figure is unknown.
type Sensor interface {
	Sense() Readings
}

// A Location holds the other names of a card. A negative number and an empty
// string are unknown.
type Location struct {
	BusID string // PCI address, as nvidia-smi prints it
	// SMIIndex is the number that nvidia-smi shows; for a MIG slice, its card's.
	SMIIndex int
	// Number selects the card in a variable such as CUDA_VISIBLE_DEVICES, for a child
	// that counts in this process's order. A MIG slice has none.
	Number int
	// BusNumber selects it for a child that counts in PCI order. It can
	// be known where Number is not.
	BusNumber int
	// Parent is the UUID of the card that a MIG slice is part of.
	Parent string
}

// A Locator is a Device that other tools know by other names.
type Locator interface {
	Locate() Location
}

// A Disconnecter is a Device whose readings keep the driver open, which stops an
// administrator from changing its mode or unloading it. Call Disconnect before sleeping:
// the next reading connects again. Contexts are not affected.
type Disconnecter interface {
	Disconnect()
}

// Absent returns an error with the given text that matches [ErrAbsent].
func Absent(reason string) error { return errtext.Newf(ErrAbsent, "%s", reason) }
