// client SCENARIO [LIBRARY...] is an ordinary CUDA program, which knows nothing of berth. Its
// scenarios expect a claim of 4 GiB on device 0, none on device 1, and contexts of 400 MiB.
// It opens the LIBRARY names in turn and uses the last, or with none, what it was linked with.
#include <cuda.h>
#include <dlfcn.h>
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MiB (1ull << 20)
#define GiB (1ull << 30)
#define ROOM (4 * GiB - 400 * MiB)

static void *library = RTLD_DEFAULT;

static void *symbol(const char *name) {
    void *function = dlsym(library, name);
    if (!function) fprintf(stderr, "%s\n", dlerror()), exit(1);
    return function;
}

#define TEXT(x) #x
#define CALL(f, ...) ((__typeof__(&f))symbol(TEXT(f)))(__VA_ARGS__)
#define EQUAL(got, want) equal(got, want, #got, __LINE__)
#define OK(f, ...) equal(CALL(f, __VA_ARGS__), 0, #f, __LINE__)
#define REFUSED(f, ...) equal(CALL(f, __VA_ARGS__), CUDA_ERROR_OUT_OF_MEMORY, #f, __LINE__)

static void equal(unsigned long long got, unsigned long long want, const char *what, int line) {
    if (got == want) return;
    fprintf(stderr, "client.c:%d: %s gave %llu, want %llu\n", line, what, got, want);
    exit(1);
}

static CUcontext context;
static CUdeviceptr p, q;

static void start(void) {
    OK(cuInit, 0);
    OK(cuDevicePrimaryCtxRetain, &context, 0);
    OK(cuCtxSetCurrent, context);
}

static size_t available(void) {
    size_t bytes, total;
    OK(cuMemGetInfo, &bytes, &total);
    return bytes;
}

static void plain(void) {
    start();
    size_t total;
    OK(cuDeviceTotalMem, &total, 0);
    EQUAL(total, ROOM);
    EQUAL(available(), ROOM);
    REFUSED(cuMemAlloc, &p, ROOM + 1);
    REFUSED(cuMemAlloc, &p, SIZE_MAX);
    OK(cuMemAlloc, &p, ROOM);
    REFUSED(cuMemAlloc, &q, 1);
    EQUAL(available(), 0);
    OK(cuMemFree, p);
    EQUAL(available(), ROOM);
    OK(cuMemAlloc, &p, GiB);
    OK(cuMemFreeAsync, p, NULL);
    EQUAL(available(), ROOM);
}

// As CUDA's runtime does, which gets even cuGetProcAddress through cuGetProcAddress.
static void lookup(void) {
    start();
    CUresult (*first)(const char *, void **, int, cuuint64_t);
    __typeof__(cuGetProcAddress) *second;
    __typeof__(cuMemAlloc) *allocate;
    OK(cuGetProcAddress, "cuGetProcAddress", (void **)&second, 12000, 0, NULL);
    EQUAL(second("cuMemAlloc", (void **)&allocate, 13000, 0, NULL), 0);
    EQUAL(allocate(&p, 5 * GiB), CUDA_ERROR_OUT_OF_MEMORY);
    EQUAL(allocate(&p, 3 * GiB), 0);
    EQUAL(second("cuGetProcAddress", (void **)&first, 11030, 0, NULL), 0);
    EQUAL(first == symbol("cuGetProcAddress"), 1);
}

static void kinds(void) {
    start();
    size_t pitch;
    REFUSED(cuMemAllocManaged, &p, 4 * GiB, CU_MEM_ATTACH_GLOBAL);
    REFUSED(cuMemAllocPitch, &p, &pitch, 1, 8 * MiB, 4); // each row is padded to 512 bytes
    OK(cuMemAllocManaged, &p, GiB, CU_MEM_ATTACH_GLOBAL);
    OK(cuMemAllocPitch, &q, &pitch, 1000, MiB, 4);
    EQUAL(available(), ROOM - 2 * GiB);
    OK(cuMemFree, p);
    OK(cuMemFree, q);

    CUarray flat, cube;
    CUmipmappedArray mipmap;
    CUDA_ARRAY_DESCRIPTOR square = {16384, 16384, CU_AD_FORMAT_FLOAT, 1};
    CUDA_ARRAY3D_DESCRIPTOR block = {1024, 1024, 256, CU_AD_FORMAT_FLOAT, 1};
    OK(cuArrayCreate, &flat, &square);
    OK(cuArray3DCreate, &cube, &block);
    OK(cuMipmappedArrayCreate, &mipmap, &block, 2);
    EQUAL(available(), ROOM - 3 * GiB - GiB / 8);
    REFUSED(cuArrayCreate, &flat, &square);
    REFUSED(cuArray3DCreate, &cube, &block);
    REFUSED(cuMipmappedArrayCreate, &mipmap, &block, 2);
    OK(cuArrayDestroy, flat);
    OK(cuArrayDestroy, cube);
    OK(cuMipmappedArrayDestroy, mipmap);
    EQUAL(available(), ROOM);
}

static void virtual(void) {
    start();
    CUmemAllocationProp device = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
    CUmemGenericAllocationHandle a, b, again;
    REFUSED(cuMemCreate, &a, 4 * GiB, &device, 0);
    OK(cuMemCreate, &a, GiB, &device, 0);
    OK(cuMemCreate, &b, GiB, &device, 0);
    OK(cuMemAddressReserve, &p, 3 * GiB, 0, 0, 0);
    OK(cuMemMap, p, GiB, 0, a, 0);
    OK(cuMemMap, p + GiB, GiB, 0, b, 0);
    OK(cuMemMap, p + 2 * GiB, GiB, 0, a, 0);
    OK(cuMemRelease, a);
    OK(cuMemRelease, b);
    REFUSED(cuMemAlloc, &q, 2 * GiB); // both are still mapped
    OK(cuMemUnmap, p, 2 * GiB);
    EQUAL(available(), ROOM - GiB);
    OK(cuMemRetainAllocationHandle, &again, (void *)(p + 2 * GiB));
    OK(cuMemUnmap, p + 2 * GiB, GiB);
    EQUAL(available(), ROOM - GiB);
    OK(cuMemRelease, again);
    EQUAL(available(), ROOM);
}

static void pools(void) {
    start();
    __typeof__(cuMemAllocAsync) *per_thread = symbol("cuMemAllocAsync_ptsz");
    REFUSED(cuMemAllocAsync, &p, 4 * GiB, NULL);
    EQUAL(per_thread(&p, 4 * GiB, NULL), CUDA_ERROR_OUT_OF_MEMORY);
    REFUSED(cuMemAllocAsync, &p, ROOM, NULL); // the pool rounds it up
    EQUAL(available(), ROOM);
    EQUAL(per_thread(&p, 3 * GiB, NULL), 0);
    OK(cuMemFreeAsync, p, NULL);
    EQUAL(available(), ROOM - 3 * GiB); // the pool keeps it
    OK(cuMemAllocAsync, &p, 2 * GiB, NULL);
    OK(cuMemFreeAsync, p, NULL);
    OK(cuMemAlloc, &p, 3 * GiB); // and gives it up when it is needed
    OK(cuMemFree, p);

    CUmemoryPool pool;
    CUmemPoolProps device = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
    OK(cuMemPoolCreate, &pool, &device);
    OK(cuMemAllocFromPoolAsync, &p, 2 * GiB, pool, NULL);
    REFUSED(cuMemAllocFromPoolAsync, &q, 2 * GiB, pool, NULL);
    REFUSED(cuMemAllocAsync, &q, 2 * GiB, NULL);
    OK(cuMemFreeAsync, p, NULL);
    OK(cuMemPoolDestroy, pool);
    EQUAL(available(), ROOM);
}

static void graphs(void) {
    start();
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec instance, other;
    CUDA_MEM_ALLOC_NODE_PARAMS step = {.poolProps.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}, .bytesize = 2 * GiB};
    OK(cuGraphCreate, &graph, 0);
    for (int i = 0; i < 5; i++) {
        OK(cuGraphAddMemAllocNode, &node, graph, NULL, 0, &step);
        OK(cuGraphAddMemFreeNode, &node, graph, NULL, 0, step.dptr);
    }
    OK(cuGraphInstantiate, &instance, graph, 0);
    REFUSED(cuMemAlloc, &p, 2 * GiB);
    OK(cuGraphLaunch, instance, NULL);
    EQUAL(available(), ROOM - 2 * GiB);
    OK(cuGraphExecDestroy, instance);
    EQUAL(available(), ROOM);
    OK(cuGraphAddMemAllocNode, &node, graph, NULL, 0, &step);
    OK(cuGraphAddMemAllocNode, &node, graph, NULL, 0, &step);
    REFUSED(cuGraphInstantiate, &other, graph, 0);
    OK(cuGraphDestroy, graph);
}

static void contexts(void) {
    start();
    CUcontext second, stray;
    REFUSED(cuDevicePrimaryCtxRetain, &stray, 1);
    OK(cuCtxCreate, &second, NULL, 0, 0);
    OK(cuMemAlloc, &p, 3 * GiB);
    EQUAL(available(), ROOM - 400 * MiB - 3 * GiB);
    REFUSED(cuCtxCreate, &stray, NULL, 0, 0);
    OK(cuCtxDestroy, second);
    EQUAL(available(), ROOM);

    OK(cuMemAlloc, &p, ROOM);
    OK(cuDevicePrimaryCtxRetain, &context, 0);
    OK(cuDevicePrimaryCtxRelease, 0);
    EQUAL(available(), 0);
    OK(cuDevicePrimaryCtxRelease, 0);
    start();
    EQUAL(available(), ROOM);
}

// A call that the driver itself refuses costs nothing. The test makes the first two fail.
static void failures(void) {
    start();
    REFUSED(cuMemAlloc, &p, GiB);
    EQUAL(available(), ROOM);
    OK(cuMemAlloc, &p, GiB);
    EQUAL(CALL(cuMemFree, p), CUDA_ERROR_UNKNOWN);
    EQUAL(available(), ROOM - GiB);
    OK(cuMemFree, p);
    EQUAL(available(), ROOM);
}

static void nvml(void) {
    start();
    OK(cuMemAlloc, &p, GiB);
    library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    nvmlDevice_t device;
    nvmlMemory_t memory;
    nvmlMemory_v2_t memory2 = {nvmlMemory_v2};
    EQUAL(CALL(nvmlInit), 0);
    OK(nvmlDeviceGetHandleByIndex, 0, &device);
    OK(nvmlDeviceGetMemoryInfo, device, &memory);
    OK(nvmlDeviceGetMemoryInfo_v2, device, &memory2);
    EQUAL(memory.total, 4 * GiB);
    EQUAL(memory.free, ROOM - GiB);
    EQUAL(memory2.used, GiB + 400 * MiB);
    OK(nvmlDeviceGetHandleByIndex, 1, &device);
    OK(nvmlDeviceGetMemoryInfo, device, &memory);
    EQUAL(memory.total, 24 * GiB);
}

// Without NVML's figure, a context is taken to cost 512 MiB.
static void unlisted(void) {
    start();
    EQUAL(available(), 4 * GiB - 512 * MiB);
}

static atomic_int held, refusals;

static void *churn(void *unused) {
    OK(cuCtxSetCurrent, context);
    for (int i = 0; i < 300; i++) {
        CUdeviceptr mine;
        if (CALL(cuMemAlloc, &mine, GiB)) {
            refusals++;
            continue;
        }
        EQUAL(++held <= 3, 1);
        usleep(50);
        held--;
        OK(cuMemFree, mine);
    }
    return NULL;
}

static void threads(void) {
    start();
    pthread_t all[8];
    for (int i = 0; i < 8; i++) pthread_create(&all[i], NULL, churn, NULL);
    for (int i = 0; i < 8; i++) pthread_join(all[i], NULL);
    EQUAL(available(), ROOM);
}

// Six forked children with a context each race for 512 MiB, of which three fit. They are then
// killed, and all comes back.
static void race(void) {
    int ready[2], go[2];
    pid_t children[6];
    char byte, admitted = 0;
    EQUAL(pipe(ready) || pipe(go), 0);
    for (int i = 0; i < 6; i++) {
        if ((children[i] = fork())) continue;
        close(go[1]);
        start();
        EQUAL(write(ready[1], "", 1), 1);
        EQUAL(read(go[0], &byte, 1), 0);
        byte = CALL(cuMemAlloc, &p, 512 * MiB) == CUDA_SUCCESS;
        EQUAL(write(ready[1], &byte, 1), 1);
        sleep(600);
    }
    for (int i = 0; i < 6; i++) EQUAL(read(ready[0], &byte, 1), 1);
    close(go[1]);
    for (int i = 0; i < 6; i++) EQUAL(read(ready[0], &byte, 1), 1), admitted += byte;
    for (int i = 0; i < 6; i++) kill(children[i], SIGKILL), waitpid(children[i], NULL, 0);
    EQUAL(admitted, 3);
    start();
    EQUAL(available(), ROOM);
}

// A data loader's worker neither takes its parent's use with it nor adds to it.
static void forks(void) {
    start();
    OK(cuMemAlloc, &p, GiB);
    pid_t child = fork();
    if (!child) {
        for (int fd = 3; fd < 64; fd++) close(fd);
        _exit(0);
    }
    waitpid(child, NULL, 0);
    EQUAL(available(), ROOM - GiB);
}

// Prints the nanoseconds of an allocation and its free, at best.
static void speed(void) {
    start();
    __typeof__(cuMemAlloc) *allocate = symbol("cuMemAlloc_v2");
    __typeof__(cuMemFree) *release = symbol("cuMemFree_v2");
    double best = 1e18;
    for (int turn = 0; turn < 20; turn++) {
        struct timespec from, to;
        clock_gettime(CLOCK_MONOTONIC, &from);
        for (int i = 0; i < 1000; i++) EQUAL(allocate(&p, 4 * MiB) || release(p), 0);
        clock_gettime(CLOCK_MONOTONIC, &to);
        double each = ((to.tv_sec - from.tv_sec) * 1e9 + (to.tv_nsec - from.tv_nsec)) / 1000;
        if (each < best) best = each;
    }
    printf("%.0f\n", best);
}

// For each line "SYMBOL" or "NAME VERSION FLAGS", prints the file of the function that it gives,
// and its symbol. It needs no device.
static void where(void) {
    char line[256], name[128];
    int version, flags;
    while (fgets(line, sizeof line, stdin)) {
        void *function = NULL;
        if (sscanf(line, "%127s %d %d", name, &version, &flags) == 1) function = dlsym(library, name);
        else CALL(cuGetProcAddress, name, &function, version, flags, NULL);
        Dl_info info = {0};
        Dl_info wrapper = {0};
        dladdr(function, &info);
        dladdr(symbol("cuMemAlloc_v2"), &wrapper);
        const char *owner = !function ? "none" : info.dli_fbase == wrapper.dli_fbase ? "wrapper" : "driver";
        printf("%s %s\n", owner, info.dli_sname ? info.dli_sname : "?");
    }
}

int main(int argc, char **argv) {
    for (int i = 2; i < argc; i++) library = dlopen(argv[i], RTLD_NOW);
    if (argc > 2 && !library) return fprintf(stderr, "%s\n", dlerror()), 1;
#define SCENARIO(name) if (!strcmp(argv[1], #name)) return name(), 0
    SCENARIO(plain);
    SCENARIO(lookup);
    SCENARIO(kinds);
    SCENARIO(virtual);
    SCENARIO(pools);
    SCENARIO(graphs);
    SCENARIO(contexts);
    SCENARIO(failures);
    SCENARIO(nvml);
    SCENARIO(unlisted);
    SCENARIO(threads);
    SCENARIO(race);
    SCENARIO(forks);
    SCENARIO(speed);
    SCENARIO(where);
    return 2;
}
