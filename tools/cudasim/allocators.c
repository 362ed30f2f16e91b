// The other ways to take device memory: more contexts, pitched and managed memory, arrays,
// stream-ordered pools and graphs. Pools and graphs take room, but their addresses hold no data.
#include "driver.h"
#include <sys/mman.h>

#define POOL_CHUNK (32 * MiB)
enum { PITCH = 512, MAX_NODES = 256 };

// Contexts

CUresult cuCtxCreate(CUcontext *out, CUctxCreateParams *params, unsigned flags, CUdevice device) {
    {
        ENTER(HEALTH);
        VALID(out && !params);
        int gpu;
        TRY(gpu_of(device, &gpu));
        if (is_taken(gpu)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
        uint64_t cost = sim_size(getenv("CUDASIM_CONTEXT") ?: "400MiB");
        if (!sim_charge(gpu, cost)) return CUDA_ERROR_OUT_OF_MEMORY;
        Context *c = new_object(sizeof *c);
        *c = (Context){.ordinal = device, .gpu = gpu, .retains = 1, .cost = cost, .legacy.object.owner = c};
        track(CONTEXT, &c->object, (uint64_t)c, 1, c);
        *out = (CUcontext)c;
    }
    return cuCtxPushCurrent(*out);
}

CUresult cuCtxDestroy(CUcontext context) {
    {
        ENTER(INIT);
        Context LOOKUP(c, CONTEXT, context, CUDA_ERROR_INVALID_CONTEXT);
        finish_context(c);
        c->retains = 0;
        for (Kind k = CONTEXT; k <= PINNED; k++)
            each_owned(k, c, k >= MAPPING ? free_memory : untrack, 0, UINT64_MAX);
        sim_charge(c->gpu, -c->cost);
        if (current() != c) return CUDA_SUCCESS;
    }
    return cuCtxPopCurrent(NULL);
}

// Memory that is cuMemAlloc's under another name. An array's handle is its address.

CUresult cuMemAllocPitch(CUdeviceptr *out, size_t *pitch, size_t width, size_t height, unsigned element) {
    *pitch = roundup(width, PITCH);
    return cuMemAlloc(out, *pitch * height);
}

CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags) { return cuMemAlloc(out, size); }

static size_t level_size(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned level) {
    size_t element = shape->NumChannels * (shape->Format == CU_AD_FORMAT_FLOAT ? 4 : 1);
    return element * MAX(shape->Width >> level, 1) * MAX(shape->Height >> level, 1) * MAX(shape->Depth >> level, 1);
}

CUresult cuArray3DCreate(CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    return cuMemAlloc((CUdeviceptr *)out, level_size(shape, 0));
}

CUresult cuArrayCreate(CUarray *out, const CUDA_ARRAY_DESCRIPTOR *flat) {
    return cuArray3DCreate(out, &(CUDA_ARRAY3D_DESCRIPTOR){flat->Width, flat->Height, 0, flat->Format, flat->NumChannels});
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    size_t size = 0;
    for (unsigned level = 0; level < levels; level++) size += level_size(shape, level);
    return cuMemAlloc((CUdeviceptr *)out, size);
}

CUresult cuArrayDestroy(CUarray array) { return cuMemFree((CUdeviceptr)array); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return cuMemFree((CUdeviceptr)array); }

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address) {
    ENTER(HEALTH);
    Mapping *m = find(MAPPING, (uint64_t)address, 1);
    VALID(out && m && !m->object.owner);
    REQUIRE(!find(HANDLE, (uint64_t)m->block, 1), CUDA_ERROR_NOT_SUPPORTED, "only a released handle is simulated");
    m->block->references++;
    track(HANDLE, &m->block->object, *out = (uint64_t)m->block, 1, NULL);
    return CUDA_SUCCESS;
}

// Pools. One grows in chunks, and keeps what is freed to it until it is trimmed.

struct CUmemPoolHandle_st { int gpu; uint64_t reserved, used; };
typedef struct Piece { CUdeviceptr start; uint64_t size; CUmemoryPool pool; struct Piece *next; } Piece;
static struct CUmemPoolHandle_st default_pools[MAX_GPUS];
static Piece *pieces;

static CUresult default_pool(CUmemoryPool *out, CUdevice device) {
    int gpu;
    TRY(gpu_of(device, &gpu));
    *out = &default_pools[gpu];
    (*out)->gpu = gpu;
    return CUDA_SUCCESS;
}

static bool resize(CUmemoryPool pool, uint64_t size) {
    size = roundup(size, POOL_CHUNK);
    if (!sim_charge(pool->gpu, size - pool->reserved)) return false;
    pool->reserved = size;
    return true;
}

static CUresult take_piece(CUdeviceptr *out, size_t size, CUmemoryPool pool) {
    VALID(out && size > 0 && pool);
    if (size > sim_gpus[pool->gpu].total || !resize(pool, MAX(pool->reserved, pool->used + size)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    pool->used += size;
    Piece *piece = new_object(sizeof *piece);
    *piece = (Piece){*out = reserve(GRANULE, GRANULE), size, pool, pieces};
    pieces = piece;
    return CUDA_SUCCESS;
}

SHORT(INIT, cuDeviceGetDefaultMemPool(CUmemoryPool *out, CUdevice device), return default_pool(out, device))
SHORT(INIT, cuDeviceGetMemPool(CUmemoryPool *out, CUdevice device), return default_pool(out, device))
SHORT(INIT, cuMemPoolCreate(CUmemoryPool *out, const CUmemPoolProps *props),
      VALID(out && props && props->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
      *out = new_object(sizeof **out); return gpu_of(props->location.id, &(*out)->gpu))
SHORT(INIT, cuMemPoolDestroy(CUmemoryPool pool), VALID(pool && !pool->used); resize(pool, 0); free(pool))
SHORT(INIT, cuMemPoolTrimTo(CUmemoryPool pool, size_t keep),
      VALID(pool); resize(pool, MIN(pool->reserved, MAX(pool->used, keep))))
SHORT(INIT, cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *out),
      VALID(which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT || which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
      *(cuuint64_t *)out = which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ? pool->used : pool->reserved)
SHORT(CURRENT, cuMemAllocFromPoolAsync(CUdeviceptr *out, size_t size, CUmemoryPool pool, CUstream stream),
      return take_piece(out, size, pool))
SHORT(CURRENT, cuMemAllocAsync(CUdeviceptr *out, size_t size, CUstream stream),
      CUmemoryPool pool; TRY(default_pool(&pool, current()->ordinal)); return take_piece(out, size, pool))
SHORT(CURRENT, cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *out), *out = CU_STREAM_CAPTURE_STATUS_NONE)
SHORT(CURRENT, cuStreamGetCtx(CUstream stream, CUcontext *out),
      Stream *s; TRY(stream_of(stream == CU_STREAM_PER_THREAD ? NULL : stream, &s)); *out = (CUcontext)s->object.owner)

CUresult cuMemFreeAsync(CUdeviceptr p, CUstream stream) {
    {
        ENTER(CURRENT);
        for (Piece **link = &pieces, *piece; (piece = *link); link = &piece->next) {
            if (piece->start != p) continue;
            piece->pool->used -= piece->size;
            *link = piece->next;
            munmap((void *)p, GRANULE);
            free(piece);
            return CUDA_SUCCESS;
        }
    }
    return cuMemFree(p);
}

// Graphs of allocations and frees, which run in the order in which they were added. A launch takes
// the graph's peak from the device's pool for graphs.

struct CUgraphNode_st { CUgraphNodeType type; CUDA_MEM_ALLOC_NODE_PARAMS params; };
struct CUgraph_st { struct CUgraphNode_st nodes[MAX_NODES]; size_t count; };
struct CUgraphExec_st { int gpu; uint64_t peak; };
static struct CUmemPoolHandle_st graph_pools[MAX_GPUS];

static CUresult add_node(CUgraphNode *out, CUgraph graph, CUgraphNodeType type, CUDA_MEM_ALLOC_NODE_PARAMS params) {
    VALID(out && graph && graph->count < MAX_NODES);
    *out = &graph->nodes[graph->count++];
    **out = (struct CUgraphNode_st){type, params};
    return CUDA_SUCCESS;
}

SHORT(INIT, cuGraphCreate(CUgraph *out, unsigned flags), VALID(out); *out = new_object(sizeof **out))
SHORT(INIT, cuGraphDestroy(CUgraph graph), free(graph))
SHORT(INIT, cuGraphAddMemAllocNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count,
                                   CUDA_MEM_ALLOC_NODE_PARAMS *params),
      params->dptr = reserve(GRANULE, GRANULE); return add_node(out, graph, CU_GRAPH_NODE_TYPE_MEM_ALLOC, *params))
SHORT(INIT, cuGraphAddMemFreeNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count, CUdeviceptr p),
      return add_node(out, graph, CU_GRAPH_NODE_TYPE_MEM_FREE, (CUDA_MEM_ALLOC_NODE_PARAMS){.dptr = p}))
SHORT(INIT, cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *out), *out = node->type)
SHORT(INIT, cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS *out), *out = node->params)
SHORT(INIT, cuGraphMemFreeNodeGetParams(CUgraphNode node, CUdeviceptr *out), *out = node->params.dptr)
SHORT(INIT, cuGraphExecDestroy(CUgraphExec instance), free(instance))

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ENTER(INIT);
    VALID(graph && count);
    *count = nodes ? MIN(*count, graph->count) : graph->count;
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = &graph->nodes[i];
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *out, CUgraph graph, unsigned long long flags) {
    ENTER(CURRENT);
    VALID(out && graph);
    CUgraphExec instance = *out = new_object(sizeof **out);
    instance->gpu = current()->gpu;
    uint64_t held = 0;
    for (CUgraphNode node = graph->nodes; node < graph->nodes + graph->count; node++) {
        held += node->params.bytesize;
        instance->peak = MAX(instance->peak, held);
        for (CUgraphNode made = graph->nodes; node->type == CU_GRAPH_NODE_TYPE_MEM_FREE && made < node; made++)
            if (made->params.dptr == node->params.dptr) held -= made->params.bytesize;
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
    ENTER(CURRENT);
    CUmemoryPool pool = &graph_pools[instance->gpu];
    pool->gpu = instance->gpu;
    return resize(pool, MAX(pool->reserved, instance->peak)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

SHORT(INIT, cuDeviceGraphMemTrim(CUdevice device),
      int gpu; TRY(gpu_of(device, &gpu)); graph_pools[gpu].gpu = gpu; resize(&graph_pools[gpu], 0))
