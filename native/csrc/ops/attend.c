/* Causal attention: cuts a step into bands, shares them among the threads, and joins the parts of each context.
 *
 * A unit is a band's queries for one KV head. If there are too few of those, each part is a unit of its own. The parts
 * are joined in order either way, so the number of threads changes no result. band.h explains the terms. */
#include "band.h"
#include "operand.h"
#include "ops.h"
#include <math.h>

enum { BAND_ROWS = 128 };
enum { VECTOR_SPAN_PAGES = 4, TILE_SPAN_PAGES = 8 };
enum { UNITS_PER_THREAD = 4 };

/* A part has at least this many pages. Parts grow with the context, so that there are about MOST_PARTS at most. */
enum { LEAST_PART_PAGES = 16, MOST_PARTS = 32 };

typedef struct {
    Attention attention;
    Band *bands;
    int band_count;
    int units_per_band; /* for each KV head */
    uint8_t *partials;  /* There is one for each unit, if a band has several. */
    size_t partial_bytes;
} Job;

/* The spans that a band sees, and how many of them make a part. Parts begin at multiples of that. */
typedef struct {
    int begin, end, part_spans;
} Context;

static Context context_of(const Attention *attention, const Band *band) {
    const NmAttend *op = attention->op;
    const int end = span_of(attention, band->position) + 1;
    const int most_seen = op->window ? smaller(end, span_of(attention, op->window) + 1) : end;
    const int part_spans = larger(LEAST_PART_PAGES / attention->span_pages, divide_up(most_seen, MOST_PARTS));
    return (Context){span_of(attention, first_seen(op, band->position)), end, part_spans};
}

static int part_count(Context context) {
    return divide_up(context.end, context.part_spans) - context.begin / context.part_spans;
}

static size_t partial_bytes(const Attention *attention, int rows) {
    return round_up(rows * (attention->value_blocks * NM_PANEL * sizeof(float) + sizeof(Softmax)), CACHE_LINE);
}

/* The band's partial result number `index`, of those that lie at `memory`. */
static Partial partial_at(const Job *job, const Band *band, uint8_t *memory, int index) {
    float *sums = (float *)(memory + index * job->partial_bytes);
    return (Partial){sums, (Softmax *)(sums + rows_of(&job->attention, band) * job->attention.value_blocks * NM_PANEL)};
}

static void attend_part(const Attention *attention, const Band *band, int head, int part, Partial out,
                        uint8_t *memory) {
    const Context context = context_of(attention, band);
    const int start = (context.begin / context.part_spans + part) * context.part_spans;
    attend_spans(attention, band, head, larger(start, context.begin), smaller(start + context.part_spans, context.end),
                 out, memory);
}

/* Adds a later part to a total. A part in which a row saw nothing leaves that row as it is, and so does such a total.
 * It is compiled once, so that both its callers round alike. */
static __attribute__((noinline)) void join(const Attention *attention, int rows, Partial total, Partial part) {
    for (int r = 0; r < rows; r++) {
        const Softmax earlier = total.states[r];
        const Softmax later = part.states[r];
        const bool is_later_larger = later.maximum > earlier.maximum;
        const float gap = fabsf(later.maximum - earlier.maximum);
        const float shrink = gap > -LOWEST_EXPONENT ? 0 : expf(-gap);
        const float earlier_factor = is_later_larger ? shrink : 1;
        const float later_factor = is_later_larger ? 1 : shrink;
        total.states[r].maximum = is_later_larger ? later.maximum : earlier.maximum;
        total.states[r].sum = earlier.sum * earlier_factor + later.sum * later_factor;
        for (int b = 0; b < attention->value_blocks; b++) {
            float *restrict sums = total.sums + (b * rows + r) * NM_PANEL;
            const float *restrict addends = part.sums + (b * rows + r) * NM_PANEL;
            for (int i = 0; i < NM_PANEL; i++) sums[i] = sums[i] * earlier_factor + addends[i] * later_factor;
        }
    }
}

/* Divides by the softmax's sum, and writes the band's output for one KV head. */
static __attribute__((noinline)) void finish(const Attention *attention, const Band *band, int head, Partial total) {
    const NmAttend *op = attention->op;
    const int rows = rows_of(attention, band);
    for (int r = 0; r < rows; r++) {
        const Softmax state = total.states[r];
        const float sink =
            op->sinks ? expf(op->sinks[head * attention->group + r % attention->group] - state.maximum) : 0;
        const float factor = 1 / (state.sum + sink);
        float *out = head_in(attention, &op->out, attention->value_size, band, head, r);
        for (int b = 0; b < attention->value_blocks; b++) {
            const float *sums = total.sums + (b * rows + r) * NM_PANEL;
            const int count = smaller(NM_PANEL, attention->value_size - b * NM_PANEL);
            for (int i = 0; i < count; i++) out[b * NM_PANEL + i] = sums[i] * factor;
        }
    }
}

/* Units run head by head, so that neighbours find the same pages in cache. Long bands go first. */
static const Band *band_of(const Job *job, int index) {
    return &job->bands[job->band_count - 1 - index % job->band_count];
}

/* A unit is all the parts of one band and one head. */
static void whole_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const Attention *attention = &job->attention;
    uint8_t *memory = (uint8_t *)scratch + 2 * job->partial_bytes;
    for (int unit = begin; unit < end; unit++) {
        const Band *band = band_of(job, unit);
        const int head = unit / job->band_count;
        const Partial total = partial_at(job, band, scratch, 0);
        const Partial later = partial_at(job, band, scratch, 1);
        prepare_queries(attention, band, head, memory);
        attend_part(attention, band, head, 0, total, memory);
        for (int part = 1; part < part_count(context_of(attention, band)); part++) {
            attend_part(attention, band, head, part, later, memory);
            join(attention, rows_of(attention, band), total, later);
        }
        finish(attention, band, head, total);
    }
}

/* A unit is one part. A band with a shorter context than others leaves its last units empty. */
static void part_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const Attention *attention = &job->attention;
    for (int unit = begin; unit < end; unit++) {
        const int whole = unit / job->units_per_band;
        const int part = unit % job->units_per_band;
        const Band *band = band_of(job, whole);
        const int head = whole / job->band_count;
        if (part >= part_count(context_of(attention, band))) continue;
        if (unit == begin || part == 0) prepare_queries(attention, band, head, scratch);
        attend_part(attention, band, head, part, partial_at(job, band, job->partials, unit), scratch);
    }
}

static void join_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const Attention *attention = &job->attention;
    (void)scratch;
    for (int whole = begin; whole < end; whole++) {
        const Band *band = band_of(job, whole);
        const int first_unit = whole * job->units_per_band;
        const Partial total = partial_at(job, band, job->partials, first_unit);
        for (int part = 1; part < part_count(context_of(attention, band)); part++)
            join(attention, rows_of(attention, band), total, partial_at(job, band, job->partials, first_unit + part));
        finish(attention, band, whole / job->band_count, total);
    }
}

/* Bands are cut at multiples of this. It divides a span's tokens, so that no band crosses into another span. */
static int band_tokens(const Attention *attention) {
    int tokens = attention->span_pages * NM_PAGE;
    while (tokens > 1 && tokens * attention->group > BAND_ROWS) tokens /= 2;
    return tokens;
}

static void count_work(const Attention *attention, const Band *band, NmCounter *counter) {
    const NmAttend *op = attention->op;
    uint64_t pairs = (uint64_t)band->tokens * (2 * band->position + band->tokens + 1) / 2;
    if (first_seen(op, band->position)) pairs = (uint64_t)band->tokens * op->window;
    count_macs(attention->runtime, counter, NM_F16, rows_of(attention, band),
               pairs * (op->queries.width + op->out.width));
}

/* Writes the bands only if the job has room for them yet, and then also counts their work. */
static void cut_bands(Job *job, NmCounter *counter) {
    const Attention *attention = &job->attention;
    const NmAttend *op = attention->op;
    const int most_tokens = band_tokens(attention);
    job->band_count = 0;
    for (const NmSequence *s = op->step->sequences; s < op->step->sequences + op->step->sequence_count; s++) {
        for (int done = 0; done < s->rows; job->band_count++) {
            const int position = s->position + done;
            const int tokens = smaller(most_tokens - position % most_tokens, s->rows - done);
            const Band band = {op->step->pages + s->first_page, s->first_row + done, tokens, position};
            const size_t bytes = partial_bytes(attention, rows_of(attention, &band));
            if (bytes > job->partial_bytes) job->partial_bytes = bytes;
            job->units_per_band = larger(job->units_per_band, part_count(context_of(attention, &band)));
            done += tokens;
            if (!job->bands) continue;
            job->bands[job->band_count] = band;
            count_work(attention, &band, counter);
        }
        const int pages_seen = divide_up(s->position + s->rows, NM_PAGE) - first_seen(op, s->position) / NM_PAGE;
        if (job->bands) counter->cache_bytes += pages_seen * page_bytes(&op->cache);
    }
}

NmStatus attend(NmRuntime *runtime, const NmAttend *op, NmCounter *counter) {
    const int query_heads = op->queries.width / op->cache.head_size;
    const int value_size = op->out.width / query_heads;
    Job job = {.attention = {.runtime = runtime,
                             .op = op,
                             .group = op->queries.width / op->keys.width,
                             .value_size = value_size,
                             .value_blocks = divide_up(value_size, NM_BLOCK),
                             .span_pages = runtime->tiles ? TILE_SPAN_PAGES : VECTOR_SPAN_PAGES}};
    cut_bands(&job, counter);
    if (!job.band_count) return NM_OK;
    const int wholes = job.band_count * op->cache.heads;
    const bool shares_parts = job.units_per_band > 1 && wholes < UNITS_PER_THREAD * runtime->threads;

    size_t bytes = round_up(job.band_count * sizeof(Band), CACHE_LINE);
    const size_t partials = reserve(&bytes, shares_parts ? wholes * job.units_per_band * job.partial_bytes : 0);
    uint8_t *memory = shared_scratch(runtime, bytes);
    if (!memory) return NM_NO_MEMORY;
    job.bands = (Band *)memory;
    job.partials = memory + partials;
    cut_bands(&job, counter);

    update_cache(runtime, op);
    if (shares_parts) {
        pool_run(runtime->pool, part_task, &job, wholes * job.units_per_band, 1);
        pool_run(runtime->pool, join_task, &job, wholes, 1);
    } else pool_run(runtime->pool, whole_task, &job, wholes, 1);
    return NM_OK;
}
