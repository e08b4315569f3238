#include "kernels/codebooks.h"

uint32_t codebooks[NM_IQ1_M - NM_IQ2_XXS + 1][MOST_ENTRIES];

/* Returns where a codebook's value stands in `levels_of`. */
static uint32_t level_index(NmType type, int value) {
    if (is_iq1(type)) return value + 1;
    if (is_iq2(type)) return value / 16;
    return type == NM_IQ3_XXS ? value / 8 : value / 2;
}

void nm_set_codebook(NmType type, const int8_t *values, int count) {
    if (!is_coded(type)) return;
    const int entry_size = is_iq3(type) ? 4 : 8;
    const int entries = smaller(count / entry_size, MOST_ENTRIES);
    for (int entry = 0; entry < entries; entry++) {
        uint32_t word = 0;
        for (int i = 0; i < entry_size; i++) {
            const int shift = i % 4 * 8 + i / 4 * 4;
            word |= level_index(type, values[entry * entry_size + i]) << shift;
        }
        codebook_of(type)[entry] = word;
    }
}
