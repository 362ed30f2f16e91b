package nvml

import (
	"reflect"
	"slices"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda/headertest"
)

func TestAgainstHeader(t *testing.T) {
	functions := map[string]string{
		"nvmlInit_v2":                         "void",
		"nvmlShutdown":                        "void",
		"nvmlSystemGetProcessName":            "unsigned, char *, unsigned",
		"nvmlDeviceGetComputeMode":            "nvmlDevice_t, nvmlComputeMode_t *",
		"nvmlDeviceGetDriverModel":            "nvmlDevice_t, nvmlDriverModel_t *, nvmlDriverModel_t *",
		"nvmlSystemGetDriverVersion":          "char *, unsigned",
		"nvmlDeviceGetCount_v2":               "unsigned *",
		"nvmlDeviceGetHandleByIndex_v2":       "unsigned, nvmlDevice_t *",
		"nvmlDeviceGetPciInfo_v3":             "nvmlDevice_t, nvmlPciInfo_t *",
		"nvmlDeviceGetUUID":                   "nvmlDevice_t, char *, unsigned",
		"nvmlDeviceGetName":                   "nvmlDevice_t, char *, unsigned",
		"nvmlDeviceGetMigMode":                "nvmlDevice_t, unsigned *, unsigned *",
		"nvmlDeviceGetMaxMigDeviceCount":      "nvmlDevice_t, unsigned *",
		"nvmlDeviceGetMigDeviceHandleByIndex": "nvmlDevice_t, unsigned, nvmlDevice_t *",
		"nvmlDeviceGetMemoryInfo":             "nvmlDevice_t, nvmlMemory_t *",
		"nvmlDeviceGetMemoryInfo_v2":          "nvmlDevice_t, nvmlMemory_v2_t *",
		"nvmlDeviceGetUtilizationRates":       "nvmlDevice_t, nvmlUtilization_t *",
		"nvmlDeviceGetTemperature":            "nvmlDevice_t, nvmlTemperatureSensors_t, unsigned *",
		"nvmlDeviceGetTemperatureV":           "nvmlDevice_t, nvmlTemperature_t *",
		"nvmlDeviceGetPowerUsage":             "nvmlDevice_t, unsigned *",
		"nvmlDeviceGetEnforcedPowerLimit":     "nvmlDevice_t, unsigned *",
	}
	for _, list := range []string{"Compute", "MPSCompute", "Graphics"} {
		for _, revision := range []string{"_v2", "_v3"} {
			functions["nvmlDeviceGet"+list+"RunningProcesses"+revision] = "nvmlDevice_t, unsigned *, nvmlProcessInfo_t *"
		}
	}
	headertest.Binding{
		Preamble: `#define NVML_NO_UNVERSIONED_FUNC_DEFS
			#include <nvml.h>
			_Static_assert(__builtin_types_compatible_p(__typeof__(nvmlErrorString), const char *(nvmlReturn_t)), "");`,
		Result:    "nvmlReturn_t",
		Functions: functions,
		Constants: map[string]uint64{
			"NVML_SUCCESS":                       uint64(success),
			"NVML_ERROR_NOT_SUPPORTED":           uint64(NotSupported),
			"NVML_ERROR_NO_PERMISSION":           uint64(NoPermission),
			"NVML_ERROR_NOT_FOUND":               uint64(notFound),
			"NVML_ERROR_INSUFFICIENT_SIZE":       uint64(insufficientSize),
			"NVML_ERROR_FUNCTION_NOT_FOUND":      uint64(functionNotFound),
			"NVML_DEVICE_UUID_V2_BUFFER_SIZE":    textSize,
			"NVML_DEVICE_NAME_V2_BUFFER_SIZE":    textSize,
			"NVML_ERROR_DRIVER_NOT_LOADED":       uint64(DriverNotLoaded),
			"NVML_ERROR_LIB_RM_VERSION_MISMATCH": uint64(VersionMismatch),
			"NVML_COMPUTEMODE_DEFAULT":           computeDefault,
			"NVML_COMPUTEMODE_PROHIBITED":        computeProhibited,
			"NVML_DRIVER_WDDM":                   driverWDDM,
			"NVML_DRIVER_MCDM":                   driverMCDM,
			"NVML_DEVICE_MIG_ENABLE":             migEnabled,
			"NVML_TEMPERATURE_GPU":               temperatureGPU,
			"NVML_VALUE_NOT_AVAILABLE":           valueNotAvailable,
			"nvmlMemory_v2":                      memoryVersion,
			"nvmlTemperature_v1":                 temperatureVersion,
		},
		Structs: []headertest.Struct{
			{Go: reflect.TypeFor[memoryV1](), C: "nvmlMemory_t", Fields: "total free used"},
			{Go: reflect.TypeFor[memoryV2](), C: "nvmlMemory_v2_t", Fields: "version total reserved free used"},
			{Go: reflect.TypeFor[pciInfo](), C: "nvmlPciInfo_t", Fields: "busIdLegacy domain bus device pciDeviceId pciSubSystemId busId"},
			{Go: reflect.TypeFor[processInfo](), C: "nvmlProcessInfo_t", Fields: "pid usedGpuMemory gpuInstanceId computeInstanceId"},
			{Go: reflect.TypeFor[utilization](), C: "nvmlUtilization_t", Fields: "gpu memory"},
			{Go: reflect.TypeFor[temperature](), C: "nvmlTemperature_t", Fields: "version sensorType temperature"},
		},
	}.Check(t)
}

func TestProcessInTwoListsCountsOnce(t *testing.T) {
	got := merge(
		[]processInfo{{pid: 1, usedGPUMemory: 100}, {pid: 2, usedGPUMemory: valueNotAvailable}},
		[]processInfo{{pid: 1, usedGPUMemory: 120}, {pid: 3, usedGPUMemory: 7}},
		func(int) string { return "python3" },
	)
	want := []driver.Process{{PID: 1, Bytes: 120}, {PID: 2, Bytes: -1}, {PID: 3, Bytes: 7, Graphics: true}}
	if !slices.Equal(got, want) {
		t.Errorf("got %v; want %v", got, want)
	}
}

func TestProcessListAvoidsTheLongerEntriesOfEarly535(t *testing.T) {
	const v3, confidential, details = "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetConfComputeMemSizeInfo", "nvmlDeviceGetRunningProcessDetailList"
	for _, c := range []struct {
		driver, want string
		symbols      []string
	}{
		{"470", "_v2", nil},
		{"525", "_v3", []string{v3}},
		{"535.54", "_v2", []string{v3, confidential}},
		{"535.98", "_v2", []string{confidential}},
		{"570", "_v3", []string{v3, confidential, details}},
	} {
		if got := listRevision(func(s string) bool { return slices.Contains(c.symbols, s) }); got != c.want {
			t.Errorf("driver %s: %s; want %s", c.driver, got, c.want)
		}
	}
}

func TestWhichProcessesAreJobs(t *testing.T) {
	const mib = 1 << 20
	for _, c := range []struct {
		program string
		bytes   uint64
		draws   bool
		job     bool
	}{
		{"gnome-remote-de", 600 * mib, true, false},
		{"gnome-remote-desktop-daemon", 20 * mib, false, false},
		{"chrome", 2000 * mib, true, false},
		{"some-compositor", 300 * mib, true, false},
		{"", 400 * mib, true, false},
		{"blender", 9000 * mib, true, true},
		{"python3.11", 500 * mib, true, true},
		{"nvidia-cuda-mps", 30 * mib, false, false},
		{"nvidia-cuda-mps", valueNotAvailable, false, false},
		{"nvidia-cuda-mps", 9000 * mib, false, true},
		{"", 28 * mib, false, false},
		{"", 400 * mib, false, true},
		{"", valueNotAvailable, false, true},
		{"train", 30 * mib, false, true},
	} {
		compute := []processInfo{{pid: 1, usedGPUMemory: c.bytes}}
		var graphics []processInfo
		if c.draws {
			graphics = compute
		}
		got := merge(compute, graphics, func(int) string { return c.program })
		if len(got) != 1 || got[0].IsJob() != c.job {
			t.Errorf("%+v gives %+v", c, got)
		}
	}
}
