// The records of what this process holds, in a tree to find one and a list to visit all.
#include "limit.h"
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static Record *list;

// A forked child holds none of its parent's device memory.
static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    tree = NULL;
    list = NULL;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

void lock_records(void) { pthread_mutex_lock(&mutex); }
void unlock_records(void) { pthread_mutex_unlock(&mutex); }
Record *first_record(void) { return list; }

static int compare(const void *left, const void *right) {
    const Record *a = left, *b = right;
    if (a->kind != b->kind) return a->kind < b->kind ? -1 : 1;
    return (a->key > b->key) - (a->key < b->key);
}

Record *find_record(Kind kind, uint64_t key) {
    Record **node = tfind(&(Record){.kind = kind, .key = key}, &tree, compare);
    return node ? *node : NULL;
}

void unlist_record(Record *record) {
    if (find_record(record->kind, record->key) == record) tdelete(record, &tree, compare);
    if (record->next) record->next->previous = record->previous;
    if (record->previous) record->previous->next = record->next;
    else list = record->next;
}

// The driver may use a released handle's number again while its memory is still mapped. The
// number then finds the new record, and the old one stays in the list.
Record *add_record(Record value) {
    Record *record = malloc(sizeof *record);
    if (!record) return NULL;
    *record = value;
    Record **node = tsearch(record, &tree, compare);
    if (!node) {
        free(record);
        return NULL;
    }
    *node = record;
    record->previous = NULL;
    record->next = list;
    if (list) list->previous = record;
    list = record;
    return record;
}

CUresult settle(CUresult result, Record made) {
    if (made.card == NO_CARD) return result;
    if (result != CUDA_SUCCESS) {
        adjust(made.card, -made.bytes);
        return result;
    }
    lock_records();
    add_record(made); // if that fails, the charge lasts as long as the process
    unlock_records();
    return result;
}

Record *take_record(Kind kind, uint64_t key) {
    lock_records();
    Record *record = find_record(kind, key);
    if (record) unlist_record(record);
    unlock_records();
    return record;
}

CUresult settle_free(CUresult result, Record *taken) {
    if (!taken) return result;
    if (result == CUDA_SUCCESS) adjust(taken->card, -taken->bytes);
    else settle(CUDA_SUCCESS, *taken);
    free(taken);
    return result;
}

void forget_context(CUcontext context) {
    lock_records();
    for (Record *record = list, *next; record; record = next) {
        next = record->next;
        if (record->owner != context) continue;
        unlist_record(record);
        adjust(record->card, -record->bytes);
        free(record);
    }
    unlock_records();
}
