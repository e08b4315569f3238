/* The machine's ceilings, as this worker's threads reach them: the best of a few rounds. */
#include "runtime.h"
#include <math.h>
#include <sys/mman.h>

enum { ROUNDS = 12, DOT_ROUNDS = 2000000 };
static const size_t READ_BYTES = 1 << 30; /* far more than any cache */

typedef struct {
    const NmRuntime *runtime;
    uint8_t *data;
    int streams;
    _Atomic uint64_t *macs;
} Job;

static size_t share_of(const Job *job) { return READ_BYTES / job->runtime->threads / CACHE_LINE * CACHE_LINE; }

static void touch_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    memset(job->data + begin * share_of(job), 1, (end - begin) * share_of(job));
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

static double seconds_for(Task *task, const Job *job) {
    int64_t started = now_ns();
    pool_run(job->runtime->pool, task, job, job->runtime->threads, 1);
    return (now_ns() - started) / 1e9;
}

NmStatus nm_measure_limits(NmRuntime *runtime, NmLimits *limits) {
    _Atomic uint64_t macs;
    Job job = {runtime, mmap(NULL, READ_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, &macs};
    if (job.data == MAP_FAILED) return NM_NO_MEMORY;
    madvise(job.data, READ_BYTES, MADV_HUGEPAGE);
    seconds_for(touch_task, &job);
    *limits = (NmLimits){0};
    for (int round = 0; round < ROUNDS; round++) {
        job.streams = 1 << round % 4, macs = 0;
        limits->bytes_per_second = fmax(limits->bytes_per_second, READ_BYTES / seconds_for(read_task, &job));
        double seconds = seconds_for(dot_task, &job);
        limits->int8_ops_per_second = fmax(limits->int8_ops_per_second, 2 * macs / seconds);
    }
    munmap(job.data, READ_BYTES);
    return NM_OK;
}
