/* The platform layer on Linux. */
#include "platform/platform.h"
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { NS_PER_SECOND = 1000000000 };
enum { MAX_NODES = 1024, WORD_BITS = 64 };

_Static_assert(sizeof(pthread_t) <= sizeof(Thread), "a Thread must hold a pthread_t");
_Static_assert(PTHREAD_ONCE_INIT == 0, "a OnceFlag starts as zero");

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static void *map_anonymous(size_t bytes, int flags) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

void *map_huge_pages(size_t bytes) {
    void *memory = map_anonymous(bytes, 0);
    if (memory) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void *map_sparse(size_t bytes) { return map_anonymous(bytes, MAP_NORESERVE); }

void unmap(void *memory, size_t bytes) { munmap(memory, bytes); }

void *allocate_aligned(size_t bytes) { return aligned_alloc(CACHE_LINE, bytes); }

void free_aligned(void *memory) { free(memory); }

int nm_bind_memory(const int *nodes, int count) {
    uint64_t mask[MAX_NODES / WORD_BITS] = {0};
    for (int i = 0; i < count; i++) {
        const int node = nodes[i];
        if (node < 0 || node >= MAX_NODES) return EINVAL;
        mask[node / WORD_BITS] |= 1ULL << (node % WORD_BITS);
    }
    /* The kernel reads one bit fewer than it is told. */
    return syscall(SYS_set_mempolicy, MPOL_BIND, mask, MAX_NODES + 1) ? errno : 0;
}

bool read_file_at(int file, int64_t offset, size_t bytes, uint8_t *out) {
    size_t done = 0;
    while (done < bytes) {
        const ssize_t received = pread(file, out + done, bytes - done, offset + done);
        if (received < 0 && errno == EINTR) continue;
        if (received <= 0) return false;
        done += received;
    }
    return true;
}

void expect_to_read(const void *start, size_t bytes) {
    const size_t into_page = (uintptr_t)start % getpagesize();
    madvise((uint8_t *)start - into_page, into_page + bytes, MADV_WILLNEED);
}

bool thread_start(Thread *thread, void *(*function)(void *), void *argument) {
    pthread_t started;
    if (pthread_create(&started, NULL, function, argument)) return false;
    *thread = (Thread)started;
    return true;
}

void thread_join(Thread thread) { pthread_join((pthread_t)thread, NULL); }

Thread thread_self(void) { return (Thread)pthread_self(); }

void thread_yield(void) { sched_yield(); }

void thread_pin(Thread thread, int cpu) {
    cpu_set_t *set = CPU_ALLOC(cpu + 1);
    if (!set) return;
    const size_t size = CPU_ALLOC_SIZE(cpu + 1);
    CPU_ZERO_S(size, set);
    CPU_SET_S(cpu, size, set);
    pthread_setaffinity_np((pthread_t)thread, size, set);
    CPU_FREE(set);
}

void run_once(OnceFlag *flag, void (*function)(void)) { pthread_once(flag, function); }

void sleep_on_word(atomic_uint *word, uint64_t name, unsigned expected, int64_t timeout_ns) {
    (void)name;
    const struct timespec timeout = {.tv_sec = timeout_ns / NS_PER_SECOND, .tv_nsec = timeout_ns % NS_PER_SECOND};
    syscall(SYS_futex, word, FUTEX_WAIT, expected, timeout_ns > 0 ? &timeout : NULL, 0, 0);
}

void wake_sleepers_on_word(atomic_uint *word, uint64_t name) {
    (void)name;
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, 0, 0, 0);
}

#if defined(__x86_64__)
const char *request_amx_permission(void) {
    /* Older headers lack ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA. */
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0) return NULL;
    switch (errno) {
    case ENOSPC: return "the kernel refused permission for AMX (ENOSPC): a thread's signal stack is too small";
    case EINVAL: return "the kernel refused permission for AMX (EINVAL): it needs Linux 5.16 or later";
    default: return "the kernel or a sandbox refused permission for AMX";
    }
}
#elif defined(__aarch64__)
bool has_neon_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif
