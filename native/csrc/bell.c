#include "bell.h"
#include "cpu.h"
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SPINS_PER_CLOCK_READ = 64 };

void bell_ring(Bell *bell) {
    atomic_fetch_add(&bell->rings, 1);
    if (atomic_load(&bell->sleepers)) syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, 0, 0, 0);
}

static bool rang_while_spinning(Bell *bell, unsigned heard, int64_t spin_ns) {
    for (int64_t until = now_ns() + spin_ns; now_ns() < until;)
        for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
            if (bell_rings(bell) != heard) return true;
            relax();
        }
    return false;
}

void bell_wait(Bell *bell, unsigned heard, int64_t spin_ns, int64_t timeout_ns) {
    if (spin_ns && rang_while_spinning(bell, heard, spin_ns)) return;
    struct timespec timeout = {timeout_ns / 1000000000, timeout_ns % 1000000000};
    release_tiles();
    atomic_fetch_add(&bell->sleepers, 1);
    syscall(SYS_futex, &bell->rings, FUTEX_WAIT, heard, timeout_ns > 0 ? &timeout : NULL, 0, 0);
    atomic_fetch_sub(&bell->sleepers, 1);
}
