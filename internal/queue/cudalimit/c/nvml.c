// The wrapper of libnvidia-ml.so.1, so that a program which sizes itself by NVML sees the claim too.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "account.h"
#include <dlfcn.h>
#include <sys/param.h>
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

static __typeof__(nvmlDeviceGetUUID) *real_uuid;
static __typeof__(nvmlDeviceGetMemoryInfo) *real_memory;
static __typeof__(nvmlDeviceGetMemoryInfo_v2) *real_memory_v2;

__attribute__((constructor)) static void find_all(void) {
    real_uuid = dlsym(RTLD_NEXT, "nvmlDeviceGetUUID");
    real_memory = dlsym(RTLD_NEXT, "nvmlDeviceGetMemoryInfo");
    real_memory_v2 = dlsym(RTLD_NEXT, "nvmlDeviceGetMemoryInfo_v2");
    dlerror();
}

// Changes the figures of one of the job's cards, and reports whether the device is one.
static bool show_claim(nvmlDevice_t device, unsigned long long *total, unsigned long long *available) {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    if (!limited() || !real_uuid || real_uuid(device, uuid, sizeof uuid) != NVML_SUCCESS) return false;
    int card = card_named(uuid);
    if (card == STRAY) return false;
    *total = MIN(*total, claim());
    *available = MIN(*available, room_left(card));
    return true;
}

// berth itself shares out the whole card, also from inside a job, so it looks for these names first.
EXPORT nvmlReturn_t berth_nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    return real_memory ? real_memory(device, memory) : NVML_ERROR_FUNCTION_NOT_FOUND;
}

EXPORT nvmlReturn_t berth_nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    return real_memory_v2 ? real_memory_v2(device, memory) : NVML_ERROR_FUNCTION_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    nvmlReturn_t result = berth_nvmlDeviceGetMemoryInfo(device, memory);
    if (result == NVML_SUCCESS && show_claim(device, &memory->total, &memory->free))
        memory->used = memory->total - memory->free;
    return result;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    nvmlReturn_t result = berth_nvmlDeviceGetMemoryInfo_v2(device, memory);
    if (result == NVML_SUCCESS && show_claim(device, &memory->total, &memory->free)) {
        memory->reserved = 0;
        memory->used = memory->total - memory->free;
    }
    return result;
}
