/* The instruction sets of an aarch64 CPU. */
#include "isa/cpu.h"
#include "platform/platform.h"

const char *cpu_obstacle(NmIsa isa) {
    if (isa == NM_PORTABLE) return NULL;
    if (isa != NM_NEON) return "this is not an x86 CPU";
    return has_neon_dot_product() ? NULL : "the CPU has no NEON dot product";
}

void release_tiles(void) {}
