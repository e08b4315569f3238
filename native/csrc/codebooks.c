#include "codebooks.h"

uint32_t codebooks[NM_IQ1_M - NM_IQ2_XXS + 1][MOST_ENTRIES];

static uint32_t place_of(NmType type, int value) {
    if (is_iq1(type)) return value + 1;
    return value / (is_iq2(type) ? 16 : type == NM_IQ3_XXS ? 8 : 2);
}

void nm_set_codebook(NmType type, const int8_t *values, int count) {
    const int size = is_iq3(type) ? 4 : 8;
    for (int entry = 0; is_coded(type) && entry < smaller(count / size, MOST_ENTRIES); entry++) {
        uint32_t word = 0;
        for (int i = 0; i < size; i++) word |= place_of(type, values[entry * size + i]) << (i % 4 * 8 + i / 4 * 4);
        codebook_of(type)[entry] = word;
    }
}
