/* The angles by which a rope turns each row of a step. */
#pragma once
#include "runtime/runtime.h"

INLINE float *angles_of(const NmRope *rope, int row) { return rope->angles + (size_t)row * 2 * rope->size; }

/* Writes a cosine for each value of a head, and then the signed sine by which that value's partner is scaled. */
void fill_angles(const NmRope *rope, int position, float *angles);

/* Computes the rope's angles, unless an earlier layer has done so in this step. */
void update_angles(NmRuntime *runtime, const NmStep *step, NmRope *rope);
