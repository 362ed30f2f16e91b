// What the processes of one job hold on each of its devices, against the job's claim.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MiB (UINT64_C(1) << 20)

// A "card" is an index into the job's list of devices. It is the same in all of the job's
// processes, which CUDA's ordinals are not.
enum {
    MAX_CARDS = 63,
    STRAY = MAX_CARDS, // a device that the job was not given, on which it may hold nothing
    NO_CARD = -1,      // memory that is not a device's, or a call that the driver will refuse
};

// Reports whether the environment sets a claim. Without one, every call passes through.
bool limited(void);

// The claim on each card, in bytes.
uint64_t claim(void);

// Returns the card with a UUID as NVML writes it, with or without its GPU- or MIG-, or STRAY.
int card_named(const char *uuid);
const char *card_uuid(int card);

// Adds bytes to this process's use if the job's stays within the claim, and reports whether it did.
bool charge(int card, uint64_t bytes);

// Changes this process's use whatever the claim: for memory given back, or found to be taken.
void adjust(int card, int64_t bytes);

// What this process holds, and what is left of the claim after all the job's processes.
uint64_t own_use(int card);
uint64_t room_left(int card);
bool within_claim(int card);

// Records for berth that a request for so many more bytes was refused.
void report_refusal(int card, uint64_t bytes);
