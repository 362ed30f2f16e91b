// Stream-ordered pools. A pool keeps what is freed to it, so the charge is for what the pool has
// reserved and not for each allocation. It shrinks by itself when a stream is synchronised, which is
// not wrapped; the charge follows at the process's next refusal, trim, or question about memory.
#include "limit.h"

static uint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which) {
    cuuint64_t bytes;
    return real.cuMemPoolGetAttribute(pool, which, &bytes) == CUDA_SUCCESS ? bytes : 0;
}

// Sets a pool's charge to what it has reserved, and gives back what was charged in advance.
// It needs the lock.
static void refresh(Record *pool, uint64_t advance) {
    uint64_t reserved = attribute((CUmemoryPool)pool->key, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    adjust(pool->card, reserved - pool->bytes - advance);
    pool->bytes = reserved;
}

static void refresh_pool(CUmemoryPool pool, uint64_t advance) {
    lock_records();
    Record *record = find_record(POOL, (uint64_t)pool);
    if (record) refresh(record, advance);
    unlock_records();
}

void refresh_pools(int card, bool trim) {
    lock_records();
    for (Record *record = first_record(); record; record = record->next) {
        if (record->kind != POOL || record->card != card) continue;
        if (trim) real.cuMemPoolTrimTo((CUmemoryPool)record->key, 0);
        refresh(record, 0);
    }
    unlock_records();
}

// A pool that the program did not create is some device's default, or else is on the host.
static int card_of_default_pool(CUmemoryPool pool) {
    int count = 0;
    real.cuDeviceGetCount(&count);
    for (CUdevice device = 0; device < count; device++) {
        CUmemoryPool candidate;
        if (real.cuDeviceGetDefaultMemPool(&candidate, device) != CUDA_SUCCESS) continue;
        if (candidate == pool) return card_of(device);
    }
    return NO_CARD;
}

static int card_of_pool(CUmemoryPool pool) {
    lock_records();
    Record *record = find_record(POOL, (uint64_t)pool);
    if (!record) record = add_record((Record){.kind = POOL, .key = (uint64_t)pool, .card = card_of_default_pool(pool)});
    int card = record ? record->card : NO_CARD;
    unlock_records();
    return card;
}

// While a stream is captured, an allocation only adds a node to a graph. See graphs.c.
static bool is_captured(CUstream stream) {
    CUstreamCaptureStatus status;
    return real.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS && status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Finds the pool that cuMemAllocAsync uses: the current one of the stream's device.
static CUresult pool_of_stream(CUstream stream, CUmemoryPool *pool) {
    CUcontext context;
    CUdevice device;
    CUresult result = real.cuStreamGetCtx(stream, &context);
    if (result == CUDA_SUCCESS) result = real.cuCtxPushCurrent_v2(context);
    if (result != CUDA_SUCCESS) return result;
    result = real.cuCtxGetDevice(&device);
    real.cuCtxPopCurrent_v2(&context);
    return result == CUDA_SUCCESS ? real.cuDeviceGetMemPool(pool, device) : result;
}

// The stream must be one that means the same to the legacy calls, which are the ones used here.
static CUresult allocate(CUdeviceptr *out, size_t bytes, CUmemoryPool pool, CUstream stream) {
    int card = card_of_pool(pool);
    if (card == NO_CARD) return real.cuMemAllocFromPoolAsync(out, bytes, pool, stream);

    uint64_t reserved = attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    uint64_t used = attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
    uint64_t idle = reserved > used ? reserved - used : 0;
    uint64_t advance = bytes > idle ? rounded(bytes) : 0;
    if (advance > 0 && !charge(card, advance)) {
        // What was freed on this stream can be trimmed only once the stream has got that far.
        if (idle > 0) real.cuStreamSynchronize(stream);
        if (!admit(card, advance)) return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUresult result = real.cuMemAllocFromPoolAsync(out, bytes, pool, stream);
    refresh_pool(pool, advance);

    // A pool may grow by more than was asked of it.
    bool grew = attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) > reserved + advance;
    if (result != CUDA_SUCCESS || !grew || within_claim(card)) return result;
    report_refusal(card, 0);
    real.cuMemFreeAsync(*out, stream);
    real.cuStreamSynchronize(stream);
    refresh_pools(card, true);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUstream per_thread(CUstream stream) { return stream ? stream : CU_STREAM_PER_THREAD; }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *out, size_t bytes, CUmemoryPool pool, CUstream stream) {
    if (!limited() || !pool || is_captured(stream)) return real.cuMemAllocFromPoolAsync(out, bytes, pool, stream);
    return allocate(out, bytes, pool, stream);
}

CUresult cuMemAllocAsync(CUdeviceptr *out, size_t bytes, CUstream stream) {
    if (!limited() || is_captured(stream)) return real.cuMemAllocAsync(out, bytes, stream);
    CUmemoryPool pool;
    CUresult result = pool_of_stream(stream, &pool);
    return result == CUDA_SUCCESS ? allocate(out, bytes, pool, stream) : result;
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *out, size_t bytes, CUmemoryPool pool, CUstream stream) {
    return cuMemAllocFromPoolAsync(out, bytes, pool, per_thread(stream));
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *out, size_t bytes, CUstream stream) {
    return cuMemAllocAsync(out, bytes, per_thread(stream));
}

CUresult cuMemPoolCreate(CUmemoryPool *out, const CUmemPoolProps *properties) {
    CUresult result = real.cuMemPoolCreate(out, properties);
    if (result != CUDA_SUCCESS) return result;
    return settle(result, (Record){.kind = POOL, .key = (uint64_t)*out, .card = card_at(&properties->location)});
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
    CUresult result = real.cuMemPoolTrimTo(pool, keep);
    refresh_pool(pool, 0);
    return result;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    Record *record = take_record(POOL, (uint64_t)pool);
    return settle_free(real.cuMemPoolDestroy(pool), record);
}
