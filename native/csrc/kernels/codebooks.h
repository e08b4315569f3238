/* The codebooks of the IQ1, IQ2 and IQ3 types. An entry has four or eight values, and is one word:
 *
 *   byte i: value i's index in `levels_of` | value i + 4's, times 16
 */
#pragma once
#include "base.h"

enum { MOST_ENTRIES = 2048 };
enum { IQ1_OFFSET = 9, IQ2_OFFSET = 43, IQ3_XXS_OFFSET = 62, IQ3_S_OFFSET = 15 };

extern uint32_t codebooks[NM_IQ1_M - NM_IQ2_XXS + 1][MOST_ENTRIES] __attribute__((visibility("hidden")));

INLINE uint32_t *codebook_of(NmType type) { return codebooks[type - NM_IQ2_XXS]; }
INLINE bool is_iq1(NmType type) { return type == NM_IQ1_S || type == NM_IQ1_M; }
INLINE bool is_iq2(NmType type) { return type == NM_IQ2_XXS || type == NM_IQ2_XS || type == NM_IQ2_S; }
INLINE bool is_iq3(NmType type) { return type == NM_IQ3_XXS || type == NM_IQ3_S; }
INLINE bool is_coded(NmType type) { return is_iq1(type) || is_iq2(type) || is_iq3(type); }

/* Returns a table of 16 bytes: the levels plus the offset, and from index 8 on the negated levels plus the offset.
 * IQ1's levels are -1, 0 and 1, counted in eighths. They are moved up by an eighth, and from index 8 on down. */
INLINE const uint8_t *levels_of(NmType type) {
    static const uint8_t iq1[16] = {2, 10, 18, [8] = 0, 8, 16};
    static const uint8_t iq2[16] = {51, 68, 86, [8] = 35, 18, 0};
    static const uint8_t iq3_xxs[16] = {66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0};
    static const uint8_t iq3_s[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};
    if (is_iq1(type)) return iq1;
    if (is_iq2(type)) return iq2;
    return type == NM_IQ3_XXS ? iq3_xxs : iq3_s;
}
