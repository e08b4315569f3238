/* Attention on tiles, over pages that hold their keys and values as pairs of BF16 already.
 *
 * The rows go through a span one band at a time, so that their scores stay in L1 from the first product to the last. */
#include "isa/amx_bf16.h"

#include <math.h>
#include <stdalign.h>

/* The padding spreads the rows over the sets of the cache. */
enum { SCORE_STRIDE = TILE_SPAN_PAGES * NM_PAGE + LANES };

#define LARGEST_BF16 0x1.FEp127f

/* A row's weights, as pairs of BF16, replace the first half of its scores. */
typedef float Scores[BAND_ROWS][SCORE_STRIDE];

typedef Floats BlockSums[BAND_ROWS][PANEL_VECTORS];

void store_paired_value(const float *value, int token, uint8_t *square) {
    Words *pairs = ((Words(*)[PANEL_VECTORS])square)[token % TILE_ROWS];
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        const Words rounded = nearest_bf16(kept_finite(load_floats(value + v * LANES), LARGEST_BF16));
        const Words earlier = load_words(&pairs[v]);
        store_words(&pairs[v],
                    token < TILE_ROWS ? upper_halves(rounded, earlier) : upper_halves(earlier << 16, rounded));
    }
}

/* Fetches the pages of the next span side by side, a little with each slice that the tiles multiply. */
typedef struct {
    const PairedSpan *span;
    int offset;
    int step_bytes;
} SpanFetch;

INLINE void fetch_coming(SpanFetch *fetch) {
    const PairedSpan *span = fetch->span;
    const int end = smaller(fetch->offset + fetch->step_bytes, (span->key_blocks + span->value_blocks) * sizeof(Slice));
    FOR_ROLLED (; fetch->offset < end; fetch->offset += CACHE_LINE)
        FOR_UNROLLED (int page = 0; page < TILE_SPAN_PAGES; page++) prefetch_to_l2(span->coming[page] + fetch->offset);
}

/* Here it is the rows that are used again soon, so the pages are kept out of L1. */
INLINE void load_near_factors(int quadrant, const void *in, size_t in_stride, const Slice *weights) {
    if (quadrant == 0) TILE_LOAD(4, in, in_stride);
    if (quadrant == 0) TILE_STREAM(6, weights, SUMS_STRIDE);
    if (quadrant == 1) TILE_STREAM(7, (const uint8_t *)weights + TILE_BYTES, SUMS_STRIDE);
    if (quadrant == 2) TILE_LOAD(5, (const uint8_t *)in + TILE_ROWS * in_stride, in_stride);
}

#define STORE_SCORES(sums, rows, weights)                                                                              \
    TILE_STORE(sums, &scores[sums / 2 * TILE_ROWS][page * NM_PAGE + sums % 2 * LANES], sizeof *scores)
INLINE void store_scores(int quadrant, Scores scores, int page) { IN_QUADRANT(quadrant, STORE_SCORES); }

INLINE void score_band(const PairedSpan *span, int first_row, int rows, Scores scores, SpanFetch *fetch) {
    for (int page = 0; page < span->page_count; page++)
        FOR_ROLLED (int block = 0; block < span->key_blocks; block++) {
            const uint8_t *queries = span->queries + ((size_t)block * span->rows + first_row) * TILE_BYTES;
            fetch_coming(fetch);
            FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++) {
                if (!has_quadrant(rows, quadrant)) break;
                load_near_factors(quadrant, queries, TILE_BYTES, (const Slice *)span->pages[page] + block);
                if (block == 0 && page > 0) store_scores(quadrant, scores, page - 1);
                if (block == 0) zero_quadrant(quadrant);
                add_bf16_dots(quadrant);
            }
        }
    FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++)
        if (has_quadrant(rows, quadrant)) store_scores(quadrant, scores, span->page_count - 1);
}

INLINE void mask_unseen(SeenTokens seen, int tokens, float *scores) {
    const Ints lane_numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int i = 0; i < tokens; i += LANES) {
        if (i >= seen.begin && i + LANES <= seen.end) continue;
        const Ints is_seen = (lane_numbers + i >= seen.begin) & (lane_numbers + i < seen.end);
        store_floats(scores + i, select_lanes(is_seen, load_floats(scores + i), splat(-INFINITY)));
    }
}

INLINE float peak_of(const float *scores, int tokens, float earlier) {
    Floats peaks[BLOCK_VECTORS] = {splat(earlier), splat(earlier)};
    for (int i = 0; i < tokens; i += NM_PAGE)
        FOR_UNROLLED (int v = 0; v < BLOCK_VECTORS; v++)
            peaks[v] = greater(peaks[v], load_floats(scores + i + v * LANES));
    return reduce_max(greater(peaks[0], peaks[1]));
}

/* Computes 2^x as 2^floor(x) * 2^rest. Its relative error of 1e-4 is far below the rounding to BF16 that follows. */
INLINE Floats coarse_power_or_zero(Floats lanes) {
    const Floats rest = _mm512_reduce_ps(lanes, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Floats series = multiply_add(rest, splat(0.0780245f), splat(0.2260672f));
    series = multiply_add(rest, series, splat(0.6958335f));
    series = multiply_add(rest, series, splat(0.9999252f));
    const __mmask16 counts = _mm512_cmp_ps_mask(lanes, splat(LOWEST_EXPONENT * (float)M_LOG2E), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(counts, series, lanes);
}

/* Replaces a row's scores by its weights, and returns the sum of those. */
INLINE float weigh_row(float *scores, int tokens, float peak) {
    Floats sums = {0};
    for (int i = 0; i < tokens; i += NM_PAGE) {
        const Floats low = coarse_power_or_zero(load_floats(scores + i) - peak);
        const Floats high = coarse_power_or_zero(load_floats(scores + i + LANES) - peak);
        store_words(scores + i / 2, bf16_pairs(low, high));
        sums += low + high;
    }
    return reduce_sum(sums);
}

/* Does one step of an online softmax, and writes the factors by which the rows' earlier terms shrink. */
static NOINLINE void weigh_band(const PairedSpan *span, int first_row, int rows, Scores scores, float *shrinks) {
    const int tokens = span->page_count * NM_PAGE;
    Softmax *states = span->states + first_row;
    for (int r = 0; r < rows; r++) {
        const SeenTokens seen = span->seen[first_row + r];
        if (seen.begin > 0 || seen.end < tokens) mask_unseen(seen, tokens, scores[r]);
        const float peak = peak_of(scores[r], tokens, states[r].maximum);
        shrinks[r] = (states[r].maximum - peak) * (float)M_LN2;
        states[r].maximum = peak;
    }
    for (int r = 0; r < rows; r += LANES) store_floats(shrinks + r, exponential(load_floats(shrinks + r)));
    for (int r = 0; r < rows; r++)
        states[r].sum = fmaf(states[r].sum, shrinks[r], weigh_row(scores[r], tokens, states[r].maximum));
}

INLINE void add_to_sums(const PairedSpan *span, int block, int first_row, int rows, const float *shrinks,
                        BlockSums addends) {
    float *sums = span->sums + ((size_t)block * span->rows + first_row) * NM_PANEL;
    for (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
            float *place = sums + r * NM_PANEL + v * LANES;
            store_floats(place, multiply_add(load_floats(place), splat(shrinks[r]), addends[r][v]));
        }
}

INLINE void sum_values(const PairedSpan *span, int first_row, int rows, Scores weights, const float *shrinks,
                       SpanFetch *fetch) {
    BlockSums addends;
    for (int block = 0; block < span->value_blocks; block++) {
        FOR_ROLLED (int page = 0; page < span->page_count; page++) {
            const Slice *values = (const Slice *)span->pages[page] + span->key_blocks + block;
            fetch_coming(fetch);
            FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++) {
                if (!has_quadrant(rows, quadrant)) break;
                load_near_factors(quadrant, &weights[0][page * NM_PAGE / 2], sizeof *weights, values);
                if (page == 0 && block > 0) store_quadrant(quadrant, addends);
                if (page == 0) zero_quadrant(quadrant);
                add_bf16_dots(quadrant);
            }
        }
        if (block > 0) add_to_sums(span, block - 1, first_row, rows, shrinks, addends);
    }
    store_band(rows, addends);
    add_to_sums(span, span->value_blocks - 1, first_row, rows, shrinks, addends);
}

void attend_paired_span(const PairedSpan *span) {
    alignas(CACHE_LINE) Scores scores;
    const int bands = divide_up(span->rows, BAND_ROWS);
    SpanFetch fetch = {.span = span, .step_bytes = divide_up(sizeof(Slice), bands * span->page_count)};
    configure_tiles();
    for (int row = 0; row < span->rows; row += BAND_ROWS) {
        const int rows = smaller(BAND_ROWS, span->rows - row);
        float shrinks[BAND_ROWS] = {0};
        score_band(span, row, rows, scores, &fetch);
        weigh_band(span, row, rows, scores, shrinks);
        sum_values(span, row, rows, scores, shrinks, &fetch);
    }
}
