/* A sequence's last few rows, for operations that look back. Each slot has a ring, in which a position's row lies at
 * position % rows. A ring is longer than any look back by more than a draft, so a rejected token is just overwritten.
 */
#pragma once
#include "base.h"

enum { MAX_TAPS = 4 };

typedef struct {
    float *slots;
    size_t slot_floats;
    int rows;
    const NmRows *in; /* These are the step's own rows. The ring has their stride. */
} Ring;

INLINE Ring ring_for(const NmHistory *history, const NmRows *in) {
    return (Ring){history->slots, (size_t)history->rows * in->stride, history->rows, in};
}

INLINE float *ring_row(const Ring *ring, int slot, int position) {
    return ring->slots + slot * ring->slot_floats + (size_t)(position % ring->rows) * ring->in->stride;
}

/* Returns a position's row, from the step or from the ring. */
INLINE const float *row_from(const Ring *ring, const NmSequence *sequence, int position) {
    if (position < sequence->position) return ring_row(ring, sequence->state.source, position);
    return row_at(ring->in, sequence->first_row + position - sequence->position);
}

/* Brings some columns of a sequence's ring up to date. Nothing may read the earlier rows after this. */
INLINE void remember_columns(const Ring *ring, const NmSequence *sequence, int first, int count) {
    const bool changes_slot = sequence->state.source != sequence->state.slot;
    const int oldest = larger(changes_slot ? 0 : sequence->position, end_of(sequence) - ring->rows);
    for (int position = oldest; position < end_of(sequence); position++)
        memcpy(ring_row(ring, sequence->state.slot, position) + first, row_from(ring, sequence, position) + first,
               count * sizeof(float));
}
