// A context takes memory when it is made, and gives back all that it owns when it ends.
#include "limit.h"

// A context is not attempted with less room than this. Its true cost is known only afterwards.
#define LEAST_CONTEXT (64 * MiB)

// Ends a call that made a context, for which LEAST_CONTEXT has been charged. It reports false if
// the context does not fit after all, and the caller must end it.
static bool keep_context(int card, CUresult result, const CUcontext *context) {
    adjust(card, -LEAST_CONTEXT);
    if (card == NO_CARD || result != CUDA_SUCCESS) return true;
    lock_records();
    bool known = find_record(CONTEXT, (uint64_t)*context);
    if (!known) add_record((Record){.kind = CONTEXT, .key = (uint64_t)*context, .card = card, .owner = *context});
    unlock_records();
    measure_overhead(card);
    if (within_claim(card)) return true;
    report_refusal(card, 0);
    return false;
}

// Gives back what a context owned, once it has ended.
static void end_context(CUcontext context) {
    lock_records();
    Record *record = find_record(CONTEXT, (uint64_t)context);
    int card = record ? record->card : NO_CARD;
    unlock_records();
    if (card == NO_CARD) return;
    forget_context(context);
    refresh_pools(card, false);
    measure_overhead(card);
}

static CUresult destroyed(CUresult result, CUcontext context) {
    if (result == CUDA_SUCCESS) end_context(context);
    return result;
}

CUresult cuCtxDestroy(CUcontext context) { return destroyed(real.cuCtxDestroy(context), context); }
CUresult cuCtxDestroy_v2(CUcontext context) { return destroyed(real.cuCtxDestroy_v2(context), context); }

static CUresult created(int card, CUresult result, CUcontext *context) {
    if (keep_context(card, result, context)) return result;
    cuCtxDestroy_v2(*context);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuCtxCreate(CUcontext *out, unsigned flags, CUdevice device) {
    int card = card_of(device);
    if (!admit(card, LEAST_CONTEXT)) return CUDA_ERROR_OUT_OF_MEMORY;
    return created(card, real.cuCtxCreate(out, flags, device), out);
}

CUresult cuCtxCreate_v2(CUcontext *out, unsigned flags, CUdevice device) {
    int card = card_of(device);
    if (!admit(card, LEAST_CONTEXT)) return CUDA_ERROR_OUT_OF_MEMORY;
    return created(card, real.cuCtxCreate_v2(out, flags, device), out);
}

CUresult cuCtxCreate_v3(CUcontext *out, CUexecAffinityParam *params, int count, unsigned flags, CUdevice device) {
    int card = card_of(device);
    if (!admit(card, LEAST_CONTEXT)) return CUDA_ERROR_OUT_OF_MEMORY;
    return created(card, real.cuCtxCreate_v3(out, params, count, flags, device), out);
}

CUresult cuCtxCreate_v4(CUcontext *out, CUctxCreateParams *params, unsigned flags, CUdevice device) {
    int card = card_of(device);
    if (!admit(card, LEAST_CONTEXT)) return CUDA_ERROR_OUT_OF_MEMORY;
    return created(card, real.cuCtxCreate_v4(out, params, flags, device), out);
}

// The primary context of each card, since the calls that end one name only its device.
static _Atomic(CUcontext) primaries[MAX_CARDS + 1];

static bool primary_is_active(CUdevice device) {
    unsigned flags;
    int active;
    return real.cuDevicePrimaryCtxGetState(device, &flags, &active) == CUDA_SUCCESS && active;
}

static CUresult released(CUresult result, CUdevice device) {
    int card = result == CUDA_SUCCESS ? card_of(device) : NO_CARD;
    if (card != NO_CARD && !primary_is_active(device)) end_context(primaries[card]);
    return result;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return released(real.cuDevicePrimaryCtxRelease(device), device); }
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return released(real.cuDevicePrimaryCtxReset(device), device); }

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return released(real.cuDevicePrimaryCtxRelease_v2(device), device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    return released(real.cuDevicePrimaryCtxReset_v2(device), device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
    int card = card_of(device);
    if (card == NO_CARD || primary_is_active(device)) return real.cuDevicePrimaryCtxRetain(out, device);
    if (!admit(card, LEAST_CONTEXT)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = real.cuDevicePrimaryCtxRetain(out, device);
    if (result == CUDA_SUCCESS) primaries[card] = *out;
    if (keep_context(card, result, out)) return result;
    cuDevicePrimaryCtxRelease_v2(device);
    return CUDA_ERROR_OUT_OF_MEMORY;
}
