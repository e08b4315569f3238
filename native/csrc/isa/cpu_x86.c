/* The instruction sets of an x86 CPU. This file is compiled for plain x86-64. */
#include "isa/cpu.h"
#include "isa/cpuid.h"

/* These are the features' bits in CPUID's answers. */
enum { SSSE3 = 9, FMA = 12, SSE41 = 19, OSXSAVE = 27, AVX = 28, F16C = 29 };  /* leaf 1, ecx */
enum { AVX2 = 5, AVX512F = 16, AVX512DQ = 17, AVX512BW = 30, AVX512VL = 31 }; /* leaf 7, ebx */
enum { AVX512_VNNI = 11 };                                                    /* leaf 7, ecx */
enum { AMX_BF16 = 22, AMX_TILE = 24, AMX_INT8 = 25 };                         /* leaf 7, edx */
enum { AVX_VNNI = 4 };                                                        /* leaf 7.1, eax */
enum { TILE_LEAF = 0x1D };

/* These bits of XCR0 say that the operating system saves a set of registers. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };

typedef struct {
    uint32_t basic;     /* leaf 1, ecx */
    CpuidLeaf extended; /* leaf 7 */
    uint32_t newest;    /* leaf 7.1, eax */
    uint64_t saved;     /* XCR0 */
} Features;

static bool has(uint32_t bits, int bit) { return bits >> bit & 1; }

static CpuidLeaf leaf_or_zeros(uint32_t leaf, uint32_t subleaf) {
    const uint32_t last_leaf = read_cpuid(0, 0).eax;
    return leaf <= last_leaf ? read_cpuid(leaf, subleaf) : (CpuidLeaf){0};
}

static Features read_features(void) {
    Features features = {.basic = leaf_or_zeros(1, 0).ecx, .extended = leaf_or_zeros(7, 0)};
    if (features.extended.eax >= 1) features.newest = leaf_or_zeros(7, 1).eax;
    if (has(features.basic, OSXSAVE)) features.saved = read_xcr0();
    return features;
}

static bool has_tile_palette(void) {
    const uint32_t palettes = leaf_or_zeros(TILE_LEAF, 0).eax;
    const CpuidLeaf palette = leaf_or_zeros(TILE_LEAF, 1);
    const uint32_t row_bytes = palette.ebx & 0xFFFF;
    const uint32_t tiles = palette.ebx >> 16;
    const uint32_t rows = palette.ecx & 0xFFFF;
    return palettes >= 1 && row_bytes >= 64 && tiles >= 8 && rows >= 16;
}

static const char *sse4_obstacle(const Features *cpu) {
    return has(cpu->basic, SSSE3) && has(cpu->basic, SSE41) ? NULL : "the CPU has no SSE4.1";
}

static const char *avx2_obstacle(const Features *cpu) {
    if (!has(cpu->basic, AVX) || !has(cpu->basic, FMA) || !has(cpu->basic, F16C) || !has(cpu->extended.ebx, AVX2))
        return "the CPU lacks AVX2, FMA or F16C";
    return (cpu->saved & YMM_STATE) == YMM_STATE ? NULL : "the operating system has not enabled AVX";
}

static const char *avx_vnni_obstacle(const Features *cpu) {
    const char *obstacle = avx2_obstacle(cpu);
    if (obstacle) return obstacle;
    return has(cpu->newest, AVX_VNNI) ? NULL : "the CPU has no AVX-VNNI";
}

static const char *avx512_obstacle(const Features *cpu) {
    const char *obstacle = avx2_obstacle(cpu);
    if (obstacle) return obstacle;
    const uint32_t bits = cpu->extended.ebx;
    if (!has(bits, AVX512F) || !has(bits, AVX512DQ) || !has(bits, AVX512BW) || !has(bits, AVX512VL))
        return "the CPU has no AVX-512";
    return (cpu->saved & ZMM_STATE) == ZMM_STATE ? NULL : "the operating system has not enabled AVX-512";
}

static const char *avx512_vnni_obstacle(const Features *cpu) {
    const char *obstacle = avx512_obstacle(cpu);
    if (obstacle) return obstacle;
    return has(cpu->extended.ecx, AVX512_VNNI) ? NULL : "the CPU has no AVX-512 VNNI";
}

static const char *amx_obstacle(const Features *cpu) {
    const uint32_t bits = cpu->extended.edx;
    if (!has(bits, AMX_TILE) || !has(bits, AMX_BF16) || !has(bits, AMX_INT8)) return "the CPU has no AMX";
    const char *obstacle = avx512_vnni_obstacle(cpu);
    if (obstacle) return obstacle;
    return has_tile_palette() ? NULL : "the CPU shows AMX but no tile palette, which a hypervisor may be hiding";
}

const char *cpu_obstacle(NmIsa isa) {
    const Features cpu = read_features();
    switch (isa) {
    case NM_AMX: return amx_obstacle(&cpu);
    case NM_AVX512_VNNI: return avx512_vnni_obstacle(&cpu);
    case NM_AVX512: return avx512_obstacle(&cpu);
    case NM_AVX_VNNI: return avx_vnni_obstacle(&cpu);
    case NM_AVX2: return avx2_obstacle(&cpu);
    case NM_SSE4: return sse4_obstacle(&cpu);
    case NM_NEON: return "this is not an Arm CPU";
    default: return NULL;
    }
}
