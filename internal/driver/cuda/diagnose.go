package cuda

// CUDA says NO_DEVICE both on a normal machine without a GPU and on a broken one that
// has eight. The first is no error, and the second must not send a job to the CPU. They
// are told apart by asking whether this process was meant to have a card: by NVML's list
// where NVML works, and otherwise by the PCI bus, the kernel's modules and /dev.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda/nvml"
	"github.com/berth/berth/internal/text"
)

// containerVariable tells NVIDIA's container runtime which cards a container gets.
const containerVariable = "NVIDIA_VISIBLE_DEVICES"

// containerMarks are files that Docker, Podman, Apptainer and Kubernetes leave in a container.
var containerMarks = []string{".dockerenv", "run/.containerenv", ".singularity.d", "run/secrets/kubernetes.io"}

// A system is what the kernel shows of NVIDIA's cards and driver, without their help.
type system struct {
	cardsOnBus   int // those that no other driver has taken for a virtual machine
	moduleLoaded bool
	control      error // of reaching /dev/nvidiactl
	hasCardNode  bool  // this process may open some /dev/nvidiaN
	inContainer  bool
}

func readSystem(root fs.FS, access func(path string) error) system {
	exists := func(name string) bool {
		_, err := fs.Stat(root, name)
		return err == nil
	}
	s := system{
		moduleLoaded: exists("sys/module/nvidia"),
		control:      access("/dev/nvidiactl"),
		inContainer:  slices.ContainsFunc(containerMarks, exists),
	}
	nodes, _ := fs.Glob(root, "dev/nvidia[0-9]*")
	s.hasCardNode = slices.ContainsFunc(nodes, func(node string) bool { return access("/"+node) == nil })
	vendors, _ := fs.Glob(root, "sys/bus/pci/devices/*/vendor")
	for _, file := range vendors {
		folder := path.Dir(file)
		vendor, _ := fs.ReadFile(root, file)
		class, _ := fs.ReadFile(root, folder+"/class")
		owner, _ := fs.ReadLink(root, folder+"/driver")
		isCard := strings.HasPrefix(string(vendor), "0x10de") && strings.HasPrefix(string(class), "0x03") // a display controller
		if isCard && path.Base(owner) != "vfio-pci" {
			s.cardsOnBus++
		}
	}
	return s
}

func thisSystem() system {
	return readSystem(os.DirFS("/"), func(path string) error { return unix.Access(path, unix.R_OK|unix.W_OK) })
}

// explain returns why an answer has no card, or nil if it has one. The error matches
// [driver.ErrAbsent] unless the driver is broken.
func (m *machine) explain(a answer) error {
	foundNothing := a.Failure == "" || a.Status == noDevice
	switch {
	case len(a.Cards) > 0:
		return nil
	case a.Missing && len(m.inventory.Devices) > 0 && !m.view.hidesAll():
		return errors.New("the machine has an NVIDIA card but no libcuda.so.1; install the driver's compute " +
			"libraries, or in a container add compute to NVIDIA_DRIVER_CAPABILITIES")
	case a.Missing:
		return driver.Absent("no NVIDIA driver is installed (libcuda.so.1 was not found)")
	case m.view.restricted && m.view.list == "":
		return driver.Absent("CUDA_VISIBLE_DEVICES is set and empty, which hides every card")
	case a.Status == invalidDevice && m.view.restricted:
		return driver.Absent(fmt.Sprintf("CUDA_VISIBLE_DEVICES=%q is invalid, which hides every card; name each card once",
			m.view.list))
	case m.view.hidesAll():
		return m.errHidden()
	case !foundNothing:
		return errors.New(a.Failure)
	case len(m.inventory.Devices) > 0:
		return m.explainListedCards()
	}
	sys := thisSystem()
	if a.Simulated {
		// The real system knows nothing of simulated cards.
		sys = system{moduleLoaded: !errors.Is(m.nvmlErr, nvml.DriverNotLoaded), cardsOnBus: 1}
	}
	return m.explainUnlistedCards(sys)
}

func (m *machine) errHidden() error {
	return driver.Absent(fmt.Sprintf("CUDA_VISIBLE_DEVICES=%q does not start with a card of this machine, which hides every card",
		m.view.list))
}

// explainListedCards says why CUDA finds nothing where NVML lists cards.
func (m *machine) explainListedCards() error {
	computing := slices.DeleteFunc(slices.Clone(m.inventory.Devices), func(d *nvml.Device) bool { return d.MIG })
	switch {
	case len(computing) == 0:
		return driver.Absent("the card is in MIG mode and has no slice that this process may use; see nvidia-smi -L")
	case !m.view.startsWithOneOf(computing):
		return m.errHidden()
	}
	return fmt.Errorf("CUDA finds no device (CUDA_ERROR_NO_DEVICE), although NVML lists %s; a kernel module such as nvidia_uvm "+
		"is missing or does not match the libraries, so reboot, or reinstall the driver after a kernel upgrade",
		text.Count(len(computing), "card"))
}

// explainUnlistedCards says why neither CUDA nor NVML finds a card.
func (m *machine) explainUnlistedCards(sys system) error {
	given := os.Getenv(containerVariable)
	givenNone := given == "none" || given == "void"
	lost := slices.IndexFunc(m.inventory.Skipped, func(err error) bool { return !errors.Is(err, nvml.NoPermission) })
	switch {
	case givenNone:
		return driver.Absent("this container was given no GPU; start it with --gpus all")
	case lost >= 0:
		return fmt.Errorf("CUDA finds no device, and NVML cannot reach %w; see dmesg, and reboot", m.inventory.Skipped[lost])
	case errors.Is(m.nvmlErr, nvml.VersionMismatch):
		return fmt.Errorf("CUDA finds no device, and NVML says %w; reboot after a driver upgrade", m.nvmlErr)
	case sys.cardsOnBus == 0:
		return driver.Absent("the NVIDIA driver finds no card")
	case sys.inContainer && errors.Is(sys.control, fs.ErrNotExist):
		return driver.Absent("this container was given no GPU; start it with --gpus all")
	case !sys.moduleLoaded:
		return errors.New("the machine has an NVIDIA card, but the nvidia kernel module is not loaded; after a kernel upgrade " +
			"reinstall the driver, and see whether nouveau or Secure Boot keeps it out")
	case errors.Is(sys.control, unix.EACCES): // a cgroup that withholds the cards gives EPERM
		return errors.New("the machine has an NVIDIA card, but this user may not open /dev/nvidiactl; join the group that owns it")
	case m.view.restricted && m.nvmlErr != nil:
		return m.errHidden()
	case sys.hasCardNode:
		return errors.New("the machine has an NVIDIA card, but the driver could not start it; see dmesg, and reboot")
	}
	return driver.Absent("the NVIDIA driver finds no card for this process")
}
