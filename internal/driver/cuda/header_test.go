package cuda

import (
	"reflect"
	"testing"
	"unsafe"

	"github.com/berth/berth/internal/driver/cuda/headertest"
)

func TestAgainstHeader(t *testing.T) { binding.Check(t) }

var binding = headertest.Binding{
	Preamble: `#include <cuda.h>
			#include <cudaTypedefs.h>
			#undef cuDeviceGetUuid
			extern __typeof__(*(PFN_cuDeviceGetUuid_v9020)0) cuDeviceGetUuid;
			_Static_assert(__builtin_types_compatible_p(__typeof__(cuGetErrorName), CUresult(CUresult, const char **)), "");`,
	Result: "CUresult",
	Functions: map[string]string{
		"cuInit":                        "unsigned",
		"cuDriverGetVersion":            "int *",
		"cuDeviceGetCount":              "int *",
		"cuDeviceGet":                   "CUdevice *, int",
		"cuDeviceGetName":               "char *, int, CUdevice",
		"cuDeviceGetPCIBusId":           "char *, int, CUdevice",
		"cuDeviceGetAttribute":          "int *, CUdevice_attribute, CUdevice",
		"cuDeviceGetUuid":               "CUuuid *, CUdevice",
		"cuDeviceGetUuid_v2":            "CUuuid *, CUdevice",
		"cuDeviceTotalMem_v2":           "size_t *, CUdevice",
		"cuDeviceCanAccessPeer":         "int *, CUdevice, CUdevice",
		"cuDevicePrimaryCtxRetain":      "CUcontext *, CUdevice",
		"cuDevicePrimaryCtxRelease_v2":  "CUdevice",
		"cuCtxPushCurrent_v2":           "CUcontext",
		"cuCtxPopCurrent_v2":            "CUcontext *",
		"cuCtxSynchronize":              "void",
		"cuCtxEnablePeerAccess":         "CUcontext, unsigned",
		"cuMemGetInfo_v2":               "size_t *, size_t *",
		"cuMemAlloc_v2":                 "CUdeviceptr *, size_t",
		"cuMemFree_v2":                  "CUdeviceptr",
		"cuMemHostAlloc":                "void **, size_t, unsigned",
		"cuMemFreeHost":                 "void *",
		"cuMemGetAllocationGranularity": "size_t *, const CUmemAllocationProp *, CUmemAllocationGranularity_flags",
		"cuMemAddressReserve":           "CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long",
		"cuMemAddressFree":              "CUdeviceptr, size_t",
		"cuMemCreate":                   "CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long",
		"cuMemRelease":                  "CUmemGenericAllocationHandle",
		"cuMemMap":                      "CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long",
		"cuMemUnmap":                    "CUdeviceptr, size_t",
		"cuMemSetAccess":                "CUdeviceptr, size_t, const CUmemAccessDesc *, size_t",
		"cuMemcpyHtoD_v2":               "CUdeviceptr, const void *, size_t",
		"cuMemcpyDtoH_v2":               "void *, CUdeviceptr, size_t",
		"cuMemcpyDtoD_v2":               "CUdeviceptr, CUdeviceptr, size_t",
		"cuMemcpyHtoDAsync_v2":          "CUdeviceptr, const void *, size_t, CUstream",
		"cuMemcpyDtoHAsync_v2":          "void *, CUdeviceptr, size_t, CUstream",
		"cuMemcpyPeerAsync":             "CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream",
		"cuMemcpy2DUnaligned_v2":        "const CUDA_MEMCPY2D *",
		"cuMemsetD8_v2":                 "CUdeviceptr, unsigned char, size_t",
		"cuStreamCreate":                "CUstream *, unsigned",
		"cuStreamSynchronize":           "CUstream",
		"cuStreamDestroy_v2":            "CUstream",
		"cuEventCreate":                 "CUevent *, unsigned",
		"cuEventRecord":                 "CUevent, CUstream",
		"cuEventQuery":                  "CUevent",
		"cuEventSynchronize":            "CUevent",
		"cuEventDestroy_v2":             "CUevent",
	},
	Constants: map[string]uint64{
		"CUDA_SUCCESS":                              uint64(success),
		"CUDA_ERROR_INVALID_VALUE":                  uint64(invalidValue),
		"CUDA_ERROR_NOT_SUPPORTED":                  uint64(notSupported),
		"CUDA_ERROR_OUT_OF_MEMORY":                  uint64(outOfMemory),
		"CUDA_ERROR_STUB_LIBRARY":                   uint64(stubLibrary),
		"CUDA_ERROR_DEVICE_UNAVAILABLE":             uint64(deviceUnavailable),
		"CUDA_ERROR_NO_DEVICE":                      uint64(noDevice),
		"CUDA_ERROR_INVALID_DEVICE":                 uint64(invalidDevice),
		"CUDA_ERROR_ECC_UNCORRECTABLE":              uint64(eccUncorrectable),
		"CUDA_ERROR_NOT_FOUND":                      uint64(notFound),
		"CUDA_ERROR_NOT_READY":                      uint64(notReady),
		"CUDA_ERROR_ILLEGAL_ADDRESS":                uint64(illegalAddress),
		"CUDA_ERROR_LAUNCH_FAILED":                  uint64(launchFailed),
		"CUDA_ERROR_SYSTEM_NOT_READY":               uint64(systemNotReady),
		"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH":         uint64(systemDriverMismatch),
		"CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": uint64(compatNotSupported),
		"CUDA_ERROR_UNKNOWN":                        uint64(unknownError),

		"CU_DEVICE_ATTRIBUTE_INTEGRATED":                          attributeIntegrated,
		"CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": attributeVirtualMemory,

		"CUDA_ERROR_NOT_PERMITTED":               uint64(notPermitted),
		"CU_DEVICE_ATTRIBUTE_MAX_PITCH":          attributeMaxPitch,
		"CU_DEVICE_ATTRIBUTE_COMPUTE_MODE":       attributeComputeMode,
		"CU_COMPUTEMODE_PROHIBITED":              computeProhibited,
		"CU_COMPUTEMODE_EXCLUSIVE_PROCESS":       computeExclusive,
		"CU_MEMORYTYPE_HOST":                     memoryTypeHost,
		"CU_MEMORYTYPE_DEVICE":                   memoryTypeDevice,
		"sizeof(CUDA_MEMCPY2D)":                  uint64(unsafe.Sizeof(memcpy2D{})),
		"offsetof(CUDA_MEMCPY2D, srcMemoryType)": uint64(unsafe.Offsetof(copyEnd{}.memoryType)),
		"offsetof(CUDA_MEMCPY2D, srcHost)":       uint64(unsafe.Offsetof(copyEnd{}.host)),
		"offsetof(CUDA_MEMCPY2D, srcDevice)":     uint64(unsafe.Offsetof(copyEnd{}.device)),
		"offsetof(CUDA_MEMCPY2D, srcPitch)":      uint64(unsafe.Offsetof(copyEnd{}.pitch)),
		"offsetof(CUDA_MEMCPY2D, dstXInBytes)":   uint64(unsafe.Offsetof(memcpy2D{}.dst)),
		"offsetof(CUDA_MEMCPY2D, WidthInBytes)":  uint64(unsafe.Offsetof(memcpy2D{}.width)),

		"CU_STREAM_NON_BLOCKING":             streamNonBlocking,
		"CU_EVENT_DISABLE_TIMING":            eventDisableTiming,
		"CU_MEMHOSTALLOC_PORTABLE":           hostAllocPortable,
		"CU_MEM_ALLOCATION_TYPE_PINNED":      allocationPinned,
		"CU_MEM_LOCATION_TYPE_DEVICE":        locationDevice,
		"CU_MEM_ACCESS_FLAGS_PROT_READWRITE": accessReadWrite,
		"CU_MEM_ALLOC_GRANULARITY_MINIMUM":   granularityMinimum,

		"sizeof(CUresult)":                     4,
		"sizeof(CUdevice)":                     4,
		"sizeof(CUdeviceptr)":                  8,
		"sizeof(CUmemGenericAllocationHandle)": 8,
		"sizeof(CUuuid)":                       16,
	},
	Structs: []headertest.Struct{
		{Go: reflect.TypeFor[memLocation](), C: "CUmemLocation", Fields: "type id"},
		{Go: reflect.TypeFor[allocationProp](), C: "CUmemAllocationProp", Fields: "type requestedHandleTypes location win32HandleMetaData allocFlags"},
		{Go: reflect.TypeFor[accessDesc](), C: "CUmemAccessDesc", Fields: "location flags"},
	},
}
