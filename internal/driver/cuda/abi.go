package cuda

import "unsafe"

// The constants and layouts of cuda.h. A test compiles them against the header.

// A status is a CUresult.
type status int32

const (
	success              status = 0
	invalidValue         status = 1
	outOfMemory          status = 2
	stubLibrary          status = 34
	deviceUnavailable    status = 46
	noDevice             status = 100
	invalidDevice        status = 101
	eccUncorrectable     status = 214
	notFound             status = 500
	notReady             status = 600
	illegalAddress       status = 700
	launchFailed         status = 719
	notPermitted         status = 800
	notSupported         status = 801
	systemNotReady       status = 802
	systemDriverMismatch status = 803
	compatNotSupported   status = 804
	unknownError         status = 999
)

const (
	attributeMaxPitch      = 11
	attributeComputeMode   = 20
	computeProhibited      = 2
	computeExclusive       = 3
	memoryTypeHost         = 1
	memoryTypeDevice       = 2
	attributeIntegrated    = 18
	attributeVirtualMemory = 102
	defaultStream          = 0
	streamNonBlocking      = 1
	eventDisableTiming     = 2
	hostAllocPortable      = 1
	allocationPinned       = 1
	locationDevice         = 1
	accessReadWrite        = 3
	granularityMinimum     = 0
)

type memLocation struct{ kind, id int32 }

type allocationProp struct {
	kind, handleTypes int32
	location          memLocation
	win32Metadata     uintptr
	flags             [8]byte
}

type accessDesc struct {
	location memLocation
	flags    int32
}

// A copyEnd is the source's or the destination's half of a CUDA_MEMCPY2D.
type copyEnd struct {
	x, y          int64
	memoryType    int32
	host          unsafe.Pointer
	device, array uintptr
	pitch         int64
}

type memcpy2D struct {
	src, dst      copyEnd
	width, height int64
}
