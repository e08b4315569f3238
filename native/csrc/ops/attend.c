/* Causal attention with an online softmax.
 *
 * A band is a few tokens of one sequence. A unit is a band's queries for one KV head, against one
 * part of the context. The context has several parts only if there would be too few units. */
#include "cache.h"
#include "operand.h"
#include "ops.h"
#include <float.h>
#include <math.h>

enum { VECTOR_BAND_ROWS = 96, TILE_BAND_ROWS = 128 };
enum { VECTOR_SPAN_PAGES = 4, TILE_SPAN_PAGES = 8 }; /* scored together, before their softmax */
enum { UNITS_PER_THREAD = 4, LEAST_PART_PAGES = 8 };

typedef struct {
    const int32_t *pages;
    int first_row, tokens, position;
} Band;

typedef struct {
    const NmRuntime *runtime;
    const NmAttend *op;
    Band *bands;
    int band_count, group, parts, value_blocks;
    uint8_t *results; /* one for each unit, if there are several parts */
    size_t result_bytes;
} Job;

/* What a unit has summed: [value blocks][rows][NM_PANEL] floats, and each row's softmax. */
typedef struct {
    float *sums;
    Softmax *states;
} Result;

static int query_heads(const NmAttend *op) { return op->queries.width / op->cache.head_size; }
static int value_size(const NmAttend *op) { return op->out.width / query_heads(op); }

static size_t result_bytes(const Job *job, int rows) {
    return round_up(rows * (job->value_blocks * NM_PANEL * sizeof(float) + sizeof(Softmax)), CACHE_LINE);
}

static Result result_in(uint8_t *memory, const Job *job, int rows) {
    return (Result){(float *)memory, (Softmax *)((float *)memory + rows * job->value_blocks * NM_PANEL)};
}

static int first_seen(const NmAttend *op, int position) {
    return op->window ? larger(0, position + 1 - op->window) : 0;
}

/* By these rows of a sequence. */
static int pages_seen(const NmAttend *op, int position, int rows) {
    return divide_up(position + rows, NM_PAGE) - first_seen(op, position) / NM_PAGE;
}

/* Row r of a unit is one query head of one token. */
static float *head_in(const Job *job, const NmRows *rows, int size, const Band *band, int kv_head, int r) {
    return row_at(rows, band->first_row + r / job->group) + (kv_head * job->group + r % job->group) * size;
}

static void fill_queries(const Job *job, const Band *band, int head, const Operand *queries, uint8_t *memory) {
    const int size = job->op->cache.head_size;
    float scaled[queries->blocks * NM_BLOCK];
    memset(scaled, 0, sizeof scaled);
    for (int r = 0; r < queries->rows; r++) {
        const float *query = head_in(job, &job->op->queries, size, band, head, r);
        for (int i = 0; i < size; i++) scaled[i] = query[i] * job->op->scale;
        operand_fill(job->runtime, queries, memory, r, 0, queries->blocks, scaled);
    }
}

static void shrink_row(Result result, int rows, int blocks, int row, float factor) {
    for (int b = 0; b < blocks; b++)
        for (int i = 0; i < NM_PANEL; i++) result.sums[(b * rows + row) * NM_PANEL + i] *= factor;
}

/* Of `pages` pages from `first` on, each row sees only its own window. */
static void hide_unseen(const Job *job, const Band *band, int first, int pages, float *scores) {
    const int rows = band->tokens * job->group;
    for (int p = 0, start = first * NM_PAGE; p < pages; p++, start += NM_PAGE) {
        if (start >= first_seen(job->op, band->position + band->tokens - 1) && start + NM_PAGE <= band->position + 1)
            continue;
        for (int token = 0; token < band->tokens; token++) {
            const int last = band->position + token - start, earliest = first_seen(job->op, start + last) - start;
            float *row = scores + (p * rows + token * job->group) * NM_PAGE;
            for (int r = 0; r < job->group; r++, row += NM_PAGE) {
                for (int t = 0; t < smaller(earliest, NM_PAGE); t++) row[t] = -INFINITY;
                for (int t = larger(last + 1, 0); t < NM_PAGE; t++) row[t] = -INFINITY;
            }
        }
    }
}

static void attend_part(const Job *job, const Band *band, int head, int part, Result result, uint8_t *memory) {
    const NmRuntime *runtime = job->runtime;
    const NmAttend *op = job->op;
    const NmCache *cache = &op->cache;
    const int rows = band->tokens * job->group, blocks = job->value_blocks, tile = rows * NM_PANEL;
    const int unseen = first_seen(op, band->position) / NM_PAGE, seen = pages_seen(op, band->position, band->tokens);
    const int begin = unseen + part_start(seen, job->parts, part),
              end = unseen + part_start(seen, job->parts, part + 1);

    Operand queries = {.rows = rows, .blocks = head_blocks(cache), .is_attention = true}, weights = queries;
    const Format format = format_of(runtime, &weights, NM_F16);
    const int span = weights.blocks = format == BFLOAT16 ? TILE_SPAN_PAGES : VECTOR_SPAN_PAGES;
    size_t bytes = 0;
    operand_reserve(runtime, &queries, cache->is_latent ? NM_F16 : cache->key_type, &bytes);
    uint8_t *decoded = memory + reserve(&bytes, larger(span, queries.blocks + 1) * SQUARE_BYTES);
    operand_reserve(runtime, &weights, NM_F16, &bytes);
    /* The scores, a tile for each page, are already laid out as a float32 operand. */
    float *scores = (float *)(memory + (format == FLOAT32 ? weights.offsets[FLOAT32] : bytes));

    /* While a span is multiplied, the next is fetched: with each block of floats, a slice of a page. */
    const int key_slices = cache->is_latent || cache->key_type == NM_F16 ? queries.blocks : 0;
    const int slice = divide_up(head_bytes(cache), key_slices + blocks);
    const uint8_t *coming[span], *later[larger(span, key_slices)];

    float shrinks[round_up(rows, NM_BLOCK)];
    memset(shrinks, 0, sizeof shrinks);
    fill_queries(job, band, head, &queries, memory);
    memset(result.sums, 0, blocks * tile * sizeof(float));
    for (int r = 0; r < rows; r++) result.states[r] = (Softmax){-FLT_MAX, 0};

    for (int first = begin; first < end; first += span) {
        const int32_t *pages = band->pages + first;
        int count = smaller(span, end - first);
        for (int p = 0; p < span; p++)
            coming[p] = cached_keys(cache, band->pages[smaller(first + span + p, end - 1)], head);
        for (int p = 0; p < count; p++) {
            for (int b = 0; b < key_slices; b++) later[b] = coming[p] + b * slice;
            Panel keys = keys_of(runtime->kernels, cache, pages[p], head, decoded);
            keys.next = coming[p], keys.later = later, keys.later_bytes = slice;
            operand_multiply(runtime, &queries, memory, &keys, scores + p * tile, false);
        }
        hide_unseen(job, band, first, count, scores);
        runtime->kernels->soften(scores, rows, count, result.states, shrinks);
        for (int r = 0; r < rows && first > begin; r++)
            if (shrinks[r] != 1) shrink_row(result, rows, blocks, r, shrinks[r]);
        for (int r = 0; r < rows && format != FLOAT32; r++)
            operand_fill_from_tiles(runtime, &weights, memory, r, count, scores);
        for (int b = 0; b < blocks; b++) {
            Panel values = values_of(runtime->kernels, cache, pages, count, head, b, decoded);
            for (int p = 0; p < count; p++) later[p] = coming[p] + (key_slices + b) * slice;
            values.later = later, values.later_bytes = slice;
            operand_multiply(runtime, &weights, memory, &values, result.sums + b * tile, first > begin);
        }
    }
}

/* Joins the parts' sums, `job->result_bytes` apart, and writes the band's output for one KV head. */
static void finish(const Job *job, const Band *band, int head, uint8_t *results) {
    const NmAttend *op = job->op;
    const int rows = band->tokens * job->group, size = value_size(op);
    for (int r = 0; r < rows; r++) {
        const float sink = op->sinks ? op->sinks[head * job->group + r % job->group] : -FLT_MAX;
        float peak = sink, factors[job->parts], *out = head_in(job, &op->out, size, band, head, r);
        for (int p = 0; p < job->parts; p++)
            peak = fmaxf(peak, result_in(results + p * job->result_bytes, job, rows).states[r].maximum);
        float total = op->sinks ? expf(sink - peak) : 0;
        for (int p = 0; p < job->parts; p++) {
            Softmax state = result_in(results + p * job->result_bytes, job, rows).states[r];
            factors[p] = state.maximum == peak ? 1 : expf(state.maximum - peak);
            total += state.sum * factors[p];
        }
        memset(out, 0, size * sizeof(float));
        for (int p = 0; p < job->parts; p++)
            for (int b = 0; b < job->value_blocks; b++) {
                const float *sums =
                    result_in(results + p * job->result_bytes, job, rows).sums + (b * rows + r) * NM_PANEL;
                float factor = factors[p] / total;
                int count = smaller(NM_PANEL, size - b * NM_PANEL);
                for (int i = 0; i < count; i++) out[b * NM_PANEL + i] += sums[i] * factor;
            }
    }
}

/* Units run head by head, so that neighbours find the same pages in cache. Long bands go first. */
static const Band *band_of(const Job *job, int index) {
    return &job->bands[job->band_count - 1 - index % job->band_count];
}

static void attend_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    for (int unit = begin; unit < end; unit++) {
        const Band *band = band_of(job, unit / job->parts);
        int head = unit / job->parts / job->band_count;
        uint8_t *result = job->parts > 1 ? job->results + unit * job->result_bytes : scratch;
        attend_part(job, band, head, unit % job->parts, result_in(result, job, band->tokens * job->group),
                    (uint8_t *)scratch + job->result_bytes);
        if (job->parts == 1) finish(job, band, head, result);
    }
}

static void finish_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    for (int i = begin; i < end; i++)
        finish(job, band_of(job, i), i / job->band_count, job->results + i * job->parts * job->result_bytes);
}

static void cut_bands(Job *job, int band_tokens, NmCounter *counter) {
    const NmStep *step = job->op->step;
    Band *band = job->bands;
    for (const NmSegment *s = step->segments; s < step->segments + step->segment_count; s++) {
        counter->cache_bytes += pages_seen(job->op, s->position, s->rows) * page_bytes(&job->op->cache);
        for (int done = 0; done < s->rows; done += band_tokens, band++) {
            *band = (Band){step->pages + s->first_page, s->first_row + done, smaller(band_tokens, s->rows - done),
                           s->position + done};
            uint64_t pairs = (uint64_t)band->tokens * (2 * band->position + band->tokens + 1) / 2;
            if (first_seen(job->op, band->position)) pairs = (uint64_t)band->tokens * job->op->window;
            count_macs(counter, format_for(job->runtime, NM_F16, band->tokens * job->group),
                       pairs * (job->op->queries.width + job->op->out.width));
        }
    }
}

NmStatus attend(NmRuntime *runtime, const NmAttend *op, NmCounter *counter) {
    Job job = {.runtime = runtime, .op = op, .group = op->queries.width / op->keys.width};
    int band_tokens = larger(1, (runtime->crossover <= TILE_BAND_ROWS ? TILE_BAND_ROWS : VECTOR_BAND_ROWS) / job.group);
    int most_tokens = 0, most_pages = 0;
    for (const NmSegment *s = op->step->segments; s < op->step->segments + op->step->segment_count; s++) {
        job.band_count += divide_up(s->rows, band_tokens);
        most_tokens = larger(most_tokens, smaller(s->rows, band_tokens));
        most_pages = larger(most_pages, pages_seen(op, s->position, s->rows));
    }
    if (!job.band_count) return NM_OK;
    int wholes = job.band_count * op->cache.heads;
    job.parts =
        smaller(divide_up(UNITS_PER_THREAD * runtime->threads, wholes), divide_up(most_pages, LEAST_PART_PAGES));
    job.value_blocks = divide_up(value_size(op), NM_BLOCK);
    job.result_bytes = result_bytes(&job, most_tokens * job.group);

    size_t bytes = round_up(job.band_count * sizeof(Band), CACHE_LINE);
    size_t results = reserve(&bytes, job.parts > 1 ? wholes * job.parts * job.result_bytes : 0);
    uint8_t *memory = shared_scratch(runtime, bytes);
    if (!memory) return NM_NO_MEMORY;
    job.bands = (Band *)memory, job.results = memory + results;
    cut_bands(&job, band_tokens, counter);

    update_cache(runtime, op);
    pool_run(runtime->pool, attend_task, &job, wholes * job.parts, 1);
    if (job.parts > 1) pool_run(runtime->pool, finish_task, &job, wholes, 1);
    return NM_OK;
}
