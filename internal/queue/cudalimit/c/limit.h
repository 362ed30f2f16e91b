// The wrapper of libcuda.so.1. It defines only the calls that take, give back or report device
// memory. The loader finds all others in the real driver, so a kernel launch never passes here.
//
// Each call that takes memory charges the job's account first, and is refused with CUDA's own
// error if the claim has no room. A record of what it took lets the matching call give it back.
#pragma once
#include "account.h"

// With this the header also declares each call's older and per-thread forms, under their
// symbols' own names.
#define __CUDA_API_VERSION_INTERNAL
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

// The calls that are wrapped: the symbol, the name that cuGetProcAddress knows it by, the CUDA
// version from which that name means this symbol, and the default stream that it is for.
typedef enum { ANY_STREAM, LEGACY, PER_THREAD } DefaultStream;
#define WRAPPED(X)                                                                             \
    X(cuGetProcAddress, cuGetProcAddress, 11030, ANY_STREAM)                                   \
    X(cuGetProcAddress_v2, cuGetProcAddress, 12000, ANY_STREAM)                                \
    X(cuDeviceTotalMem_v2, cuDeviceTotalMem, 3020, ANY_STREAM)                                 \
    X(cuMemGetInfo_v2, cuMemGetInfo, 3020, ANY_STREAM)                                         \
    X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 7000, ANY_STREAM)                    \
    X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, ANY_STREAM)                  \
    X(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, ANY_STREAM)              \
    X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, ANY_STREAM)                      \
    X(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, ANY_STREAM)                  \
    X(cuCtxCreate, cuCtxCreate, 2000, ANY_STREAM)                                              \
    X(cuCtxCreate_v2, cuCtxCreate, 3020, ANY_STREAM)                                           \
    X(cuCtxCreate_v3, cuCtxCreate, 11040, ANY_STREAM)                                          \
    X(cuCtxCreate_v4, cuCtxCreate, 12050, ANY_STREAM)                                          \
    X(cuCtxDestroy, cuCtxDestroy, 2000, ANY_STREAM)                                            \
    X(cuCtxDestroy_v2, cuCtxDestroy, 4000, ANY_STREAM)                                         \
    X(cuMemAlloc, cuMemAlloc, 2000, ANY_STREAM)                                                \
    X(cuMemAlloc_v2, cuMemAlloc, 3020, ANY_STREAM)                                             \
    X(cuMemAllocPitch, cuMemAllocPitch, 2000, ANY_STREAM)                                      \
    X(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, ANY_STREAM)                                   \
    X(cuMemAllocManaged, cuMemAllocManaged, 6000, ANY_STREAM)                                  \
    X(cuMemFree_v2, cuMemFree, 3020, ANY_STREAM)                                               \
    X(cuMemFreeAsync, cuMemFreeAsync, 11020, LEGACY)                                           \
    X(cuMemFreeAsync_ptsz, cuMemFreeAsync, 11020, PER_THREAD)                                  \
    X(cuArrayCreate, cuArrayCreate, 2000, ANY_STREAM)                                          \
    X(cuArrayCreate_v2, cuArrayCreate, 3020, ANY_STREAM)                                       \
    X(cuArray3DCreate, cuArray3DCreate, 2000, ANY_STREAM)                                      \
    X(cuArray3DCreate_v2, cuArray3DCreate, 3020, ANY_STREAM)                                   \
    X(cuArrayDestroy, cuArrayDestroy, 2000, ANY_STREAM)                                        \
    X(cuMipmappedArrayCreate, cuMipmappedArrayCreate, 5000, ANY_STREAM)                        \
    X(cuMipmappedArrayDestroy, cuMipmappedArrayDestroy, 5000, ANY_STREAM)                      \
    X(cuMemCreate, cuMemCreate, 10020, ANY_STREAM)                                             \
    X(cuMemRelease, cuMemRelease, 10020, ANY_STREAM)                                           \
    X(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, ANY_STREAM)             \
    X(cuMemMap, cuMemMap, 10020, ANY_STREAM)                                                   \
    X(cuMemUnmap, cuMemUnmap, 10020, ANY_STREAM)                                               \
    X(cuMemAllocAsync, cuMemAllocAsync, 11020, LEGACY)                                         \
    X(cuMemAllocAsync_ptsz, cuMemAllocAsync, 11020, PER_THREAD)                                \
    X(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, 11020, LEGACY)                         \
    X(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync, 11020, PER_THREAD)                \
    X(cuMemPoolCreate, cuMemPoolCreate, 11020, ANY_STREAM)                                     \
    X(cuMemPoolTrimTo, cuMemPoolTrimTo, 11020, ANY_STREAM)                                     \
    X(cuMemPoolDestroy, cuMemPoolDestroy, 11020, ANY_STREAM)                                   \
    X(cuGraphInstantiate, cuGraphInstantiate, 10000, ANY_STREAM)                               \
    X(cuGraphInstantiate_v2, cuGraphInstantiate, 11000, ANY_STREAM)                            \
    X(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040, ANY_STREAM)             \
    X(cuGraphInstantiateWithParams, cuGraphInstantiateWithParams, 12000, LEGACY)               \
    X(cuGraphInstantiateWithParams_ptsz, cuGraphInstantiateWithParams, 12000, PER_THREAD)      \
    X(cuGraphExecDestroy, cuGraphExecDestroy, 10000, ANY_STREAM)

// The calls that the wrapper only makes.
#define USED(X)                                                                                \
    X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxPushCurrent_v2) X(cuCtxPopCurrent_v2)          \
    X(cuDeviceGetCount) X(cuDeviceGetUuid_v2) X(cuDevicePrimaryCtxGetState)                    \
    X(cuStreamGetCtx) X(cuStreamIsCapturing) X(cuStreamSynchronize)                            \
    X(cuDeviceGetMemPool) X(cuDeviceGetDefaultMemPool) X(cuMemPoolGetAttribute)                \
    X(cuGraphGetNodes) X(cuGraphNodeGetType) X(cuGraphChildGraphNodeGetGraph)                  \
    X(cuGraphMemAllocNodeGetParams) X(cuGraphMemFreeNodeGetParams) X(cuDeviceGraphMemTrim)

// real holds the driver's own functions. One that the driver lacks says NOT_SUPPORTED.
#define FIELD(symbol, ...) __typeof__(symbol) *symbol;
typedef struct { WRAPPED(FIELD) USED(FIELD) } Driver;
extern Driver real;

// records.c
typedef enum { POINTER, ARRAY, HANDLE, MAPPING, CONTEXT, POOL, GRAPH /* and up: see graphs.c */ } Kind;
typedef struct Record {
    Kind kind;
    uint64_t key;          // the pointer or handle
    int card;
    uint64_t bytes;        // what it is charged; for a mapping, its length
    CUcontext owner;       // the context that it ends with, or NULL
    int references;        // a handle's: the program's and its mappings'
    CUdevice device;       // a graph's
    struct Record *link;   // a mapping's handle
    struct Record *previous, *next;
} Record;

// The functions up to unlock_records need the lock.
void lock_records(void);
Record *add_record(Record record); // NULL if the host is out of memory
Record *find_record(Kind kind, uint64_t key);
Record *first_record(void);
void unlist_record(Record *record); // it can no longer be found, and is the caller's to free
void unlock_records(void);

// Ends a call that has been charged: records what it made, or gives the charge back if it failed.
CUresult settle(CUresult result, Record made);

// A call that frees takes the record out first, since another thread may get the same pointer
// as soon as the driver has it back. It then gives the charge back, or restores the record.
Record *take_record(Kind kind, uint64_t key);
CUresult settle_free(CUresult result, Record *taken);

// Gives back all that ended with a context.
void forget_context(CUcontext context);

// devices.c
int card_of(CUdevice device);
int card_at(const CUmemLocation *location);
int current_card(CUcontext *context);
bool admit(int card, uint64_t bytes); // charge, after getting back what pools hold idle if need be
uint64_t rounded(uint64_t bytes);     // what the driver takes for a request

// overhead.c
void measure_overhead(int card);
void measure_overhead_if_stale(int card);
uint64_t context_cost(int card);

// pools.c
void refresh_pools(int card, bool trim);
