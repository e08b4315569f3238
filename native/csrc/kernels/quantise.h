#pragma once
#include "kernels/layout.h"

/* Turns `count` floats of any float type into F32, Q8_0 or Q4_0, as a GGUF file holds them. */
void quantise(NmType from, const uint8_t *in, int count, NmType to, uint8_t *out);
