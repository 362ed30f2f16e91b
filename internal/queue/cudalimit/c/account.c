// The job's processes share one file, and each publishes its use of a card as the length of a
// POSIX lock on it. The kernel drops a process's locks when it ends or executes another program,
// and a forked child has none, so nothing ever needs cleaning up.
//
// The file's offsets are divided into a region for each card, and each region into slots. A process
// owns a slot by locking its first byte, and one more byte for each byte that it holds. It grows only
// while it has the byte at TURN, so of several racers exactly those that fit are admitted.
//
// The file's contents are one number: the most that the job would have held at a refusal.
#include "account.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLOTS 1024
#define SLOT_SIZE (INT64_C(1) << 46)
#define REGION_SIZE (SLOTS * SLOT_SIZE)
#define TURN (MAX_CARDS * REGION_SIZE)
enum { UUID_LENGTH = 40 };

// These are set when the library is loaded.
static uint64_t claim_bytes;
static char uuids[MAX_CARDS][UUID_LENGTH + 1];
static char *path;

// POSIX locks do not tell a process's threads apart, so the mutex guards the file too.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int file = -1;
static struct { bool has_slot; int64_t slot; uint64_t bytes; } own[MAX_CARDS];

static const char *without_kind(const char *uuid) {
    bool has_kind = !strncmp(uuid, "GPU-", 4) || !strncmp(uuid, "MIG-", 4);
    return has_kind ? uuid + 4 : uuid;
}

static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(own, 0, sizeof own);
    file = -1; // the child may close what it inherited
}

__attribute__((constructor)) static void read_settings(void) {
    const char *bytes = getenv("BERTH_CUDA_LIMIT");
    const char *list = getenv("BERTH_CUDA_LIMIT_DEVICES");
    const char *name = getenv("BERTH_CUDA_LIMIT_FILE");
    if (!bytes || !list || !name) return;
    claim_bytes = strtoull(bytes, NULL, 10);
    if (claim_bytes >= SLOT_SIZE) claim_bytes = 0;
    path = strdup(name);
    for (int card = 0; list && card < MAX_CARDS; card++) {
        strncpy(uuids[card], list, UUID_LENGTH);
        list = strchr(list, ',');
        if (list) list++;
    }
    pthread_atfork(NULL, NULL, after_fork);
}

bool limited(void) { return claim_bytes > 0; }
uint64_t claim(void) { return claim_bytes; }
const char *card_uuid(int card) { return uuids[card]; }

int card_named(const char *uuid) {
    for (int card = 0; card < MAX_CARDS; card++)
        if (!strcmp(without_kind(uuids[card]), without_kind(uuid))) return card;
    return STRAY;
}

// If the file is gone, as for a process that outlives its job, each lock fails and the process
// is held to the claim by itself.
static void enter(void) {
    pthread_mutex_lock(&mutex);
    if (file < 0) file = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
}

static void leave(void) { pthread_mutex_unlock(&mutex); }

static bool set_lock(int command, short type, int64_t start, int64_t length) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    while (fcntl(file, command, &lock) < 0)
        if (errno != EINTR) return false;
    return true;
}

// Sums the use in the slots from start to end. With F_GETLK that leaves out this process's, and
// with F_OFD_GETLK it does not. The kernel names any one lock of a range, so both sides are searched.
static uint64_t sum_slots(int command, int64_t start, int64_t end) {
    if (start >= end) return 0;
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = end - start};
    if (fcntl(file, command, &lock) < 0 || lock.l_type == F_UNLCK) return 0;
    if (lock.l_start < start || lock.l_start % SLOT_SIZE) return 0; // not a lock of ours
    uint64_t below = sum_slots(command, start, lock.l_start);
    uint64_t above = sum_slots(command, lock.l_start + SLOT_SIZE, end);
    return below + (lock.l_len - 1) + above;
}

static uint64_t sum_region(int command, int card) {
    return sum_slots(command, card * REGION_SIZE, (card + 1) * REGION_SIZE);
}

static uint64_t job_use(int card) { return sum_region(F_GETLK, card) + own[card].bytes; }

static void publish(int card, uint64_t bytes) {
    for (int i = 0; !own[card].has_slot && file >= 0 && i < SLOTS; i++) {
        own[card].slot = card * REGION_SIZE + i * SLOT_SIZE;
        own[card].has_slot = set_lock(F_SETLK, F_WRLCK, own[card].slot, 1);
    }
    if (own[card].has_slot) {
        int64_t first = own[card].slot + 1;
        if (bytes > own[card].bytes) set_lock(F_SETLK, F_WRLCK, first, bytes);
        if (bytes < own[card].bytes) set_lock(F_SETLK, F_UNLCK, first + bytes, own[card].bytes - bytes);
    }
    own[card].bytes = bytes;
}

bool charge(int card, uint64_t bytes) {
    if (card == NO_CARD || bytes == 0) return true;
    if (card == STRAY || bytes > claim_bytes) return false;
    enter();
    set_lock(F_SETLKW, F_WRLCK, TURN, 1);
    bool fits = job_use(card) + bytes <= claim_bytes;
    if (fits) publish(card, own[card].bytes + bytes);
    set_lock(F_SETLK, F_UNLCK, TURN, 1);
    leave();
    return fits;
}

void adjust(int card, int64_t bytes) {
    if (card == NO_CARD || card == STRAY || bytes == 0) return;
    enter();
    int64_t now = (int64_t)own[card].bytes + bytes;
    publish(card, now > 0 ? now : 0);
    leave();
}

uint64_t own_use(int card) {
    if (card == STRAY) return 0;
    enter();
    uint64_t bytes = own[card].bytes;
    leave();
    return bytes;
}

// NVML's wrapper has its own copy of this file's variables, so this asks the kernel for the
// process's own lock as well.
uint64_t room_left(int card) {
    if (card == STRAY) return 0;
    enter();
    uint64_t used = sum_region(F_OFD_GETLK, card);
    if (used < own[card].bytes) used = job_use(card);
    leave();
    return used < claim_bytes ? claim_bytes - used : 0;
}

bool within_claim(int card) {
    enter();
    bool within = job_use(card) <= claim_bytes;
    leave();
    return within;
}

void report_refusal(int card, uint64_t bytes) {
    if (card == STRAY || bytes >= SLOT_SIZE) return;
    enter();
    set_lock(F_SETLKW, F_WRLCK, TURN, 1);
    uint64_t wanted = job_use(card) + bytes;
    uint64_t most = 0;
    if (pread(file, &most, sizeof most, 0) >= 0 && wanted > most) {
        ssize_t written = pwrite(file, &wanted, sizeof wanted, 0);
        (void)written; // on a full disk berth only lacks a figure for its advice
    }
    set_lock(F_SETLK, F_UNLCK, TURN, 1);
    leave();
}
