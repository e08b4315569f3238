/* What the vector unit and the tiles share when they multiply runs. Their integer sums are equal, and both scale them
 * here, in the same order. So both give the same bits. */
#pragma once
#include "kernels/kernels.h"
#include "kernels/prefetch.h"
#include "kernels/vector.h"

INLINE Floats with_scaled_sums(Floats total, Ints sums, Floats units, float row_scale) {
    return multiply_add(to_floats((Words)sums) * units, splat(row_scale), total);
}

INLINE void add_scaled_sums(Ints sums, Floats units, float row_scale, float *out) {
    store_floats(out, with_scaled_sums(load_floats(out), sums, units, row_scale));
}

/* Returns the lines of the run that follows the run at block `first`, moved `lead` bytes further on. */
INLINE Lookahead lookahead_after(const Panel *panel, int first, size_t run_bytes, int lead) {
    const bool is_last = first + RUN_BLOCKS >= panel->blocks;
    const uint8_t *start = is_last ? panel->next : panel->data + (first / RUN_BLOCKS + 1) * run_bytes;
    /* A lead can be kept only where the next panel follows this one in memory. */
    const bool keeps_lead = !is_last || panel->next == panel->data + panel_bytes(panel->type, panel->blocks);
    return (Lookahead){start + (keeps_lead ? lead : 0), start + lead + run_bytes};
}

/* Spreads the fetching of the next runs evenly over the work on this one. The streams take turns. */
typedef struct {
    Lookahead streams[NM_MAX_STREAMS];
    int count;
    int turn;
    int fold_lines; /* So many lines are fetched while one block is folded. */
    int dot_lines;  /* So many lines are fetched during one register tile's pass over one block. */
} Fetcher;

INLINE Lookahead *next_stream(Fetcher *fetcher) {
    Lookahead *stream = &fetcher->streams[fetcher->turn];
    fetcher->turn = fetcher->turn + 1 < fetcher->count ? fetcher->turn + 1 : 0;
    return stream;
}

INLINE void fetch_in_turn(Fetcher *fetcher, int lines) { fetch_lines(next_stream(fetcher), lines); }
