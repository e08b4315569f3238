/* AVX-512 with the int8 dot product. */
#pragma once
#include "isa/x86_512.h"

enum { PARTIAL_LIMIT = 0 };

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, (__m512i)values);
}

INLINE Ints dot_finish(Ints partial) { return partial; }
