/* What differs between CPU architectures, apart from the kernels. Each architecture has files that define these. */
#pragma once
#include "base.h"

/* Returns NULL if the CPU and the operating system support the instruction set, or else the reason why they do not. */
const char *cpu_obstacle(NmIsa isa);

/* Gives back the matrix unit's registers, if this thread holds them. A thread that slept with them would keep its core
 * from resting, and other code may change their shape. */
void release_tiles(void);

/* Tells the core that this thread is spinning, so that it can save power or run its sibling thread. */
INLINE void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
