/* Attention. Cuts a step into bands, divides them among the threads, and joins the partitions of each context.
 * band.h explains these terms.
 *
 * A unit is a band's queries for one group of heads. If there are too few of those, each partition is a unit of its
 * own. The partitions are joined in order either way, so the number of threads changes no result. */
#include "ops/band.h"
#include "ops/gather.h"
#include "ops/operand.h"
#include "ops/ops.h"
#include "ops/rope.h"
#include <math.h>

enum { BAND_ROWS = 128, LEAST_BAND_ROWS = 32 };
enum { VECTOR_SPAN_PAGES = 4 };
enum { UNITS_PER_THREAD = 4 };

/* Partitions have a least size, and grow with the context so that there are about MOST_PARTITIONS at most. */
enum { LEAST_PARTITION_PAGES = 16, MOST_PARTITIONS = 32 };

typedef struct {
    Attention attention;
    StoreJob store;
    int band_tokens; /* Bands are cut at multiples of this, which divides a span's tokens. So none crosses a span's end.
                      */
    Band *bands;
    int band_count;
    int units_per_band; /* Each group of heads has this many for each band. */
    uint8_t *partials;  /* There is one for each unit, if a band has several. */
    size_t partial_bytes;
} AttendJob;

/* The spans [begin, end) that a band sees. */
typedef struct {
    int begin, end;
    int partition_spans; /* A partition has this many spans, and begins at a multiple of that. */
    int first_partition; /* This worker takes that one, and then skips those of the other parts. */
    int parts;
} Context;

static Context context_of(const Attention *attention, const Band *band) {
    const NmAttend *op = attention->op;
    const int end = span_of(attention, last_seen(band, 0)) + 1;
    const int begin = span_of(attention, first_seen_by(op, band, 0));
    const int window_spans = band->sight ? end - begin : span_of(attention, op->window) + 1;
    const int most_seen = op->window ? smaller(end, window_spans) : end;
    const int parts = larger(1, op->parts);
    const int partition_spans =
        larger(LEAST_PARTITION_PAGES / attention->span_pages, divide_up(most_seen, MOST_PARTITIONS * parts));
    const int first_partition = divide_up(begin / partition_spans - op->part, parts) * parts + op->part;
    return (Context){begin, end, partition_spans, first_partition, parts};
}

/* A part that has nothing of a short context still has one partition, which is empty. */
static int partition_count(Context context) {
    const int end_partition = divide_up(context.end, context.partition_spans);
    return larger(1, divide_up(end_partition - context.first_partition, context.parts));
}

static size_t partial_bytes(const Attention *attention, int rows) {
    return round_up(rows * (attention->value_blocks * NM_PANEL * sizeof(float) + sizeof(Softmax)), CACHE_LINE);
}

/* Returns the band's partial result number `index`, of those that lie at `memory`. */
static Partial partial_at(const AttendJob *job, const Band *band, uint8_t *memory, int index) {
    float *sums = (float *)(memory + index * job->partial_bytes);
    return (Partial){sums, (Softmax *)(sums + rows_of(&job->attention, band) * job->attention.value_blocks * NM_PANEL)};
}

static void attend_partition(const Attention *attention, const Band *band, int head, int partition, Partial out,
                             uint8_t *memory) {
    const Context context = context_of(attention, band);
    const int start = (context.first_partition + partition * context.parts) * context.partition_spans;
    if (start >= context.end) memset(out.sums, 0, (uint8_t *)out.states - (uint8_t *)out.sums);
    attend_spans(attention, band, head, larger(start, context.begin),
                 smaller(start + context.partition_spans, context.end), out, memory);
}

/* Adds a later partition's result to a total. Where a row saw nothing in either of them, the other stays as it is.
 * This function is compiled once, so that both its callers round alike. */
static NOINLINE void join(const Attention *attention, int rows, Partial total, Partial partition) {
    for (int row = 0; row < rows; row++) {
        const Softmax earlier = total.states[row];
        const Softmax later = partition.states[row];
        const bool is_later_larger = later.maximum > earlier.maximum;
        const float gap = fabsf(later.maximum - earlier.maximum);
        const float shrink = gap > -LOWEST_EXPONENT ? 0 : expf(-gap);
        const float earlier_factor = is_later_larger ? shrink : 1;
        const float later_factor = is_later_larger ? 1 : shrink;
        total.states[row].maximum = is_later_larger ? later.maximum : earlier.maximum;
        total.states[row].sum = earlier.sum * earlier_factor + later.sum * later_factor;
        for (int block = 0; block < attention->value_blocks; block++) {
            float *restrict sums = total.sums + (block * rows + row) * NM_PANEL;
            const float *restrict addends = partition.sums + (block * rows + row) * NM_PANEL;
            for (int i = 0; i < NM_PANEL; i++) sums[i] = sums[i] * earlier_factor + addends[i] * later_factor;
        }
    }
}

/* Returns the factor that turns a row's sums into its output. It also gives the logarithm of the softmax's sum. */
static float normaliser(Softmax state, const float *sink, float *log_sum) {
    const float maximum = sink ? fmaxf(state.maximum, *sink) : state.maximum;
    const float shrink = sink ? expf(state.maximum - maximum) : 1;
    const float sum = sink ? state.sum * shrink + expf(*sink - maximum) : state.sum;
    if (log_sum) *log_sum = maximum + logf(sum);
    return sum == 0 ? 0 : shrink / sum;
}

/* Divides by the softmax's sum, and writes the band's output for one group of heads. */
static NOINLINE void finish(const Attention *attention, const Band *band, int head, Partial total) {
    const NmAttend *op = attention->op;
    const int rows = rows_of(attention, band);
    for (int row = 0; row < rows; row++) {
        const float *sink = op->sinks ? &op->sinks[head * attention->group + row % attention->group] : NULL;
        float *log_sum = op->parts > 1 ? head_in(attention, &op->log_sums, 1, band, head, row) : NULL;
        const float factor = normaliser(total.states[row], sink, log_sum);
        float *out = head_in(attention, &op->out, attention->value_size, band, head, row);
        if (row + ROWS_AHEAD < rows)
            prefetch_floats(head_in(attention, &op->out, attention->value_size, band, head, row + ROWS_AHEAD),
                            attention->value_size);
        for (int block = 0; block < attention->value_blocks; block++) {
            const float *sums = total.sums + (block * rows + row) * NM_PANEL;
            const int count = smaller(NM_PANEL, attention->value_size - block * NM_PANEL);
            for (int i = 0; i < count; i++) out[block * NM_PANEL + i] = sums[i] * factor;
        }
    }
}

/* Units run head by head, so that neighbours find the same pages in cache. Long bands go first. */
static const Band *band_of(const AttendJob *job, int index) {
    return &job->bands[job->band_count - 1 - index % job->band_count];
}

/* A unit is all the partitions of one band and one head. */
static void context_task(const void *argument, int begin, int end, void *scratch) {
    const AttendJob *job = argument;
    const Attention *attention = &job->attention;
    uint8_t *memory = (uint8_t *)scratch + 2 * job->partial_bytes;
    for (int unit = begin; unit < end; unit++) {
        const Band *band = band_of(job, unit);
        const int head = unit / job->band_count;
        const Partial total = partial_at(job, band, scratch, 0);
        const Partial later = partial_at(job, band, scratch, 1);
        prepare_queries(attention, band, head, memory);
        attend_partition(attention, band, head, 0, total, memory);
        for (int partition = 1; partition < partition_count(context_of(attention, band)); partition++) {
            attend_partition(attention, band, head, partition, later, memory);
            join(attention, rows_of(attention, band), total, later);
        }
        finish(attention, band, head, total);
    }
}

/* A unit is one partition. A band with a shorter context than others leaves its last units empty. */
static void partition_task(const void *argument, int begin, int end, void *scratch) {
    const AttendJob *job = argument;
    const Attention *attention = &job->attention;
    for (int unit = begin; unit < end; unit++) {
        const int band_head = unit / job->units_per_band;
        const int partition = unit % job->units_per_band;
        const Band *band = band_of(job, band_head);
        const int head = band_head / job->band_count;
        if (partition >= partition_count(context_of(attention, band))) continue;
        if (unit == begin || partition == 0) prepare_queries(attention, band, head, scratch);
        attend_partition(attention, band, head, partition, partial_at(job, band, job->partials, unit), scratch);
    }
}

static void join_task(const void *argument, int begin, int end, void *scratch) {
    const AttendJob *job = argument;
    const Attention *attention = &job->attention;
    (void)scratch;
    for (int band_head = begin; band_head < end; band_head++) {
        const Band *band = band_of(job, band_head);
        const int first_unit = band_head * job->units_per_band;
        const Partial total = partial_at(job, band, job->partials, first_unit);
        for (int partition = 1; partition < partition_count(context_of(attention, band)); partition++)
            join(attention, rows_of(attention, band), total,
                 partial_at(job, band, job->partials, first_unit + partition));
        finish(attention, band, band_head / job->band_count, total);
    }
}

static Needs stores_for_context(const void *argument, int band_head) {
    const AttendJob *job = argument;
    return stores_of_head(&job->store, band_head / job->band_count / job->attention.groups_per_kv_head);
}

static Needs stores_for_partition(const void *argument, int unit) {
    const AttendJob *job = argument;
    return stores_for_context(job, unit / job->units_per_band);
}

static Needs partitions_for_join(const void *argument, int band_head) {
    const AttendJob *job = argument;
    return (Needs){.first = band_head * job->units_per_band, .count = job->units_per_band, .stride = 1};
}

static void count_work(const Attention *attention, const Band *band, NmCounter *counter) {
    const NmAttend *op = attention->op;
    uint64_t pairs = (uint64_t)band->tokens * (2 * band->position + band->tokens + 1) / 2;
    if (band->sight) pairs = (uint64_t)band->tokens * (band->sight + 1);
    if (first_seen(op, band->position)) pairs = (uint64_t)band->tokens * op->window;
    count_macs(attention->runtime, counter, NM_F16, rows_of(attention, band),
               pairs * (op->queries.width + op->out.width) / larger(1, op->parts));
}

static void add_band(AttendJob *job, const Band *band, NmCounter *counter) {
    const Attention *attention = &job->attention;
    const size_t bytes = partial_bytes(attention, rows_of(attention, band));
    if (bytes > job->partial_bytes) job->partial_bytes = bytes;
    job->units_per_band = larger(job->units_per_band, partition_count(context_of(attention, band)));
    if (job->bands) {
        job->bands[job->band_count] = *band;
        count_work(attention, band, counter);
    }
    job->band_count++;
}

/* Shortens the band to the rows that see as its first does: each only up to itself, or all up to one position. */
static void keep_one_sight(const NmStep *step, Band *band) {
    const NmPlace *places = step->places + band->first_row;
    band->places = places;
    band->sight = places[0].sight > band->position ? places[0].sight : 0;
    int tokens = 1;
    while (tokens < band->tokens && places[tokens].sight == (band->sight ? band->sight : band->position + tokens))
        tokens++;
    band->tokens = tokens;
}

/* Returns the band that begins `done` rows into a sequence. */
static Band band_at(const AttendJob *job, const NmSequence *sequence, int done) {
    const NmAttend *op = job->attention.op;
    const int position = sequence->position + done;
    const int before_gathering = first_gathering_position(op) - position;
    Band band = {.pages = pages_of(op, sequence), .first_row = sequence->first_row + done};
    if (before_gathering > 0) {
        const int before_cut = job->band_tokens - position % job->band_tokens;
        band.tokens = smaller(smaller(before_cut, before_gathering), sequence->rows - done);
        band.position = position;
        if (op->sees_ahead && op->step->has_places) keep_one_sight(op->step, &band);
    } else {
        band.tokens = 1;
        band.position = gathered_count(op, position) - 1;
        band.gathers = true;
    }
    return band;
}

/* Until the job has memory for its bands, this only measures. After that, it writes them and counts their work. */
static void cut_bands(AttendJob *job, NmCounter *counter) {
    const NmAttend *op = job->attention.op;
    job->band_count = 0;
    job->partial_bytes = 0;
    for (int i = 0; i < op->step->sequence_count; i++) {
        const NmSequence *sequence = &op->step->sequences[i];
        Band band = {0};
        for (int done = 0; done < sequence->rows; done += band.tokens) {
            band = band_at(job, sequence, done);
            add_band(job, &band, counter);
        }
        const int first_page = first_seen(op, sequence->position) / NM_PAGE;
        const int pages = pages_seen(&band) - first_page;
        if (job->bands) counter->cache_bytes += pages * page_bytes(&op->cache) / larger(1, op->parts);
    }
}

/* Makes the bands as large as leaves enough units for the threads. */
static void choose_bands(AttendJob *job) {
    const Attention *attention = &job->attention;
    const int kv_heads = attention->op->cache.heads;
    const int rows = attention->op->step->rows;
    const int wanted_units = UNITS_PER_THREAD * attention->runtime->threads;
    int tokens = attention->span_pages * NM_PAGE;
    while (tokens > 1 && tokens * attention->group > BAND_ROWS) tokens /= 2;
    while (tokens > 1 && tokens * attention->group > LEAST_BAND_ROWS && rows / tokens * kv_heads < wanted_units)
        tokens /= 2;
    job->band_tokens = tokens;
    cut_bands(job, NULL);
}

/* Where even the partitions leave threads idle, each KV head's queries are divided into smaller groups. */
static void divide_groups(AttendJob *job) {
    Attention *attention = &job->attention;
    const int units = job->band_count * attention->op->cache.heads * job->units_per_band;
    const int wanted = smaller(attention->group, divide_up(attention->runtime->threads, units));
    if (wanted == 1) return;
    int groups = wanted;
    while (attention->group % groups) groups++;
    attention->groups_per_kv_head = groups;
    attention->group /= groups;
    cut_bands(job, NULL);
}

static void attend(NmRuntime *runtime, AttendJob *job, int band_heads, bool divides_contexts) {
    const NmAttend *op = job->attention.op;
    Phase phases[MAX_PHASES];
    int count = 0;
    if (op->cache.data) phases[count++] = store_phase(runtime, op, &job->store);
    if (divides_contexts) {
        const int partitions = band_heads * job->units_per_band;
        phases[count++] = (Phase){partition_task, job, partitions, .grain = 1, .needs = stores_for_partition};
        phases[count++] = (Phase){join_task, job, band_heads, .grain = 1, .needs = partitions_for_join};
    } else {
        phases[count++] = (Phase){context_task, job, band_heads, .grain = 1, .needs = stores_for_context};
    }
    if (!op->cache.data) phases[0].needs = NULL;
    pool_run_phases(runtime->pool, phases, count);
}

NmStatus run_attend(NmRuntime *runtime, const NmAttend *op, NmCounter *counter) {
    const int query_heads = op->queries.width / op->cache.head_size;
    const int value_size = op->out.width / query_heads;
    AttendJob job = {.attention = {.runtime = runtime,
                                   .op = op,
                                   .group = op->queries.width / op->keys.width,
                                   .groups_per_kv_head = 1,
                                   .value_size = value_size,
                                   .value_blocks = divide_up(value_size, NM_BLOCK),
                                   .span_pages = runtime->tiles ? TILE_SPAN_PAGES : VECTOR_SPAN_PAGES}};
    choose_bands(&job);
    if (!job.band_count) return NM_OK;
    divide_groups(&job);
    const int band_heads = job.band_count * op->cache.heads * job.attention.groups_per_kv_head;
    const bool divides_contexts = job.units_per_band > 1 && band_heads < UNITS_PER_THREAD * runtime->threads;

    size_t bytes = round_up(job.band_count * sizeof(Band), CACHE_LINE);
    const size_t partials = reserve(&bytes, divides_contexts ? band_heads * job.units_per_band * job.partial_bytes : 0);
    uint8_t *memory = shared_scratch(runtime, bytes);
    if (!memory) return NM_NO_MEMORY;
    job.bands = (Band *)memory;
    job.partials = memory + partials;
    cut_bands(&job, counter);

    update_angles(runtime, op->step, op->rope);
    attend(runtime, &job, band_heads, divides_contexts);
    return NM_OK;
}
