// The ways in which real machines differ from the plain one, as far as both libraries see them.
#include "sim.h"

bool sim_quirk(const char *name) {
    const char *list = getenv("CUDASIM_QUIRKS") ?: "";
    size_t n = strlen(name);
    for (const char *at = list; (at = strstr(at, name)); at += n)
        if ((at == list || strchr(", ", at[-1])) && strchr(", ", at[n])) return true;
    return false;
}

bool sim_overcommits(void) { return sim_quirk("unified") || sim_quirk("wsl"); }

// Their pids are above any that /proc can show, so only NVML can name them.
static const Resident residents[] = {
    {"desktop", "/usr/lib/xorg/Xorg", 5000001, 280 * MiB, .draws = true},
    {"desktop", "/usr/bin/gnome-shell", 5000002, 120 * MiB, .draws = true},
    {"desktop", "/usr/libexec/gnome-remote-desktop-daemon", 5000003, 400 * MiB, .draws = true, .computes = true},
    {"mps", "nvidia-cuda-mps-server", 5000004, 30 * MiB, .computes = true},
};

int sim_residents(int gpu, Resident out[MAX_RESIDENTS]) {
    int n = 0;
    for (size_t i = 0; gpu == 0 && i < sizeof residents / sizeof *residents; i++)
        if (sim_quirk(residents[i].quirk)) out[n++] = residents[i];
    return n;
}

uint64_t sim_resident_bytes(int gpu) {
    Resident r[MAX_RESIDENTS];
    uint64_t bytes = sim_quirk("leftover") ? sim_gpus[gpu].total / 12 : 0;
    for (int n = sim_residents(gpu, r); n--;) bytes += r[n].bytes;
    return bytes;
}
