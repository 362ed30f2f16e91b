package nvml

// The constants and layouts of nvml.h. A test compiles them against the header.

// A Status is an nvmlReturn_t.
type Status int32

// The statuses that callers tell apart.
const (
	success          Status = 0
	NotSupported     Status = 3
	NoPermission     Status = 4
	notFound         Status = 6
	insufficientSize Status = 7
	DriverNotLoaded  Status = 9
	VersionMismatch  Status = 18
	functionNotFound Status = 13
)

const (
	textSize           = 96 // the largest of the name, UUID and version buffers
	migEnabled         = 1
	computeDefault     = 0
	computeProhibited  = 2
	driverWDDM         = 0
	driverMCDM         = 2
	temperatureGPU     = 0
	memoryVersion      = 0x02000028
	temperatureVersion = 0x0100000c
	valueNotAvailable  = 1<<64 - 1
)

type memoryV1 struct{ total, free, used uint64 }

type memoryV2 struct {
	version                     uint32
	total, reserved, free, used uint64
}

type pciInfo struct {
	busIDLegacy                                      [16]byte
	domain, bus, device, pciDeviceID, pciSubSystemID uint32
	busID                                            [32]byte
}

type processInfo struct {
	pid                              uint32
	usedGPUMemory                    uint64
	gpuInstanceID, computeInstanceID uint32
}

type utilization struct{ gpu, memory uint32 }

type temperature struct {
	version, sensorType uint32
	temperature         int32
}
