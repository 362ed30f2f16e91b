package platform

import "github.com/berth/berth/internal/driver"

// A backend is one vendor's driver. To add a vendor, write a package that implements
// [driver.Device], name its finder in dynamic.go and static.go, and add a row to the table.
type backend struct {
	kind driver.Kind // what PyTorch calls its devices; vendors may share a kind
	goos string      // the system on which its absence is worth explaining

	// find returns the vendor's cards, those hidden from this process too. The error
	// is set if this process is shown none, and says why.
	find func() ([]driver.Device, error)

	collective      string // torch.distributed's name for its collective library, if any
	visibleVariable string // narrows the cards that a child sees, if any does
	busOrder        string // the assignment under which that variable counts in PCI order
}

// table lists the GPU back ends in order of preference. Of those that share a kind, the
// first that has a device is used, since a build of PyTorch serves only one of them.
var table = []backend{
	{kind: driver.MPS, goos: "darwin", find: findMetal},
	{
		kind: driver.CUDA, goos: "linux", find: findNVIDIA, collective: "nccl",
		visibleVariable: "CUDA_VISIBLE_DEVICES", busOrder: "CUDA_DEVICE_ORDER=PCI_BUS_ID",
	},
}
