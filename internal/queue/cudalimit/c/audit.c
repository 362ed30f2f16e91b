// The library that LD_AUDIT names. The loader shows it every file that it is about to open as a
// library. When that file is NVIDIA's driver or NVML, this gives the loader berth's wrapper
// instead, and remembers the file. The wrapper then needs a library called REAL_PREFIX and its
// own name, which this turns back into the remembered file. So a program gets the same driver
// as it would without berth, however it asks for it.
//
// Every process of a job loads this, so it is small and needs no libc. It defines no hook on
// symbols or calls.
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>

#define EXPORT __attribute__((visibility("default")))
#define REAL_PREFIX "berth-real-"

// With BERTH_CUDA_LIMIT_CHECK set, the process exits at once with this plus the version of the
// loader's audit interface. cudalimit.go knows the same number.
enum { CHECK_STATUS = 40 };

typedef struct {
    const char *stem;   // how the names of its files begin
    const char *soname; // the wrapper's file
    char wrapper[PATH_MAX], real[PATH_MAX];
} Library;

static Library libraries[2];
static bool checking;

static long system_call(long number, long a, long b, long c) {
#if defined(__x86_64__)
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(number), "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return result;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#endif
}

// Returns the rest of text after prefix, or NULL if it does not begin so.
static const char *after(const char *text, const char *prefix) {
    for (; *prefix; prefix++, text++)
        if (*text != *prefix) return NULL;
    return text;
}

static const char *base_name(const char *path) {
    const char *base = path;
    for (; *path; path++)
        if (*path == '/') base = path + 1;
    return base;
}

// Writes the first `length` bytes of folder, then joint, then name. What does not fit is cut.
static void join(char out[PATH_MAX], const char *folder, long length, const char *joint, const char *name) {
    char *end = out + PATH_MAX - 1;
    while (length-- > 0 && *folder && out < end) *out++ = *folder++;
    while (*joint && out < end) *out++ = *joint++;
    while (*name && out < end) *out++ = *name++;
    *out = 0;
}

// The loader passes over a file that is missing or made for another machine, and so must this.
static bool loadable(const char *path) {
#if defined(__x86_64__)
    const int machine = EM_X86_64;
#else
    const int machine = EM_AARCH64;
#endif
    Elf64_Ehdr header;
    long fd = system_call(SYS_openat, AT_FDCWD, (long)path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    long got = system_call(SYS_read, fd, (long)&header, sizeof header);
    system_call(SYS_close, fd, 0, 0);
    return got == sizeof header && header.e_machine == machine;
}

// glibc passes a constructor the arguments of main.
__attribute__((constructor)) static void start(int argc, char **argv, char **environment) {
    (void)argc;
    (void)argv;
    libraries[0].stem = "libcuda.so";
    libraries[0].soname = "libcuda.so.1";
    libraries[1].stem = "libnvidia-ml.so";
    libraries[1].soname = "libnvidia-ml.so.1";
    for (; *environment; environment++) {
        const char *folder = after(*environment, "BERTH_CUDA_LIMIT_DIR=");
        for (int i = 0; folder && i < 2; i++) join(libraries[i].wrapper, folder, PATH_MAX, "/", libraries[i].soname);
        if (after(*environment, "BERTH_CUDA_LIMIT_CHECK=")) checking = true;
    }
}

EXPORT unsigned la_version(unsigned version) {
    if (checking) system_call(SYS_exit_group, CHECK_STATUS + version, 0, 0);
    return version;
}

EXPORT char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
    (void)flag;
    const char *base = base_name(name);
    const char *needed = after(name, REAL_PREFIX);
    const char *asker = base_name(((struct link_map *)*cookie)->l_name);
    for (Library *library = libraries; library < libraries + 2; library++) {
        if (needed && after(needed, library->stem)) return library->real;

        // A bare name comes again with each folder that the loader tries. A driver that opens
        // another of its own kind, as WSL's does, is already behind the wrapper.
        bool is_path = base != name;
        if (!is_path || !after(base, library->stem) || after(asker, library->stem)) continue;
        if (!library->wrapper[0] || !loadable(name)) continue;

        // The loader knows a loaded library by its path before it asks here. So the driver gets
        // a spelling that no program uses, and its usual path goes on leading to the wrapper.
        join(library->real, name, base - name, ".//", base);
        return library->wrapper;
    }
    return (char *)name;
}
