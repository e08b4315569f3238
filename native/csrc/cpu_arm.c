/* Which instruction sets this process may use on aarch64. */
#include "cpu.h"
#include <sys/auxv.h>

const char *nm_isa_obstacle(NmIsa isa) {
    if (isa == NM_PORTABLE) return NULL;
    if (isa != NM_NEON) return "this is not an x86 CPU";
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? NULL : "the CPU has no NEON dot product";
}

const Kernels *kernels_of(NmIsa isa) { return isa == NM_NEON ? &neon_kernels : &portable_kernels; }

const TileKernels *tile_kernels_of(NmIsa isa) {
    (void)isa;
    return NULL;
}

void release_tiles(void) {}
