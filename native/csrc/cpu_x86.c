/* Which instruction sets this process may use. Compiled for plain x86-64. */
#include "cpu.h"
#include "cpuid.h"
#include "pack.h"
#include <errno.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SSSE3 = 9, FMA = 12, SSE41 = 19, OSXSAVE = 27, AVX = 28, F16C = 29 };  /* leaf 1, ecx */
enum { AVX2 = 5, AVX512F = 16, AVX512DQ = 17, AVX512BW = 30, AVX512VL = 31 }; /* leaf 7, ebx */
enum { AVX512_VNNI = 11 };                                                    /* leaf 7, ecx */
enum { AMX_BF16 = 22, AMX_TILE = 24, AMX_INT8 = 25 };                         /* leaf 7, edx */
enum { AVX_VNNI = 4 };                                                        /* leaf 7.1, eax */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };                                  /* XCR0 */
enum { TILE_LEAF = 0x1D, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

static const char *obstacles[NM_ISAS];

static bool has(uint32_t bits, int bit) { return bits >> bit & 1; }

static CpuidLeaf leaf_or_zeros(uint32_t leaf, uint32_t subleaf) {
    return leaf <= read_cpuid(0, 0).eax ? read_cpuid(leaf, subleaf) : (CpuidLeaf){0};
}

static bool has_tile_palette(void) {
    CpuidLeaf palette = leaf_or_zeros(TILE_LEAF, 1);
    return leaf_or_zeros(TILE_LEAF, 0).eax >= 1 && (palette.ebx & 0xFFFF) >= 64 && palette.ebx >> 16 >= 8 &&
           (palette.ecx & 0xFFFF) >= 16;
}

/* Small integers, which every format holds exactly. Each row's 127 gives it a scale of 1 as int8. */
static int known_weight(int column, int input) { return (3 * input + column) % 11 - 5; }
static int known_value(int row, int input) { return input ? (input + 5 * row) % 7 - 2 : INT8_MAX; }

/* Writes one block of a column of BF16 or Q8_0, as a file would have it. */
static void write_known_column(NmType type, int column, uint16_t *out) {
    if (type == NM_Q8_0) out[0] = 0x3C00; /* The scale is 1. */
    for (int i = 0; i < NM_BLOCK; i++) {
        const union {
            float value;
            uint32_t bits;
        } weight = {known_weight(column, i)};
        if (type == NM_Q8_0) ((int8_t *)(out + 1))[i] = weight.value;
        else out[i] = weight.bits >> 16;
    }
}

static bool tiles_multiply_correctly(NmType type) {
    enum { ROWS = 2 };
    uint16_t columns[NM_PANEL][NM_BLOCK];
    uint32_t packed[NM_PANEL * NM_BLOCK / 2];
    for (int c = 0; c < NM_PANEL; c++) write_known_column(type, c, columns[c]);
    pack(type, (const uint8_t *)columns, sizeof columns[0], NM_PANEL, NM_BLOCK, (uint8_t *)packed);

    const Format format = type == NM_Q8_0 ? SHORT_RUNS : BFLOAT16;
    Prepare *prepare = type == NM_Q8_0 ? avx512_vnni_kernels.prepare[format] : amx_kernels.prepare[format];
    Multiply *multiply = amx_kernels.multiply[format];
    Int8Run operand[TILE_ROWS] = {0};
    for (int r = 0; r < ROWS; r++) {
        float in[NM_BLOCK];
        for (int i = 0; i < NM_BLOCK; i++) in[i] = known_value(r, i);
        prepare(in, NM_BLOCK, 1, (uint8_t *)operand + r * piece_bytes(format), 0);
    }
    float tile[ROWS][NM_PANEL];
    multiply(&(Panel){(uint8_t *)packed, type, .blocks = 1, .next = (uint8_t *)packed}, operand, ROWS, tile[0], false);
    for (int r = 0; r < ROWS; r++)
        for (int c = 0; c < NM_PANEL; c++) {
            int expected = 0;
            for (int i = 0; i < NM_BLOCK; i++) expected += known_value(r, i) * known_weight(c, i);
            if (tile[r][c] != expected) return false;
        }
    return true;
}

static const char *amx_obstacle(uint32_t features) {
    if (!has(features, AMX_TILE) || !has(features, AMX_BF16) || !has(features, AMX_INT8)) return "the CPU has no AMX";
    if (obstacles[NM_AVX512_VNNI]) return obstacles[NM_AVX512_VNNI];
    if (!has_tile_palette()) return "the CPU shows AMX but no tile palette, which a hypervisor may be hiding";
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA))
        return errno == ENOSPC ? "the kernel refused permission for AMX (ENOSPC): a thread's signal stack is too small"
               : errno == EINVAL ? "the kernel refused permission for AMX (EINVAL): it needs Linux 5.16 or later"
                                 : "the kernel or a sandbox refused permission for AMX";
    const bool is_right = tiles_multiply_correctly(NM_BF16) && tiles_multiply_correctly(NM_Q8_0);
    release_tiles();
    return is_right ? NULL : "the AMX unit gave a wrong answer to a known product";
}

static const char *unless(const char *earlier, bool holds, const char *obstacle) {
    return earlier ? earlier : holds ? NULL : obstacle;
}

static void detect(void) {
    uint32_t basic = leaf_or_zeros(1, 0).ecx;
    CpuidLeaf more = leaf_or_zeros(7, 0);
    uint32_t newest = more.eax >= 1 ? leaf_or_zeros(7, 1).eax : 0;
    uint64_t saved = has(basic, OSXSAVE) ? read_xcr0() : 0;
    bool avx2 = has(basic, AVX) && has(basic, FMA) && has(basic, F16C) && has(more.ebx, AVX2);
    bool avx512 =
        has(more.ebx, AVX512F) && has(more.ebx, AVX512DQ) && has(more.ebx, AVX512BW) && has(more.ebx, AVX512VL);

    obstacles[NM_NEON] = "this is not an Arm CPU";
    obstacles[NM_SSE4] = unless(NULL, has(basic, SSSE3) && has(basic, SSE41), "the CPU has no SSE4.1");
    obstacles[NM_AVX2] = unless(unless(NULL, avx2, "the CPU lacks AVX2, FMA or F16C"), (saved & YMM_STATE) == YMM_STATE,
                                "the operating system has not enabled AVX");
    obstacles[NM_AVX_VNNI] = unless(obstacles[NM_AVX2], has(newest, AVX_VNNI), "the CPU has no AVX-VNNI");
    obstacles[NM_AVX512] = unless(unless(obstacles[NM_AVX2], avx512, "the CPU has no AVX-512"),
                                  (saved & ZMM_STATE) == ZMM_STATE, "the operating system has not enabled AVX-512");
    obstacles[NM_AVX512_VNNI] = unless(obstacles[NM_AVX512], has(more.ecx, AVX512_VNNI), "the CPU has no AVX-512 VNNI");
    obstacles[NM_AMX] = amx_obstacle(more.edx);
}

const char *nm_isa_obstacle(NmIsa isa) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    return obstacles[isa];
}

const Kernels *kernels_of(NmIsa isa) {
    switch (isa) {
    case NM_AMX:
    case NM_AVX512_VNNI: return &avx512_vnni_kernels;
    case NM_AVX512: return &avx512_kernels;
    case NM_AVX_VNNI: return &avx_vnni_kernels;
    case NM_AVX2: return &avx2_kernels;
    case NM_SSE4: return &sse4_kernels;
    default: return &portable_kernels;
    }
}

const TileKernels *tile_kernels_of(NmIsa isa) { return isa == NM_AMX ? &amx_kernels : NULL; }
