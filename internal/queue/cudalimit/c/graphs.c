// A graph's allocation nodes take their memory when it is launched, and nothing may stand on the
// path of a launch. So a graph is charged when it is instantiated, for the most that its nodes hold
// at once in the order in which they were added, until it is destroyed.
#include "limit.h"
#include <stdlib.h>
#include <sys/param.h>

typedef struct { CUdeviceptr pointer; int card; uint64_t bytes; } Allocation;

typedef struct {
    uint64_t held[MAX_CARDS + 1], peak[MAX_CARDS + 1];
    CUdevice devices[MAX_CARDS + 1];
} Need;

static void add_allocation(Need *need, CUgraphNode node, Allocation *out) {
    CUDA_MEM_ALLOC_NODE_PARAMS params;
    if (real.cuGraphMemAllocNodeGetParams(node, &params) != CUDA_SUCCESS) return;
    int card = card_at(&params.poolProps.location);
    if (card == NO_CARD) return;
    *out = (Allocation){params.dptr, card, rounded(params.bytesize)};
    need->devices[card] = params.poolProps.location.id;
    need->held[card] += out->bytes;
    need->peak[card] = MAX(need->peak[card], need->held[card]);
}

static void add_free(Need *need, CUgraphNode node, Allocation *earlier, size_t count) {
    CUdeviceptr pointer;
    if (real.cuGraphMemFreeNodeGetParams(node, &pointer) != CUDA_SUCCESS) return;
    while (count > 0 && earlier[count - 1].pointer != pointer) count--;
    if (count == 0) return;
    Allocation *freed = &earlier[count - 1];
    need->held[freed->card] -= freed->bytes;
    *freed = (Allocation){0};
}

// Reports false if the host is out of memory. A graph that cannot be read is the driver's to refuse.
static bool add_graph(Need *need, CUgraph graph) {
    size_t count = 0;
    if (real.cuGraphGetNodes(graph, NULL, &count) != CUDA_SUCCESS || count == 0) return true;
    CUgraphNode *nodes = calloc(count, sizeof *nodes);
    Allocation *allocations = calloc(count, sizeof *allocations);
    bool ok = nodes && allocations;
    if (!ok || real.cuGraphGetNodes(graph, nodes, &count) != CUDA_SUCCESS) count = 0;
    for (size_t i = 0; ok && i < count; i++) {
        CUgraphNodeType type;
        CUgraph child;
        if (real.cuGraphNodeGetType(nodes[i], &type) != CUDA_SUCCESS) continue;
        if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) add_allocation(need, nodes[i], &allocations[i]);
        if (type == CU_GRAPH_NODE_TYPE_MEM_FREE) add_free(need, nodes[i], allocations, i);
        if (type == CU_GRAPH_NODE_TYPE_GRAPH && real.cuGraphChildGraphNodeGetGraph(nodes[i], &child) == CUDA_SUCCESS)
            ok = add_graph(need, child);
    }
    free(nodes);
    free(allocations);
    return ok;
}

static void give_back(const Need *need, int cards) {
    for (int card = 0; card < cards; card++) adjust(card, -need->peak[card]);
}

static bool admit_graph(Need *need, CUgraph graph) {
    *need = (Need){0};
    if (!limited()) return true;
    if (!add_graph(need, graph)) return false;
    for (int card = 0; card <= STRAY; card++) {
        if (need->peak[card] == 0 || admit(card, need->peak[card])) continue;
        give_back(need, card);
        return false;
    }
    return true;
}

// An instance has a record for each card that it uses, whose kind is GRAPH plus the card.
static CUresult instantiated(CUresult result, const Need *need, const CUgraphExec *instance) {
    for (int card = 0; card < MAX_CARDS; card++) {
        if (need->peak[card] == 0) continue;
        Record record = {.kind = GRAPH + card, .card = card, .bytes = need->peak[card], .device = need->devices[card]};
        if (result == CUDA_SUCCESS) record.key = (uint64_t)*instance;
        settle(result, record);
    }
    return result;
}

CUresult cuGraphInstantiate(CUgraphExec *out, CUgraph graph, CUgraphNode *error, char *log, size_t log_size) {
    Need need;
    if (!admit_graph(&need, graph)) return CUDA_ERROR_OUT_OF_MEMORY;
    return instantiated(real.cuGraphInstantiate(out, graph, error, log, log_size), &need, out);
}

CUresult cuGraphInstantiate_v2(CUgraphExec *out, CUgraph graph, CUgraphNode *error, char *log, size_t log_size) {
    Need need;
    if (!admit_graph(&need, graph)) return CUDA_ERROR_OUT_OF_MEMORY;
    return instantiated(real.cuGraphInstantiate_v2(out, graph, error, log, log_size), &need, out);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags) {
    Need need;
    if (!admit_graph(&need, graph)) return CUDA_ERROR_OUT_OF_MEMORY;
    return instantiated(real.cuGraphInstantiateWithFlags(out, graph, flags), &need, out);
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *out, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    Need need;
    if (!admit_graph(&need, graph)) return CUDA_ERROR_OUT_OF_MEMORY;
    return instantiated(real.cuGraphInstantiateWithParams(out, graph, params), &need, out);
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec *out, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    Need need;
    if (!admit_graph(&need, graph)) return CUDA_ERROR_OUT_OF_MEMORY;
    return instantiated(real.cuGraphInstantiateWithParams_ptsz(out, graph, params), &need, out);
}

// The driver keeps a destroyed graph's memory for the next one unless it is told to trim.
CUresult cuGraphExecDestroy(CUgraphExec instance) {
    Record *records[MAX_CARDS];
    for (int card = 0; card < MAX_CARDS; card++) records[card] = take_record(GRAPH + card, (uint64_t)instance);
    CUresult result = real.cuGraphExecDestroy(instance);
    for (int card = 0; card < MAX_CARDS; card++) {
        if (records[card] && result == CUDA_SUCCESS) real.cuDeviceGraphMemTrim(records[card]->device);
        settle_free(result, records[card]);
    }
    return result;
}
