// Plain, pitched and managed memory, and arrays. All of them belong to the current context.
#include "limit.h"
#include <sys/param.h>

// Charges the current device for something about to be made, and fills in its record.
static bool admit_here(Record *record, Kind kind, uint64_t bytes) {
    *record = (Record){.kind = kind, .bytes = rounded(bytes)};
    record->card = current_card(&record->owner);
    return admit(record->card, record->bytes);
}

static CUresult settle_pointer(CUresult result, Record record, const CUdeviceptr *pointer) {
    if (result == CUDA_SUCCESS) record.key = *pointer;
    return settle(result, record);
}

static uint64_t product(uint64_t a, uint64_t b) {
    uint64_t result;
    return __builtin_mul_overflow(a, b, &result) ? UINT64_MAX : result;
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t bytes) {
    Record record;
    if (!admit_here(&record, POINTER, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    return settle_pointer(real.cuMemAlloc_v2(out, bytes), record, out);
}

// Managed memory counts in full, since all of it may move to the device.
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t bytes, unsigned flags) {
    Record record;
    if (!admit_here(&record, POINTER, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    return settle_pointer(real.cuMemAllocManaged(out, bytes, flags), record, out);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *out, size_t *pitch, size_t width, size_t height, unsigned element) {
    Record record;
    if (!admit_here(&record, POINTER, product(MAX(width, roundup(width, 512)), height)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = real.cuMemAllocPitch_v2(out, pitch, width, height, element);
    if (result == CUDA_SUCCESS) {
        uint64_t taken = rounded(*pitch * height);
        adjust(record.card, taken - record.bytes);
        record.bytes = taken;
    }
    return settle_pointer(result, record, out);
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
    Record *record = take_record(POINTER, pointer);
    return settle_free(real.cuMemFree_v2(pointer), record);
}

// These also free what cuMemAlloc made. What a pool made has no record of its own.
CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    Record *record = take_record(POINTER, pointer);
    return settle_free(real.cuMemFreeAsync(pointer, stream), record);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr pointer, CUstream stream) {
    Record *record = take_record(POINTER, pointer);
    return settle_free(real.cuMemFreeAsync_ptsz(pointer, stream), record);
}

// The packed, planar and compressed formats take two bytes a channel or less.
static uint64_t channel_bytes(CUarray_format format) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8: return 1;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT: return 4;
    default: return 2;
    }
}

// A sparse or deferred array gets its memory from cuMemCreate. Each level of a mipmap halves
// every dimension but the number of layers.
static uint64_t array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t total = 0;
    for (unsigned level = 0; level < MIN(MAX(levels, 1), 64) && total <= claim(); level++) {
        uint64_t bytes = channel_bytes(shape->Format) * shape->NumChannels;
        bytes = product(bytes, MAX(shape->Width >> level, 1));
        bytes = product(bytes, MAX(shape->Height >> level, 1));
        bytes = product(bytes, MAX(layered ? shape->Depth : shape->Depth >> level, 1));
        total += bytes;
    }
    return total;
}

CUresult cuArray3DCreate_v2(CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    Record record;
    if (!admit_here(&record, ARRAY, array_bytes(shape, 1))) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = real.cuArray3DCreate_v2(out, shape);
    if (result == CUDA_SUCCESS) record.key = (uint64_t)*out;
    return settle(result, record);
}

CUresult cuArrayCreate_v2(CUarray *out, const CUDA_ARRAY_DESCRIPTOR *flat) {
    if (!flat) return real.cuArrayCreate_v2(out, flat);
    CUDA_ARRAY3D_DESCRIPTOR shape = {flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
    Record record;
    if (!admit_here(&record, ARRAY, array_bytes(&shape, 1))) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = real.cuArrayCreate_v2(out, flat);
    if (result == CUDA_SUCCESS) record.key = (uint64_t)*out;
    return settle(result, record);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    Record record;
    if (!admit_here(&record, ARRAY, array_bytes(shape, levels))) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = real.cuMipmappedArrayCreate(out, shape, levels);
    if (result == CUDA_SUCCESS) record.key = (uint64_t)*out;
    return settle(result, record);
}

CUresult cuArrayDestroy(CUarray array) {
    Record *record = take_record(ARRAY, (uint64_t)array);
    return settle_free(real.cuArrayDestroy(array), record);
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) {
    Record *record = take_record(ARRAY, (uint64_t)array);
    return settle_free(real.cuMipmappedArrayDestroy(array), record);
}

// The calls from before CUDA 3.2, with 32-bit sizes, are refused so that they are no way round.
#pragma GCC diagnostic ignored "-Wunused-parameter"
CUresult cuMemAlloc(CUdeviceptr_v1 *out, unsigned bytes) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuArrayCreate(CUarray *out, const CUDA_ARRAY_DESCRIPTOR_v1 *shape) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuArray3DCreate(CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR_v1 *shape) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuMemAllocPitch(CUdeviceptr_v1 *out, unsigned *pitch, unsigned width, unsigned height, unsigned element) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
