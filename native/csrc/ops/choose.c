/* An indexer's choice: scores every entry for each row, and keeps the best.
 *
 * The scores of a whole step would not fit in memory, so rows are taken in rounds. A band is a few rows of one
 * sequence, which share the work of turning entries into panels. A row that sees no more entries than it may choose is
 * left out. */
#include "ops/cache.h"
#include "ops/entries.h"
#include "ops/operand.h"
#include "ops/ops.h"

enum { BAND_TOKENS = 32, OPERAND_ROWS = 256, PART_ENTRIES = 512 };
enum { MOST_BANDS = NM_MAX_OUTPUTS, ROUND_SCORES = 8 << 20 };

typedef struct {
    const NmSequence *sequence;
    int first_row, tokens;
    size_t first_score;
    int stride; /* Each row has room for so many scores. */
} Band;

typedef struct {
    const NmRuntime *runtime;
    const NmChoose *op;
    int heads;
    Format format;
    Band bands[MOST_BANDS];
    int band_count;
    int most_tokens;
    int parts; /* The longest band's entries are scored in so many parts. */
    size_t score_count;
    float *scores;
} Round;

static int entries_for(const NmChoose *op, const NmSequence *sequence, int row) {
    return entries_through(position_of(sequence, row), op->entries.ratio);
}

/* Writes entries [first, first + NM_PANEL) as a panel of halves. Those from `end` on are zeros. */
static void fill_panel(const NmChoose *op, const Band *band, int first, int end, uint8_t *panel) {
    const int32_t *pages = op->step->pages + band->sequence->first_page;
    static const uint16_t zeros[NM_MAX_ENTRY_SIZE];
    const uint16_t *entries[NM_PANEL];
    for (int i = 0; i < NM_PANEL; i++) {
        entries[i] = first + i < end ? entry_at(&op->entries, pages, first + i) : zeros;
        if (first + i + NM_PANEL < end)
            prefetch_floats((const float *)entry_at(&op->entries, pages, first + i + NM_PANEL), op->entries.size / 2);
    }
    for (int block = 0; block < op->entries.size / NM_BLOCK; block++) {
        _Alignas(CACHE_LINE) uint16_t square[NM_PANEL][NM_BLOCK];
        for (int i = 0; i < NM_PANEL; i++) memcpy(square[i], entries[i] + block * NM_BLOCK, sizeof square[i]);
        transpose_square(square, panel + block * SQUARE_BYTES);
    }
}

/* Scores `count` panels, which begin at entry `first`, for some of a band's tokens. */
static void score_tokens(const Round *round, const Band *band, Range tokens, const uint8_t *panels, int first,
                         int count, uint8_t *memory) {
    const NmRuntime *runtime = round->runtime;
    const NmChoose *op = round->op;
    const int size = op->entries.size;
    Operand queries = {.rows = (tokens.end - tokens.begin) * round->heads, .blocks = size / NM_BLOCK};
    size_t bytes = 0;
    operand_reserve(runtime, &queries, round->format, &bytes);
    float *tile = (float *)(memory + bytes);
    for (int row = 0; row < queries.rows; row++) {
        const float *in = row_at(&op->queries, band->first_row + tokens.begin + row / round->heads);
        operand_fill(runtime, &queries, memory, row, 0, queries.blocks, in + row % round->heads * size, NM_BLOCK);
    }
    Multiply *multiply = multiply_for(runtime, round->format, NM_F16, queries.rows);
    for (int index = 0; index < count; index++) {
        const uint8_t *data = panels + index * queries.blocks * SQUARE_BYTES;
        const Panel keys = {.data = data, .type = NM_F16, .blocks = queries.blocks, .next = data};
        multiply(&keys, memory + queries.offsets[round->format], queries.rows, tile, false);
        for (int token = tokens.begin; token < tokens.end; token++) {
            const float *weights = op->weights.data ? row_at(&op->weights, band->first_row + token) : NULL;
            float *out = round->scores + band->first_score + (size_t)token * band->stride + first + index * NM_PANEL;
            const float *products = tile + (token - tokens.begin) * round->heads * NM_PANEL;
            runtime->kernels->sum_positives(products, round->heads, weights, out);
        }
    }
}

/* A unit is one part of one band's entries. */
static void score_task(const void *argument, int begin, int end, void *scratch) {
    const Round *round = argument;
    const NmChoose *op = round->op;
    const size_t panel_size = op->entries.size / NM_BLOCK * SQUARE_BYTES;
    const int tokens_at_once = larger(1, OPERAND_ROWS / round->heads);
    uint8_t *panels = scratch;
    for (int unit = begin; unit < end; unit++) {
        const Band *band = &round->bands[unit / round->parts];
        const int entries = entries_for(op, band->sequence, band->first_row + band->tokens - 1);
        const int first = unit % round->parts * PART_ENTRIES;
        if (first >= entries) continue;
        const int count = divide_up(smaller(PART_ENTRIES, entries - first), NM_PANEL);
        for (int i = 0; i < count; i++) fill_panel(op, band, first + i * NM_PANEL, entries, panels + i * panel_size);
        for (int token = 0; token < band->tokens; token += tokens_at_once) {
            const Range tokens = {token, smaller(band->tokens, token + tokens_at_once)};
            score_tokens(round, band, tokens, panels, first, count, panels + count * panel_size);
        }
    }
}

typedef uint32_t __attribute__((may_alias)) SortKey;

/* Turns scores into integers that sort as they do, so that even NaNs have an order. */
static void make_sort_keys(SortKey *keys, int count) {
    for (int i = 0; i < count; i++) keys[i] ^= (uint32_t)((int32_t)keys[i] >> 31) | 1u << 31;
}

/* The lowest key that is chosen, and how many keys that equal it are. */
typedef struct {
    uint32_t key;
    int ties;
} Threshold;

/* Finds the threshold's bits from the highest down, by counting the keys that share the bits so far. */
static Threshold find_threshold(const SortKey *keys, int count, int top) {
    enum { BITS = 11, BUCKETS = 1 << BITS };
    Threshold threshold = {.key = 0, .ties = top};
    for (int shift = 2 * BITS; shift >= 0; shift -= BITS) {
        int counts[BUCKETS] = {0};
        const uint32_t known = (uint32_t)(~0ull << (shift + BITS));
        for (int i = 0; i < count; i++)
            if ((keys[i] & known) == threshold.key) counts[keys[i] >> shift & (BUCKETS - 1)]++;
        uint32_t bucket = BUCKETS - 1;
        for (; counts[bucket] < threshold.ties; bucket--) threshold.ties -= counts[bucket];
        threshold.key |= bucket << shift;
    }
    return threshold;
}

/* Writes the best entries in rising order. A tie goes to the earlier entry. */
static void keep_best(SortKey *keys, int count, int top, int32_t *chosen) {
    make_sort_keys(keys, count);
    Threshold threshold = find_threshold(keys, count, top);
    for (int entry = 0, kept = 0; kept < top; entry++) {
        chosen[kept] = entry;
        if (keys[entry] == threshold.key) kept += threshold.ties-- > 0;
        else kept += keys[entry] > threshold.key;
    }
}

/* A unit is one token of one band. */
static void keep_task(const void *argument, int begin, int end, void *scratch) {
    const Round *round = argument;
    const NmChoose *op = round->op;
    (void)scratch;
    for (int unit = begin; unit < end; unit++) {
        const Band *band = &round->bands[unit / round->most_tokens];
        const int token = unit % round->most_tokens;
        if (token >= band->tokens) continue;
        const int row = band->first_row + token;
        SortKey *keys = (SortKey *)(round->scores + band->first_score + (size_t)token * band->stride);
        keep_best(keys, entries_for(op, band->sequence, row), op->out.width, (int32_t *)row_at(&op->out, row));
    }
}

static Needs parts_of_band(const void *argument, int unit) {
    const Round *round = argument;
    return (Needs){.first = unit / round->most_tokens * round->parts, .count = round->parts, .stride = 1};
}

/* Returns false if there is not enough memory. */
static bool run_round(NmRuntime *runtime, Round *round) {
    if (!round->band_count) return true;
    round->scores = (float *)shared_scratch(runtime, round->score_count * sizeof(float));
    if (!round->scores) return false;
    Phase phases[] = {
        {score_task, round, round->band_count * round->parts, .grain = 1},
        {keep_task, round, round->band_count * round->most_tokens, .grain = 1, .needs = parts_of_band},
    };
    pool_run_phases(runtime->pool, phases, 2);
    round->band_count = 0;
    round->most_tokens = 0;
    round->parts = 0;
    round->score_count = 0;
    return true;
}

static void add_band(Round *round, const NmSequence *sequence, int first_row, int tokens, NmCounter *counter) {
    const NmChoose *op = round->op;
    const int entries = entries_for(op, sequence, first_row + tokens - 1);
    const int stride = round_up(entries, NM_PANEL);
    round->bands[round->band_count++] = (Band){sequence, first_row, tokens, round->score_count, stride};
    round->most_tokens = larger(round->most_tokens, tokens);
    round->parts = larger(round->parts, divide_up(entries, PART_ENTRIES));
    round->score_count += (size_t)tokens * stride;
    count_macs(round->runtime, counter, NM_F16, tokens, (uint64_t)tokens * entries * op->queries.width);
    counter->cache_bytes += (size_t)entries * op->entries.size * sizeof(uint16_t);
}

NmStatus run_choose(NmRuntime *runtime, const NmChoose *op, NmCounter *counter) {
    Round round = {.runtime = runtime,
                   .op = op,
                   .heads = op->queries.width / op->entries.size,
                   .format = format_for_halves(runtime, op->is_precise)};
    const int first_choosing = first_position_to_choose(op->out.width, op->entries.ratio);
    for (int i = 0; i < op->step->sequence_count; i++) {
        const NmSequence *sequence = &op->step->sequences[i];
        const int end_row = sequence->first_row + sequence->rows;
        const int first_row = sequence->first_row + larger(0, first_choosing - sequence->position);
        for (int row = first_row; row < end_row; row += BAND_TOKENS) {
            add_band(&round, sequence, row, smaller(BAND_TOKENS, end_row - row), counter);
            const bool is_full = round.band_count == MOST_BANDS || round.score_count >= ROUND_SCORES;
            if (is_full && !run_round(runtime, &round)) return NM_NO_MEMORY;
        }
    }
    return run_round(runtime, &round) ? NM_OK : NM_NO_MEMORY;
}
