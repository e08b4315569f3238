/* Measures the machine's peak rates on this worker's threads, and the rates that the kernels reach. Each result is the
 * best of a few rounds. */
#include "isa/cpu.h"
#include "platform/platform.h"
#include "runtime/runtime.h"
#include <math.h>

enum { ROUNDS = 12, DOT_ROUNDS = 2000000, TILE_ROUNDS = 1000, TILE_ROUND_NS = 50000000 };
enum { PRODUCT_ROUNDS = 4, PRODUCT_DEPTH = 1024, PRODUCT_ROWS = 32, COLUMNS_PER_THREAD = 8192 };
enum { FILLER = 0x3C };                   /* Bytes of this make ordinary numbers in every type. */
static const size_t READ_BYTES = 1 << 30; /* This is far more than any cache holds. */

/* In every task here, a unit is one thread's work. */
typedef struct {
    const NmRuntime *runtime;
    uint8_t *data;
    size_t bytes;
    int streams;
    _Atomic uint64_t *macs;
} MeasureJob;

static size_t bytes_per_thread(const MeasureJob *job) {
    return job->bytes / job->runtime->threads / CACHE_LINE * CACHE_LINE;
}

static void fill_task(const void *argument, int begin, int end, void *scratch) {
    const MeasureJob *job = argument;
    (void)scratch;
    const size_t bytes = bytes_per_thread(job);
    memset(job->data + begin * bytes, FILLER, (end - begin) * bytes);
}

static void read_task(const void *argument, int begin, int end, void *scratch) {
    const MeasureJob *job = argument;
    (void)scratch;
    const size_t bytes = bytes_per_thread(job);
    /* Streams that are a power of two apart would fight over the same cache sets. */
    const size_t read_bytes = bytes - 4096 * job->streams;
    for (int i = begin; i < end; i++)
        job->runtime->kernels->read_streams(job->data + i * bytes, read_bytes, job->streams);
}

static void dot_task(const void *argument, int begin, int end, void *scratch) {
    const MeasureJob *job = argument;
    (void)scratch;
    for (int i = begin; i < end; i++) *job->macs += job->runtime->kernels->repeat_dots(DOT_ROUNDS);
}

/* This task goes by the clock, so that it also ends soon where the tiles are simulated. */
static void tile_task(const void *argument, int begin, int end, void *scratch) {
    const MeasureJob *job = argument;
    (void)scratch;
    const int64_t deadline = now_ns() + (int64_t)(end - begin) * TILE_ROUND_NS;
    uint64_t macs = 0;
    while (now_ns() < deadline) macs += job->runtime->tiles->repeat_dots(TILE_ROUNDS);
    *job->macs += macs;
}

static double seconds_for(Task *task, const MeasureJob *job) {
    const int64_t started = now_ns();
    pool_run(job->runtime->pool, task, job, job->runtime->threads, 1);
    return (now_ns() - started) / 1e9;
}

static double ops_per_second(const NmRuntime *runtime, Task *task) {
    _Atomic uint64_t macs = 0;
    const MeasureJob job = {.runtime = runtime, .macs = &macs};
    const double seconds = seconds_for(task, &job);
    return 2 * macs / seconds;
}

static bool map_and_fill(MeasureJob *job) {
    job->data = map_huge_pages(job->bytes);
    if (!job->data) return false;
    pool_run(job->runtime->pool, fill_task, job, job->runtime->threads, 1);
    return true;
}

NmStatus nm_measure_peak_rates(NmRuntime *runtime, NmPeakRates *peaks) {
    MeasureJob job = {.runtime = runtime, .bytes = READ_BYTES};
    if (!map_and_fill(&job)) return NM_NO_MEMORY;
    *peaks = (NmPeakRates){0};
    for (int round = 0; round < ROUNDS; round++) {
        job.streams = 1 << (round % 4);
        peaks->bytes_per_second = fmax(peaks->bytes_per_second, READ_BYTES / seconds_for(read_task, &job));
        peaks->int8_ops_per_second = fmax(peaks->int8_ops_per_second, ops_per_second(runtime, dot_task));
    }
    unmap(job.data, job.bytes);
    return NM_OK;
}

double nm_measure_tile_limit(NmRuntime *runtime) {
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) best = fmax(best, ops_per_second(runtime, tile_task));
    release_tiles();
    return best;
}

/* Returns 0 if the product fails. `floats` has room for the rows that go in, and then for the rows that come out. */
static double columns_per_second(NmRuntime *runtime, NmMatrix matrix, int32_t rows, float *floats) {
    const NmRows in = {.data = floats, .count = &rows, .width = PRODUCT_DEPTH, .stride = PRODUCT_DEPTH};
    const NmRows out = {.data = floats + PRODUCT_ROWS * PRODUCT_DEPTH,
                        .count = &rows,
                        .width = matrix.columns,
                        .stride = matrix.columns + NM_BLOCK};
    const NmProject project = {.in = in, .count = 1, .matrices = {matrix}, .outs = {out}, .heads = 1};
    NmCounter counter = {0};
    const NmOp op = {.kind = NM_PROJECT, .arguments = &project, .counter = &counter};
    const NmProgram program = {.ops = &op, .count = 1};

    double best = 0;
    for (int round = 0; round < PRODUCT_ROUNDS; round++) {
        const int64_t started = now_ns();
        if (nm_run(runtime, &program) != NM_OK) return 0;
        best = fmax(best, matrix.columns * 1e9 / (now_ns() - started));
    }
    return best;
}

/* One row meets all the columns, which measures reading. Many rows meet a few of them, which measures arithmetic. */
NmStatus nm_measure_products(NmRuntime *runtime, NmType type, size_t bytes, NmPeakRates *reached) {
    const size_t bytes_per_column = column_bytes(type, PRODUCT_DEPTH);
    const int all_columns = bytes / (NM_PANEL * bytes_per_column) * NM_PANEL;
    const int few_columns = smaller(all_columns, COLUMNS_PER_THREAD * runtime->threads);
    const size_t weight_bytes = all_columns * bytes_per_column;
    const size_t float_count = PRODUCT_ROWS * (PRODUCT_DEPTH + few_columns + NM_BLOCK) + all_columns;
    MeasureJob job = {.runtime = runtime, .bytes = weight_bytes + float_count * sizeof(float)};
    if (!map_and_fill(&job)) return NM_NO_MEMORY;

    float *floats = (float *)(job.data + weight_bytes);
    NmMatrix matrix = {.data = job.data, .type = type, .columns = all_columns, .depth = PRODUCT_DEPTH};
    reached->bytes_per_second = bytes_per_column * columns_per_second(runtime, matrix, 1, floats);
    matrix.columns = few_columns;
    const double ops_per_column = 2.0 * PRODUCT_ROWS * PRODUCT_DEPTH;
    reached->int8_ops_per_second = ops_per_column * columns_per_second(runtime, matrix, PRODUCT_ROWS, floats);
    unmap(job.data, job.bytes);
    return reached->bytes_per_second && reached->int8_ops_per_second ? NM_OK : NM_NO_MEMORY;
}
