// Finds the driver's own functions, and answers cuGetProcAddress, through which CUDA's runtime
// gets all of its.
#include "limit.h"
#include <dlfcn.h>
#include <string.h>

Driver real;

static CUresult not_supported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

static void *find(const char *symbol) {
    void *function = dlsym(RTLD_NEXT, symbol);
    return function ? function : (void *)not_supported;
}

__attribute__((constructor)) static void find_all(void) {
#define FIND(symbol, ...) real.symbol = find(#symbol);
    WRAPPED(FIND)
    USED(FIND)
    dlerror(); // a symbol that an old driver lacks is not the program's error
}

typedef struct {
    void *wrapper;
    const char *name;
    int since;
    DefaultStream stream;
} Revision;

#define REVISION(symbol, name, since, stream) {symbol, #name, since, stream},
static const Revision revisions[] = {WRAPPED(REVISION)};

// Returns the last revision of a call that a program of the given CUDA version can mean.
static const Revision *revision_of(const char *name, int version, cuuint64_t flags) {
    DefaultStream stream = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? PER_THREAD : LEGACY;
    const Revision *last = NULL;
    for (const Revision *r = revisions; r < revisions + sizeof revisions / sizeof *revisions; r++) {
        bool for_stream = r->stream == ANY_STREAM || r->stream == stream;
        if (r->since <= version && for_stream && !strcmp(r->name, name)) last = r;
    }
    return last;
}

// A driver that is newer than the header may have a later revision, with other parameters. Up to
// the header's version there is none; beyond it, the driver must give the same function as for it.
static bool is_known_revision(const char *name, void *function, int version, cuuint64_t flags) {
    if (version <= CUDA_VERSION) return true;
    void *known = NULL;
    real.cuGetProcAddress_v2(name, &known, CUDA_VERSION, flags, NULL);
    return known == function;
}

static CUresult wrap(CUresult result, const char *name, void **function, int version, cuuint64_t flags) {
    if (result != CUDA_SUCCESS || !*function) return result;
    const Revision *revision = revision_of(name, version, flags);
    if (revision && is_known_revision(name, *function, version, flags)) *function = revision->wrapper;
    return result;
}

CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags) {
    return wrap(real.cuGetProcAddress(name, out, version, flags), name, out, version, flags);
}

CUresult cuGetProcAddress_v2(const char *name, void **out, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    return wrap(real.cuGetProcAddress_v2(name, out, version, flags, status), name, out, version, flags);
}
