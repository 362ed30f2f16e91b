package drivers

import (
	"path/filepath"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

func TestTheChildGetsNumbersThatMeanItsCards(t *testing.T) {
	m := newMachine(t, "24GiB,16GiB,8GiB", "")
	const show = ` -- sh -c 'echo "<$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER>"; hog 1MiB 0'`
	// The simulator's fastest card is its last, and sits at 36 on the bus.
	m.expect(0, "berth run --devices 0"+show, "<2 PCI_BUS_ID>", ":36:")
	m.expect(0, "berth run --gpus 2 --devices 0,2"+show, "<2,0 PCI_BUS_ID>", ":36:")
	m.expect(0, "CUDA_VISIBLE_DEVICES=GPU-a2 berth run"+show, "<2 PCI_BUS_ID>", ":36:")
	m.expect(0, "berth run --devices 0 -- berth run"+show, "<2 PCI_BUS_ID>", ":36:")
	m.expect(0, "berth run --devices 0 --indices=false"+show, "<GPU-a2", ":36:")
	// CUDA may or may not count a card that NVML cannot reach.
	m.expect(0, "CUDASIM_FAIL=nvmlDeviceGetHandleByIndex:1:NO_PERMISSION CUDA_VISIBLE_DEVICES=0 berth run"+show, "<GPU-a2", ":36:")
}

func TestJobsSpreadOverSlicesThatCUDAShowsOneAtATime(t *testing.T) {
	m := newMachine(t, "80GiB:20GiB+20GiB,24GiB,24GiB", "oldmig")
	const job = "berth run --mem 15GiB --devices MIG-a1,MIG-a2 --no-wait -- sh -c 'echo $CUDA_VISIBLE_DEVICES; exec hog 14GiB 600'"
	m.start(job, "holds")
	m.start(job, "holds")
	m.expect(124, job)
	m.expect(0, "berth run --gpus 2 --no-wait -- printenv CUDA_VISIBLE_DEVICES", "GPU-a3", "GPU-a4")
	m.expect(125, "berth run --gpus 2 --devices MIG-a1,MIG-a2 -- true", "only one MIG slice")
	m.expect(0, "berth top --json", "MIG-a1", "MIG-a2", "GPU-a3")
}

func TestLoadingWhereVirtualMemoryIsRefusedOrSlow(t *testing.T) {
	m := newMachine(t, "24GiB", "")
	load := " berth load --verify --device cuda:0 " + filepath.Join(testenv.Root(t), "models", "tiny-llama.safetensors")
	for _, setting := range []string{
		"CUDASIM_QUIRKS=noreserve", "CUDASIM_QUIRKS=wsl", "CUDASIM_FAIL=cuMemCreate:1+:NOT_SUPPORTED",
		"CUDASIM_FAIL=cuMemMap:1+:NOT_PERMITTED", "CUDASIM_FAIL=cuMemSetAccess:1+:NOT_SUPPORTED",
	} {
		m.expect(0, setting+load, "cuda:0", "verified")
	}
	m.expect(0, "CUDASIM_QUIRKS=noreserve berth doctor --timeout 10m --device 0", "Nothing failed")
}

func TestCapOnUnifiedMemoryIsAFractionOfTheWholeDevice(t *testing.T) {
	// CUDA's total is 1000 GiB, whatever this process's cgroup allows.
	m := newMachine(t, "1000.5GiB", "unified")
	m.expect(0, "berth run --headroom 0 --mem 1.125GiB --cap -- printenv PYTORCH_CUDA_ALLOC_CONF", "fraction:0.000125")
}
