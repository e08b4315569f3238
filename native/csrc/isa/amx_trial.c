/* The last test of AMX, after the CPU has said that it has it. This file is compiled for plain x86-64. */
#include "isa/cpu.h"
#include "kernels/half.h"
#include "kernels/pack.h"
#include "platform/platform.h"

enum { TRIAL_ROWS = 2, HALF_ONE = 0x3C00, Q4_OFFSET = 8 };

/* Both are small integers, which BF16 holds exactly. */
static int known_weight(int column, int input) { return (3 * input + column) % 11 - 5; }
static int known_value(int row, int input) { return input ? (input + 5 * row) % 7 - 2 : INT8_MAX; }

/* Writes 32 weights of a column as a file would have them: in BF16, or as a quantisation block of Q4_0. */
static void write_known_column(NmType type, int column, uint16_t *out) {
    if (type == NM_BF16) {
        for (int i = 0; i < NM_BLOCK; i++) out[i] = float_to_bits(known_weight(column, i)) >> 16;
        return;
    }
    out[0] = HALF_ONE;
    uint8_t *codes = (uint8_t *)(out + 1);
    for (int i = 0; i < NM_BLOCK / 2; i++)
        codes[i] = (known_weight(column, i) + Q4_OFFSET) | (known_weight(column, i + NM_BLOCK / 2) + Q4_OFFSET) << 4;
}

/* Folding rounds the weights of Q4_0, so the vector unit says what their product must be. */
static bool agrees_with_vectors(const Kernels *vectors, const Panel *panel, const void *operand, const float *tile) {
    float expected[TRIAL_ROWS * NM_PANEL];
    vectors->multiply[LONG_RUNS](panel, operand, TRIAL_ROWS, expected, false);
    return !memcmp(tile, expected, sizeof expected);
}

static bool is_known_product(float tile[TRIAL_ROWS][NM_PANEL]) {
    for (int row = 0; row < TRIAL_ROWS; row++)
        for (int column = 0; column < NM_PANEL; column++) {
            int expected = 0;
            for (int i = 0; i < NM_BLOCK; i++) expected += known_value(row, i) * known_weight(column, i);
            if (tile[row][column] != expected) return false;
        }
    return true;
}

static bool multiplies_correctly(NmType type, Format format, const Kernels *vectors, const TileKernels *tiles) {
    uint16_t columns[NM_PANEL][NM_BLOCK];
    uint32_t packed[NM_PANEL * NM_BLOCK / 2];
    for (int column = 0; column < NM_PANEL; column++) write_known_column(type, column, columns[column]);
    pack(type, (const uint8_t *)columns, sizeof columns[0], NM_PANEL, NM_BLOCK, (uint8_t *)packed);

    Prepare *prepare = is_bf16(format) ? tiles->prepare[format] : vectors->prepare[format];
    Int8Run operand[TILE_ROWS] = {0};
    for (int row = 0; row < TRIAL_ROWS; row++) {
        float in[NM_BLOCK];
        for (int i = 0; i < NM_BLOCK; i++) in[i] = known_value(row, i);
        prepare(in, NM_BLOCK, 1, (uint8_t *)operand + row * piece_bytes(format), 0);
    }

    const Panel panel = {.data = (uint8_t *)packed, .type = type, .blocks = 1, .next = (uint8_t *)packed};
    float tile[TRIAL_ROWS][NM_PANEL];
    tiles->multiply[format](&panel, operand, TRIAL_ROWS, (float *)tile, false);
    return is_bf16(format) ? is_known_product(tile) : agrees_with_vectors(vectors, &panel, operand, (float *)tile);
}

/* Returns NULL if the system grants AMX and known products come out right, or else what went wrong. */
const char *try_amx(const Kernels *vectors, const TileKernels *tiles) {
    const char *refusal = request_amx_permission();
    if (refusal) return refusal;
    const bool is_right = multiplies_correctly(NM_BF16, BFLOAT16, vectors, tiles) &&
                          multiplies_correctly(NM_Q4_0, LONG_RUNS, vectors, tiles);
    release_tiles();
    return is_right ? NULL : "the AMX unit gave a wrong answer to a known product";
}
