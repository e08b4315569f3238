#include "ops/band.h"
#include "ops/gather.h"
#include "ops/operand.h"
#include <float.h>
#include <math.h>

/* One band's work on one group of heads, and where its arrays lie in the thread's memory. */
typedef struct {
    const Attention *attention;
    const Band *band;
    int kv_head;
    int rows;
    uint8_t *memory;
    Format key_format, value_format;
    Operand queries, weights;
    float *scores;    /* There is a tile for each page, which makes them a FLOAT32 operand too. */
    uint8_t *decoded; /* This is scratch for keys_of and values_of. */
    NmCache gathered; /* This has one span of one head. */
} BandWork;

static Format format_for_cache(const Attention *attention, NmType type) {
    const NmRuntime *runtime = attention->runtime;
    const Format format =
        type == NM_F16 ? format_for_halves(runtime, attention->op->is_precise) : format_for(runtime, type);
    return format == FLOAT32 && attends_in_int16(runtime) ? INT16 : format;
}

static BandWork lay_out(const Attention *attention, const Band *band, int head, uint8_t *memory) {
    const NmRuntime *runtime = attention->runtime;
    const NmCache *cache = &attention->op->cache;
    const int rows = rows_of(attention, band);
    BandWork work = {.attention = attention,
                     .band = band,
                     .kv_head = head / attention->groups_per_kv_head,
                     .rows = rows,
                     .memory = memory,
                     .key_format = format_for_cache(attention, transposes_keys(cache) ? NM_F16 : cache->key_type),
                     .value_format = format_for_cache(attention, NM_F16),
                     .queries = {.rows = rows, .blocks = head_blocks(cache)},
                     .weights = {.rows = rows, .blocks = attention->span_pages}};
    size_t bytes = 0;
    operand_reserve(runtime, &work.queries, work.key_format, &bytes);
    operand_reserve(runtime, &work.weights, work.value_format, &bytes);
    work.decoded = memory + reserve(&bytes, larger(attention->span_pages, head_blocks(cache) + 1) * SQUARE_BYTES);
    work.gathered = *cache;
    work.gathered.heads = 1;
    work.gathered.data = memory + reserve(&bytes, band->gathers ? attention->span_pages * head_bytes(cache) : 0);
    work.scores = (float *)(memory + bytes);
    return work;
}

void prepare_queries(const Attention *attention, const Band *band, int head, uint8_t *memory) {
    const NmAttend *op = attention->op;
    const BandWork work = lay_out(attention, band, head, memory);
    float scaled[work.queries.blocks * NM_BLOCK];
    memset(scaled, 0, sizeof scaled);
    const float scale = has_paired_pages(attention->runtime, op) ? op->scale * M_LOG2E : op->scale;
    for (int row = 0; row < work.rows; row++) {
        const float *query = head_in(attention, &op->queries, op->cache.head_size, band, head, row);
        if (row + ROWS_AHEAD < work.rows)
            prefetch_floats(head_in(attention, &op->queries, op->cache.head_size, band, head, row + ROWS_AHEAD),
                            op->cache.head_size);
        const int step_row = band->first_row + row / attention->group;
        place_head(attention->runtime->kernels, op, op->query_norm, query, step_row, scaled);
        for (int i = 0; i < op->cache.head_size; i++) scaled[i] *= scale;
        operand_fill(attention->runtime, &work.queries, memory, row, 0, work.queries.blocks, scaled, NM_BLOCK);
    }
}

/* Some pages of the sequence, from page `first` on. While they are multiplied, the next span's are fetched: with each
 * block of halves goes a slice of one of those pages. */
typedef struct {
    int first;
    int count;
    const NmCache *cache; /* The next two say where in this cache the span lies. */
    const int32_t *pages;
    int head;
    const uint8_t **coming; /* For each page, the page of the next span that is fetched meanwhile. */
    int key_slices;         /* So many slices go with the keys, and the rest go with the values. */
    int slice_bytes;
} Span;

static void score_span(const BandWork *work, const Span *span) {
    const NmRuntime *runtime = work->attention->runtime;
    const uint8_t *queries = work->memory + work->queries.offsets[work->key_format];
    const uint8_t *later[work->queries.blocks];
    for (int page = 0; page < span->count; page++) {
        Panel keys = keys_of(runtime, span->cache, span->pages[page], span->head, work->decoded);
        for (int block = 0; block < span->key_slices; block++)
            later[block] = span->coming[page] + block * span->slice_bytes;
        keys.next = span->coming[page];
        keys.later = span->key_slices ? later : NULL;
        keys.later_bytes = span->slice_bytes;
        Multiply *multiply = multiply_for(runtime, work->key_format, keys.type, work->rows);
        multiply(&keys, queries, work->rows, work->scores + page * work->rows * NM_PAGE, false);
    }
}

/* Masks the scores of the tokens that come after a row's sight, or before its window. */
static void mask_unseen(const BandWork *work, const Span *span) {
    const NmAttend *op = work->attention->op;
    const Band *band = work->band;
    const int group = work->attention->group;
    const int first_seen_by_all = first_seen_by(op, band, band->tokens - 1);
    for (int page = 0; page < span->count; page++) {
        const int start = (span->first + page) * NM_PAGE;
        if (start >= first_seen_by_all && start + NM_PAGE <= last_seen(band, 0) + 1) continue;
        for (int token = 0; token < band->tokens; token++) {
            const int last = last_seen(band, token) - start;
            const int earliest = first_seen_by(op, band, token) - start;
            for (int head = 0; head < group; head++) {
                float *scores = work->scores + (page * work->rows + token * group + head) * NM_PAGE;
                for (int i = 0; i < smaller(earliest, NM_PAGE); i++) scores[i] = -INFINITY;
                for (int i = larger(last + 1, 0); i < NM_PAGE; i++) scores[i] = -INFINITY;
            }
        }
    }
}

static void shrink_sums(const BandWork *work, const float *shrinks, float *sums) {
    for (int row = 0; row < work->rows; row++) {
        if (shrinks[row] == 1) continue;
        for (int block = 0; block < work->attention->value_blocks; block++)
            for (int i = 0; i < NM_PANEL; i++) sums[(block * work->rows + row) * NM_PANEL + i] *= shrinks[row];
    }
}

static void weigh_values(const BandWork *work, const Span *span, float *sums, bool accumulate) {
    const Attention *attention = work->attention;
    const NmRuntime *runtime = attention->runtime;
    /* Integers share a scale over the span's tokens. In a band's own span, that would depend on the later ones. */
    const bool is_own = span->first / attention->span_pages == span_of(attention, last_seen(work->band, 0));
    const Format format = is_own && work->value_format == INT16 ? FLOAT32 : work->value_format;
    const void *weights = work->scores;
    if (format != FLOAT32) {
        operand_fill_from_tiles(runtime, &work->weights, work->memory, 0, span->count, work->scores);
        weights = work->memory + work->weights.offsets[format];
    }
    Multiply *multiply = multiply_for(runtime, format, NM_F16, work->rows);
    const uint8_t *later[span->count];
    for (int block = 0; block < attention->value_blocks; block++) {
        Panel values =
            values_of(runtime->kernels, span->cache, span->pages, span->count, span->head, block, work->decoded);
        for (int page = 0; page < span->count; page++)
            later[page] = span->coming[page] + (span->key_slices + block) * span->slice_bytes;
        values.later = later;
        values.later_bytes = span->slice_bytes;
        multiply(&values, weights, work->rows, sums + block * work->rows * NM_PANEL, accumulate);
    }
}

static void attend_paired_spans(const BandWork *work, int begin, int end, Partial out) {
    const Attention *attention = work->attention;
    const Band *band = work->band;
    const NmCache *cache = &attention->op->cache;
    const int page_count = pages_seen(band);
    SeenTokens seen[work->rows];
    PairedSpan span = {.key_blocks = head_blocks(cache),
                       .value_blocks = attention->value_blocks,
                       .rows = work->rows,
                       .queries = work->memory + work->queries.offsets[BFLOAT16],
                       .seen = seen,
                       .states = out.states,
                       .sums = out.sums};
    memset(out.sums, 0, attention->value_blocks * work->rows * NM_PANEL * sizeof(float));
    for (int first = begin * TILE_SPAN_PAGES; first < end * TILE_SPAN_PAGES; first += TILE_SPAN_PAGES) {
        span.page_count = smaller(TILE_SPAN_PAGES, page_count - first);
        for (int i = 0; i < TILE_SPAN_PAGES; i++) {
            const int page = smaller(first + i, page_count - 1);
            const int coming_page = smaller(page + TILE_SPAN_PAGES, page_count - 1);
            span.pages[i] = cached_keys(cache, band->pages[page], work->kv_head);
            span.coming[i] = cached_keys(cache, band->pages[coming_page], work->kv_head);
        }
        for (int token = 0; token < band->tokens; token++) {
            const SeenTokens tokens = {first_seen_by(attention->op, band, token) - first * NM_PAGE,
                                       last_seen(band, token) + 1 - first * NM_PAGE};
            for (int head = 0; head < attention->group; head++) seen[token * attention->group + head] = tokens;
        }
        attention->runtime->tiles->attend(&span);
    }
    for (int row = 0; row < work->rows; row++) out.states[row].maximum *= (float)M_LN2;
}

static void find_span(const BandWork *work, int page_count, Span *span) {
    const Attention *attention = work->attention;
    span->cache = &attention->op->cache;
    span->pages = work->band->pages + span->first;
    span->head = work->kv_head;
    for (int page = 0; page < span->count; page++) {
        const int coming_page = smaller(span->first + attention->span_pages + page, page_count - 1);
        span->coming[page] = cached_keys(span->cache, work->band->pages[coming_page], span->head);
    }
}

static void gather_span(const BandWork *work, Span *span) {
    static const int32_t in_order[TILE_SPAN_PAGES] = {0, 1, 2, 3, 4, 5, 6, 7};
    const Attention *attention = work->attention;
    const int end = smaller((span->first + span->count) * NM_PAGE, work->band->position + 1);
    gather_pages(attention->runtime->kernels, attention->op, work->band->first_row, work->kv_head,
                 span->first * NM_PAGE, end, &work->gathered);
    span->cache = &work->gathered;
    span->pages = in_order;
    span->head = 0;
    for (int page = 0; page < span->count; page++) span->coming[page] = work->gathered.data;
}

void attend_spans(const Attention *attention, const Band *band, int head, int begin, int end, Partial out,
                  uint8_t *memory) {
    const NmCache *cache = &attention->op->cache;
    const BandWork work = lay_out(attention, band, head, memory);
    for (int row = 0; row < work.rows; row++) out.states[row] = (Softmax){-FLT_MAX, 0};
    if (has_paired_pages(attention->runtime, attention->op)) {
        attend_paired_spans(&work, begin, end, out);
        return;
    }

    const int page_count = pages_seen(band);
    const uint8_t *coming[attention->span_pages];
    Span span = {.coming = coming,
                 .key_slices = transposes_keys(cache) || cache->key_type == NM_F16 ? head_blocks(cache) : 0};
    span.slice_bytes = divide_up(head_bytes(cache), span.key_slices + attention->value_blocks);

    float shrinks[round_up(work.rows, NM_BLOCK)];
    memset(shrinks, 0, sizeof shrinks);
    for (int index = begin; index < end; index++) {
        span.first = index * attention->span_pages;
        span.count = smaller(attention->span_pages, page_count - span.first);
        if (band->gathers) gather_span(&work, &span);
        else find_span(&work, page_count, &span);
        score_span(&work, &span);
        mask_unseen(&work, &span);
        attention->runtime->kernels->softmax(work.scores, work.rows, span.count, out.states, shrinks);
        if (index > begin) shrink_sums(&work, shrinks, out.sums);
        weigh_values(&work, &span, out.sums, index > begin);
    }
}
