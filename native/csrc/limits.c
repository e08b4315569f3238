/* The machine's ceilings, and what the kernels reach, on this worker's threads: the best of a few rounds. */
#include "cpu.h"
#include "runtime.h"
#include <math.h>
#include <sys/mman.h>

enum { ROUNDS = 12, DOT_ROUNDS = 2000000, TILE_ROUNDS = 1000, TILE_ROUND_NS = 50000000 };
enum { PRODUCT_ROUNDS = 4, PRODUCT_DEPTH = 1024, PRODUCT_ROWS = 32, COLUMNS_PER_THREAD = 8192 };
static const size_t READ_BYTES = 1 << 30; /* far more than any cache */

typedef struct {
    const NmRuntime *runtime;
    uint8_t *data;
    size_t bytes;
    int streams;
    _Atomic uint64_t *macs;
} Job;

static size_t share_of(const Job *job) { return job->bytes / job->runtime->threads / CACHE_LINE * CACHE_LINE; }

static void touch_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    memset(job->data + begin * share_of(job), 0x3C,
           (end - begin) * share_of(job)); /* an ordinary number in every type */
}

static void read_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    /* Streams a power of two apart would fight over the same cache sets. */
    for (int i = begin; i < end; i++)
        job->runtime->kernels->read_streams(job->data + i * share_of(job), share_of(job) - 4096 * job->streams,
                                            job->streams);
}

static void dot_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    for (int i = begin; i < end; i++) *job->macs += job->runtime->kernels->repeat_dots(DOT_ROUNDS);
}

/* It goes by the clock, so that it also ends soon where the tiles are simulated. */
static void tile_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    const int64_t until = now_ns() + (int64_t)(end - begin) * TILE_ROUND_NS;
    uint64_t macs = 0;
    while (now_ns() < until) macs += job->runtime->tiles->repeat_dots(TILE_ROUNDS);
    *job->macs += macs;
}

static double seconds_for(Task *task, const Job *job) {
    int64_t started = now_ns();
    pool_run(job->runtime->pool, task, job, job->runtime->threads, 1);
    return (now_ns() - started) / 1e9;
}

static bool fill_memory(Job *job) {
    job->data = mmap(NULL, job->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (job->data == MAP_FAILED) return false;
    madvise(job->data, job->bytes, MADV_HUGEPAGE);
    seconds_for(touch_task, job);
    return true;
}

NmStatus nm_measure_peak_rates(NmRuntime *runtime, NmPeakRates *limits) {
    _Atomic uint64_t macs;
    Job job = {runtime, .bytes = READ_BYTES, .macs = &macs};
    if (!fill_memory(&job)) return NM_NO_MEMORY;
    *limits = (NmPeakRates){0};
    for (int round = 0; round < ROUNDS; round++) {
        job.streams = 1 << round % 4, macs = 0;
        limits->bytes_per_second = fmax(limits->bytes_per_second, READ_BYTES / seconds_for(read_task, &job));
        double seconds = seconds_for(dot_task, &job);
        limits->int8_ops_per_second = fmax(limits->int8_ops_per_second, 2 * macs / seconds);
    }
    munmap(job.data, READ_BYTES);
    return NM_OK;
}

double nm_measure_tile_limit(NmRuntime *runtime) {
    _Atomic uint64_t macs;
    const Job job = {runtime, .macs = &macs};
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        macs = 0;
        const double seconds = seconds_for(tile_task, &job);
        best = fmax(best, 2 * macs / seconds);
    }
    release_tiles();
    return best;
}

/* Columns a second. `floats` has room for the rows that go in, and then for those that come out. */
static double product_rate(NmRuntime *runtime, NmMatrix matrix, int32_t rows, float *floats) {
    NmProject op = {{floats, &rows, PRODUCT_DEPTH, PRODUCT_DEPTH},
                    1,
                    {matrix},
                    {{floats + PRODUCT_ROWS * PRODUCT_DEPTH, &rows, matrix.columns, matrix.columns + NM_BLOCK}},
                    .heads = 1};
    double best = 0;
    for (int round = 0; round < PRODUCT_ROUNDS; round++) {
        int64_t started = now_ns();
        if (nm_run(runtime, &(NmProgram){&(NmOp){NM_PROJECT, &op, &(NmCounter){0}}, 1}) != NM_OK) return 0;
        best = fmax(best, matrix.columns * 1e9 / (now_ns() - started));
    }
    return best;
}

NmStatus nm_measure_products(NmRuntime *runtime, NmType type, size_t bytes, NmPeakRates *reached) {
    size_t column = column_bytes(type, PRODUCT_DEPTH);
    int columns = bytes / (NM_PANEL * column) * NM_PANEL, few = smaller(columns, COLUMNS_PER_THREAD * runtime->threads);
    size_t floats = PRODUCT_ROWS * (PRODUCT_DEPTH + few + NM_BLOCK) + columns;
    Job job = {runtime, .bytes = columns * column + floats * sizeof(float)};
    if (!fill_memory(&job)) return NM_NO_MEMORY;
    float *rows = (float *)(job.data + columns * column);
    reached->bytes_per_second =
        column * product_rate(runtime, (NmMatrix){job.data, type, columns, PRODUCT_DEPTH, 0}, 1, rows);
    reached->int8_ops_per_second =
        2.0 * PRODUCT_ROWS * PRODUCT_DEPTH *
        product_rate(runtime, (NmMatrix){job.data, type, few, PRODUCT_DEPTH, 0}, PRODUCT_ROWS, rows);
    munmap(job.data, job.bytes);
    return reached->bytes_per_second && reached->int8_ops_per_second ? NM_OK : NM_NO_MEMORY;
}
