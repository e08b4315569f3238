/* The operations on several residual streams, which lie side by side in a row. */
#include "ops/ops.h"
#include <math.h>

static void merge_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmMergeStreams *op = job->op;
    const int size = op->out.width;
    const int streams = op->in.width / size;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const float *in = row_at(&op->in, row);
        const float *gates = op->gates.data ? row_at(&op->gates, row) : NULL;
        float *out = row_at(&op->out, row);
        memset(out, 0, size * sizeof(float));
        for (int stream = 0; stream < streams; stream++) {
            if (op->gates.width == op->in.width) {
                job->kernels->add_gated(in + stream * size, gates + stream * size, size, out);
            } else {
                const float weight = gates ? logistic(gates[stream]) + op->epsilon : 1.0f / streams;
                job->kernels->add_scaled(in + stream * size, weight, size, out);
            }
        }
    }
}

void run_merge_streams(NmRuntime *runtime, const NmMergeStreams *op) {
    run_on_rows(runtime, merge_task, op, *op->out.count, ROW_GRAIN);
}

/* Divides each line of a square by its sum. A line's values are `along` apart, and lines are `across` apart. */
static void normalise_lines(float *square, int size, int along, int across, float epsilon) {
    for (int line = 0; line < size; line++) {
        float sum = epsilon;
        for (int i = 0; i < size; i++) sum += square[line * across + i * along];
        for (int i = 0; i < size; i++) square[line * across + i * along] /= sum;
    }
}

/* Sinkhorn's iterations make the logits a square whose rows and columns each sum to 1. */
static void find_mixing(const NmUpdateStreams *op, const float *logits, int streams, float *mixing) {
    for (int from = 0; from < streams; from++) {
        const float *row = logits + from * streams;
        float largest = row[0];
        for (int to = 1; to < streams; to++) largest = fmaxf(largest, row[to]);
        for (int to = 0; to < streams; to++) mixing[from * streams + to] = expf(row[to] - largest);
    }
    normalise_lines(mixing, streams, 1, streams, 0);
    for (int i = 0; i < streams * streams; i++) mixing[i] += op->epsilon;
    for (int iteration = 0; iteration < op->iterations; iteration++) {
        if (iteration) normalise_lines(mixing, streams, 1, streams, op->epsilon);
        normalise_lines(mixing, streams, streams, 1, op->epsilon);
    }
}

static void update_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmUpdateStreams *op = job->op;
    const int size = op->addend.width;
    const int streams = op->rows.width / size;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const float *gates = row_at(&op->gates, row) + op->gates_at;
        float *values = row_at(&op->rows, row);
        if (op->iterations) {
            float mixing[NM_MAX_RESIDUALS * NM_MAX_RESIDUALS];
            find_mixing(op, gates + streams, streams, mixing);
            job->kernels->mix_streams(values, streams, size, mixing);
        }
        for (int stream = 0; stream < streams; stream++)
            job->kernels->add_scaled(row_at(&op->addend, row), 2 * logistic(gates[stream]), size,
                                     values + stream * size);
    }
}

void run_update_streams(NmRuntime *runtime, const NmUpdateStreams *op) {
    run_on_rows(runtime, update_task, op, *op->rows.count, ROW_GRAIN);
}

static void match_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmMatchStreams *op = job->op;
    const int size = op->values.width;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        float *out = row_at(&op->out, row);
        memset(out, 0, op->out.width * sizeof(float));
        for (int first = 0; first < op->out.width; first += size) {
            const float product = job->kernels->dot(row_at(&op->keys, row) + first, row_at(&op->in, row) + first, size);
            const float score = product / sqrtf(size);
            const float weight = logistic(copysignf(sqrtf(fabsf(score)), score));
            job->kernels->add_scaled(row_at(&op->values, row), weight, size, out + first);
        }
    }
}

void run_match_streams(NmRuntime *runtime, const NmMatchStreams *op) {
    run_on_rows(runtime, match_task, op, *op->out.count, ROW_GRAIN);
}
