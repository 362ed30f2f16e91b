// Which card a call is about, whether it has room, and how large it says that it is.
#include "limit.h"
#include <stdatomic.h>
#include <stdio.h>
#include <sys/param.h>

enum { MAX_ORDINALS = 128 };

// Within this much of the claim, it is worth asking NVML what the driver has taken unasked.
#define NEAR_CLAIM (1024 * MiB)

int card_of(CUdevice device) {
    static atomic_int known[MAX_ORDINALS]; // the card plus 1, or 0 until the driver has been asked
    if (!limited() || device < 0 || device >= MAX_ORDINALS) return NO_CARD;
    if (known[device]) return known[device] - 1;

    CUuuid uuid;
    if (real.cuDeviceGetUuid_v2(&uuid, device) != CUDA_SUCCESS) return NO_CARD;
    char text[40], *end = text;
    for (int i = 0; i < 16; i++) {
        if (i == 4 || i == 6 || i == 8 || i == 10) *end++ = '-';
        end += snprintf(end, 3, "%02x", (unsigned char)uuid.bytes[i]);
    }
    known[device] = card_named(text) + 1;
    return known[device] - 1;
}

int card_at(const CUmemLocation *location) {
    return location->type == CU_MEM_LOCATION_TYPE_DEVICE ? card_of(location->id) : NO_CARD;
}

int current_card(CUcontext *context) {
    CUdevice device;
    *context = NULL;
    if (!limited() || real.cuCtxGetCurrent(context) != CUDA_SUCCESS || !*context) return NO_CARD;
    return real.cuCtxGetDevice(&device) == CUDA_SUCCESS ? card_of(device) : NO_CARD;
}

// Small allocations share the driver's pages of 2 MiB, and a larger one takes whole pages.
uint64_t rounded(uint64_t bytes) {
    if (bytes > claim()) return bytes;
    return bytes > MiB ? roundup(bytes, 2 * MiB) : roundup(bytes, 512);
}

bool admit(int card, uint64_t bytes) {
    if (card == NO_CARD) return true;
    if (card == STRAY) return false;
    if (own_use(card) + bytes + NEAR_CLAIM > claim()) measure_overhead_if_stale(card);
    if (charge(card, bytes)) return true;
    refresh_pools(card, true);
    if (charge(card, bytes)) return true;
    report_refusal(card, bytes);
    return false;
}

// The card is the claim less a context. vLLM, for one, refuses to start unless nearly all of a
// card is free, which it would never be if the context counted.
static size_t total_of(int card, size_t real_total) {
    if (card == STRAY) return real_total;
    return MIN(real_total, claim() - MIN(claim(), context_cost(card)));
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    CUresult result = real.cuDeviceTotalMem_v2(bytes, device);
    int card = result == CUDA_SUCCESS ? card_of(device) : NO_CARD;
    if (card != NO_CARD) *bytes = total_of(card, *bytes);
    return result;
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
    CUcontext context;
    CUresult result = real.cuMemGetInfo_v2(available, total);
    int card = result == CUDA_SUCCESS ? current_card(&context) : NO_CARD;
    if (card == NO_CARD) return result;
    refresh_pools(card, false);
    measure_overhead_if_stale(card);
    if (available) *available = MIN(total_of(card, *available), room_left(card));
    if (total) *total = total_of(card, *total);
    return result;
}
