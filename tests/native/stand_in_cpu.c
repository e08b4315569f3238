/* Replaces cpuid.c in the stand-in build. The CPU has the features that STAND_IN_CPU lists, in the
 * spelling of /proc/cpuinfo, or else all of them. Tile instructions are the real machine code, and
 * run on amxsim's tile unit. STAND_IN_XCR0 says which registers the operating system saves. */
#define TILES_ONLY
#include "../amxsim/amxsim.c"

#include "isa/cpuid.h"

/* Intel's manual gives each feature's leaf, subleaf, register (0 for eax to 3 for edx) and bit. */
static const struct {
    const char *name;
    uint32_t leaf, subleaf, reg, bit;
} features[] = {
    {"ssse3", 1, 0, 2, 9},     {"fma", 1, 0, 2, 12},      {"sse4_1", 1, 0, 2, 19},   {"osxsave", 1, 0, 2, 27},
    {"avx", 1, 0, 2, 28},      {"f16c", 1, 0, 2, 29},     {"avx2", 7, 0, 1, 5},      {"avx512f", 7, 0, 1, 16},
    {"avx512dq", 7, 0, 1, 17}, {"avx512bw", 7, 0, 1, 30}, {"avx512vl", 7, 0, 1, 31}, {"avx512_vnni", 7, 0, 2, 11},
    {"amx_bf16", 7, 0, 3, 22}, {"amx_tile", 7, 0, 3, 24}, {"amx_int8", 7, 0, 3, 25}, {"avx_vnni", 7, 1, 0, 4},
};

static int has_feature(const char *name) {
    const char *listed = getenv("STAND_IN_CPU");
    char padded[1024];
    char word[32];
    snprintf(padded, sizeof padded, " %s ", listed ? listed : name);
    snprintf(word, sizeof word, " %s ", name);
    return strstr(padded, word) != NULL;
}

CpuidLeaf read_cpuid(uint32_t leaf, uint32_t subleaf) {
    if (leaf == 0) return (CpuidLeaf){.eax = 0x1E};
    if (leaf == 0x1D && hide_palette) return (CpuidLeaf){0};
    if (leaf == 0x1D) return subleaf ? (CpuidLeaf){1024 << 16 | 8192, 8 << 16 | 64, 16, 0} : (CpuidLeaf){.eax = 1};
    uint32_t registers[4] = {0};
    if (leaf == 7 && subleaf == 0) registers[0] = 1; /* This is the last subleaf. */
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (features[i].leaf == leaf && features[i].subleaf == subleaf && has_feature(features[i].name))
            registers[features[i].reg] |= 1u << features[i].bit;
    return (CpuidLeaf){registers[0], registers[1], registers[2], registers[3]};
}

uint64_t read_xcr0(void) { return getenv("STAND_IN_XCR0") ? strtoull(getenv("STAND_IN_XCR0"), NULL, 0) : 0xE7; }
