// Memory that the driver takes unasked: contexts, kernels' code and their stacks. No call says how
// much, so it is NVML's figure for this process less all that the records account for.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "limit.h"
#include <dlfcn.h>
#include <nvml.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

// What a context is taken to cost before it exists, and where NVML does not list this process.
#define ASSUMED_CONTEXT (512 * MiB)
enum { MAX_PROCESSES = 512 };

// The lock on the records guards these. They are written under it, and may be read without.
static struct {
    _Atomic uint64_t context; // the cost of the first context, or 0 until one has been measured
    uint64_t charged;         // the overhead that the account holds
    _Atomic time_t measured;  // when, in whole seconds
} cards[MAX_CARDS];

static void after_fork(void) { memset(cards, 0, sizeof cards); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

typedef struct {
    __typeof__(nvmlDeviceGetHandleByUUID) *device;
    __typeof__(nvmlDeviceGetComputeRunningProcesses_v3) *processes;
} Nvml;

// Two threads may both load it, which is harmless. A lock could deadlock with the loader's.
static Nvml open_nvml(void) {
    static _Atomic(void *) library;
    static atomic_bool tried;
    if (!tried) {
        void *opened = dlopen("libnvidia-ml.so.1", RTLD_NOW);
        __typeof__(nvmlInit_v2) *init = opened ? dlsym(opened, "nvmlInit_v2") : NULL;
        if (init && init() == NVML_SUCCESS) library = opened;
        tried = true;
    }
    if (!library) return (Nvml){0};
    return (Nvml){dlsym(library, "nvmlDeviceGetHandleByUUID"),
                  dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3")};
}

// Returns what NVML says that this process holds on the card, or 0 if it does not say.
static uint64_t listed_use(Nvml nvml, int card) {
    nvmlDevice_t device;
    if (!nvml.device || !nvml.processes || nvml.device(card_uuid(card), &device) != NVML_SUCCESS) return 0;
    unsigned count = MAX_PROCESSES;
    nvmlProcessInfo_t *processes = calloc(count, sizeof *processes);
    if (!processes || nvml.processes(device, &count, processes) != NVML_SUCCESS) count = 0;
    uint64_t bytes = 0;
    for (nvmlProcessInfo_t *p = processes; count > 0; p++, count--) {
        bool known = p->usedGpuMemory != (unsigned long long)NVML_VALUE_NOT_AVAILABLE;
        if (p->pid == (unsigned)getpid() && known) bytes += p->usedGpuMemory;
    }
    free(processes);
    return bytes;
}

static time_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec;
}

static int count_contexts(int card) {
    int count = 0;
    for (Record *record = first_record(); record; record = record->next)
        count += record->kind == CONTEXT && record->card == card;
    return count;
}

void measure_overhead(int card) {
    if (card == NO_CARD || card == STRAY) return;
    Nvml nvml = open_nvml();
    lock_records();

    // Other threads are charged before they allocate and after they free, so the larger of the
    // readings on both sides of NVML's covers whatever it saw of theirs.
    uint64_t before = own_use(card);
    uint64_t listed = listed_use(nvml, card);
    uint64_t recorded = MAX(before, own_use(card)) - cards[card].charged;

    int contexts = count_contexts(card);
    uint64_t overhead = listed > recorded ? listed - recorded : 0;
    if (!cards[card].context && contexts > 0) cards[card].context = overhead ? overhead / contexts : ASSUMED_CONTEXT;

    // NVML leaves out managed memory, and graphs that have yet to run.
    overhead = MAX(overhead, contexts * cards[card].context);
    adjust(card, overhead - cards[card].charged);
    cards[card].charged = overhead;
    cards[card].measured = now();
    unlock_records();
}

void measure_overhead_if_stale(int card) {
    if (card != STRAY && cards[card].measured != now()) measure_overhead(card);
}

uint64_t context_cost(int card) { return cards[card].context ? cards[card].context : ASSUMED_CONTEXT; }
