/* Decides which instruction sets this process may use: those that the CPU has, and that were built. */
#include "isa/isa.h"
#include "isa/cpu.h"
#include "platform/platform.h"

/* A build may leave out the files of any instruction set. The address of a weak symbol is then NULL. */
#ifdef NM_HAS_EVERY_ISA
#define OPTIONAL
#pragma GCC diagnostic ignored "-Waddress"
#else
#define OPTIONAL __attribute__((weak, visibility("hidden")))
#endif
extern const Kernels avx512_vnni_kernels OPTIONAL;
extern const Kernels avx512_kernels OPTIONAL;
extern const Kernels avx_vnni_kernels OPTIONAL;
extern const Kernels avx2_kernels OPTIONAL;
extern const Kernels sse4_kernels OPTIONAL;
extern const Kernels neon_kernels OPTIONAL;
extern const Kernels portable_kernels OPTIONAL;
extern const TileKernels amx_kernels OPTIONAL;
const char *try_amx(const Kernels *vectors, const TileKernels *tiles) OPTIONAL;

static const char LEFT_OUT[] = "this build left its kernels out (`make kernels` in the checkout builds them all)";

static const char *obstacles[NM_ISAS];

const Kernels *kernels_of(NmIsa isa) {
    switch (isa) {
    case NM_AMX:
    case NM_AVX512_VNNI: return &avx512_vnni_kernels;
    case NM_AVX512: return &avx512_kernels;
    case NM_AVX_VNNI: return &avx_vnni_kernels;
    case NM_AVX2: return &avx2_kernels;
    case NM_SSE4: return &sse4_kernels;
#ifdef __aarch64__
    case NM_NEON: return &neon_kernels;
#endif
    default: return &portable_kernels;
    }
}

const TileKernels *tile_kernels_of(NmIsa isa) { return isa == NM_AMX ? &amx_kernels : NULL; }

static const char *find_obstacle(NmIsa isa) {
    const char *obstacle = cpu_obstacle(isa);
    if (obstacle) return obstacle;
    if (!kernels_of(isa)) return LEFT_OUT;
    if (isa != NM_AMX) return NULL;
    if (!tile_kernels_of(isa)) return LEFT_OUT;
    return try_amx(kernels_of(isa), tile_kernels_of(isa));
}

static void find_obstacles(void) {
    for (NmIsa isa = 0; isa < NM_ISAS; isa++) obstacles[isa] = find_obstacle(isa);
}

const char *nm_isa_obstacle(NmIsa isa) {
    static OnceFlag once;
    run_once(&once, find_obstacles);
    return obstacles[isa];
}

bool nm_isa_is_left_out(NmIsa isa) { return nm_isa_obstacle(isa) == LEFT_OUT; }
