// Virtual memory. A handle's memory lasts until its last release and its last unmapping, in either
// order. The lock is held over each call, so that the records change in the driver's own order.
#include "limit.h"
#include <stdlib.h>

static void drop_reference(Record *handle) {
    handle->references--;
    if (handle->references > 0) return;
    unlist_record(handle);
    adjust(handle->card, -handle->bytes);
    free(handle);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    Record record = {.kind = HANDLE, .card = NO_CARD, .bytes = bytes, .references = 1};
    if (properties) record.card = card_at(&properties->location);
    if (!admit(record.card, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = real.cuMemCreate(out, bytes, properties, flags);
    if (result == CUDA_SUCCESS) record.key = *out;
    return settle(result, record);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    lock_records();
    CUresult result = real.cuMemRelease(handle);
    Record *record = result == CUDA_SUCCESS ? find_record(HANDLE, handle) : NULL;
    if (record) drop_reference(record);
    unlock_records();
    return result;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address) {
    lock_records();
    CUresult result = real.cuMemRetainAllocationHandle(out, address);
    Record *record = result == CUDA_SUCCESS ? find_record(HANDLE, *out) : NULL;
    if (record) record->references++;
    unlock_records();
    return result;
}

// A mapping of an imported handle, which its maker is charged for, is recorded with no link.
CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    lock_records();
    CUresult result = real.cuMemMap(start, bytes, offset, handle, flags);
    if (result == CUDA_SUCCESS) {
        Record *mapped = find_record(HANDLE, handle);
        if (mapped) mapped->references++;
        add_record((Record){.kind = MAPPING, .key = start, .card = NO_CARD, .bytes = bytes, .link = mapped});
    }
    unlock_records();
    return result;
}

// One call may unmap several mappings that lie end to end.
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    lock_records();
    CUresult result = real.cuMemUnmap(start, bytes);
    for (CUdeviceptr at = start; result == CUDA_SUCCESS && at < start + bytes;) {
        Record *mapping = find_record(MAPPING, at);
        if (!mapping) break;
        at += mapping->bytes;
        if (mapping->link) drop_reference(mapping->link);
        unlist_record(mapping);
        free(mapping);
    }
    unlock_records();
    return result;
}
