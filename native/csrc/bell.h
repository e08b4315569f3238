/* Wakes threads, in this process or another: a counter to spin on briefly and then sleep on. */
#pragma once
#include "base.h"
#include <stdatomic.h>

/* Long enough to bridge the gap between two steps, short enough that an idle worker sleeps. */
enum { SPIN_NS = 2000000 };

typedef struct {
    atomic_uint rings, sleepers;
} Bell;

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

INLINE unsigned bell_rings(Bell *bell) { return atomic_load(&bell->rings); }

void bell_ring(Bell *bell);

/* Returns once the count differs from `heard`, or after `timeout_ns` if that is positive. */
void bell_wait(Bell *bell, unsigned heard, int64_t spin_ns, int64_t timeout_ns);
