// A stand-in for CUDA's runtime library, enough for ONNX Runtime's CUDA provider on cudasim.
// Memory, copies, streams and events go to the driver, which checks them. Kernels do nothing,
// so only a model that merely copies gives right values.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <string.h>

enum { MAX_DEVICES = 16 };
static CUcontext contexts[MAX_DEVICES];
static __thread int device;

// The codes that matter here have the same numbers in both APIs.
#define DRIVER(call) ((cudaError_t)(make_current() ?: (call)))

static CUresult make_current(void) {
    CUresult result = CUDA_SUCCESS;
    if (!contexts[device]) result = cuInit(0) ?: cuDevicePrimaryCtxRetain(&contexts[device], device);
    return result ?: cuCtxSetCurrent(contexts[device]);
}

cudaError_t cudaGetDeviceCount(int *count) { return (cudaError_t)(cuInit(0) ?: cuDeviceGetCount(count)); }

cudaError_t cudaGetDevice(int *index) {
    *index = device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    if (index < 0 || index >= MAX_DEVICES) return cudaErrorInvalidDevice;
    device = index;
    return DRIVER(CUDA_SUCCESS);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int index) {
    *p = (struct cudaDeviceProp){
        .name = "cudasim",
        .major = 8,
        .warpSize = 32,
        .multiProcessorCount = 8,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 65535, 65535},
        .sharedMemPerBlock = 48 << 10,
    };
    return (cudaError_t)(cuInit(0) ?: cuDeviceTotalMem(&p->totalGlobalMem, index));
}

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

const char *cudaGetErrorName(cudaError_t error) {
    const char *name = NULL;
    cuGetErrorName((CUresult)error, &name);
    return name ?: "unknown error";
}

const char *cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return DRIVER(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void **p, size_t n) { return DRIVER(cuMemAlloc((CUdeviceptr *)p, n)); }
cudaError_t cudaFree(void *p) { return DRIVER(p ? cuMemFree((CUdeviceptr)p) : CUDA_SUCCESS); }
cudaError_t cudaHostAlloc(void **p, size_t n, unsigned flags) { return DRIVER(cuMemHostAlloc(p, n, flags)); }
cudaError_t cudaMallocHost(void **p, size_t n) { return cudaHostAlloc(p, n, 0); }
cudaError_t cudaFreeHost(void *p) { return DRIVER(cuMemFreeHost(p)); }

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t n, enum cudaMemcpyKind kind, cudaStream_t stream) {
    switch (kind) {
    case cudaMemcpyHostToDevice:
        return DRIVER(cuMemcpyHtoDAsync((CUdeviceptr)dst, src, n, stream));
    case cudaMemcpyDeviceToHost:
        return DRIVER(cuMemcpyDtoHAsync(dst, (CUdeviceptr)src, n, stream));
    case cudaMemcpyDeviceToDevice:
        return DRIVER(cuMemcpyDtoDAsync((CUdeviceptr)dst, (CUdeviceptr)src, n, stream));
    case cudaMemcpyHostToHost:
        memcpy(dst, src, n);
        return cudaSuccess;
    default:
        return cudaErrorInvalidMemcpyDirection;
    }
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t n, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(dst, src, n, kind, NULL) ?: cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *p, int value, size_t n, cudaStream_t stream) {
    return DRIVER(cuMemsetD8Async((CUdeviceptr)p, value, n, stream));
}

cudaError_t cudaMemset(void *p, int value, size_t n) { return cudaMemsetAsync(p, value, n, NULL); }

cudaError_t cudaDeviceSynchronize(void) { return DRIVER(cuCtxSynchronize()); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned flags) { return DRIVER(cuStreamCreate(s, flags)); }
cudaError_t cudaStreamDestroy(cudaStream_t s) { return DRIVER(cuStreamDestroy(s)); }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return DRIVER(cuStreamSynchronize(s)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned flags) {
    return DRIVER(cuStreamWaitEvent(s, e, flags));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned flags) { return DRIVER(cuEventCreate(e, flags)); }
cudaError_t cudaEventCreate(cudaEvent_t *e) { return cudaEventCreateWithFlags(e, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t e) { return DRIVER(cuEventDestroy(e)); }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) { return DRIVER(cuEventRecord(e, s)); }
cudaError_t cudaEventSynchronize(cudaEvent_t e) { return DRIVER(cuEventSynchronize(e)); }

cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t function, void *data) {
    cudaError_t error = cudaStreamSynchronize(s);
    if (!error) function(data);
    return error;
}
