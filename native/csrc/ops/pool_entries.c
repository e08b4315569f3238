/* Pools each few tokens into an entry, once the last of them is there. */
#include "ops/entries.h"
#include "ops/history.h"
#include "ops/ops.h"
#include "ops/rope.h"

/* With an overlap, a row has two halves of values. An entry pools the first of the tokens before its own, too. */
static void pool_tokens(const RowJob *job, const NmSequence *sequence, int first, float *out) {
    const NmPool *op = job->op;
    const Ring ring = ring_for(&op->history, &op->in);
    const int ratio = op->entries.ratio;
    const int size = op->entries.size;
    const int width = op->overlaps ? 2 * size : size;
    const int oldest = op->overlaps ? larger(0, first - ratio) : first;
    PooledToken tokens[2 * NM_MAX_RATIO];
    int count = 0;
    for (int position = oldest; position < first + ratio; position++) {
        const int column = op->overlaps && position >= first ? size : 0;
        const float *values = row_from(&ring, sequence, position) + column;
        tokens[count] = (PooledToken){.values = values};
        if (op->place_logits) {
            tokens[count].logits = values + width;
            tokens[count].place_logits = op->place_logits + position % ratio * width + column;
        }
        count++;
    }
    job->kernels->pool(tokens, count, size, out);
}

static void pool_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmPool *op = job->op;
    const int size = op->entries.size;
    float *entry = scratch;
    float *angles = entry + size;
    for (int row = begin; row < end; row++) {
        const NmSequence *sequence = sequence_of(op->step, row);
        const int first = position_of(sequence, row) + 1 - op->entries.ratio;
        if (first < 0 || first % op->entries.ratio) continue;
        pool_tokens(job, sequence, first, entry);
        if (op->norm.weight) job->kernels->norm(entry, op->norm.weight, size, op->norm.epsilon, entry);
        fill_angles(op->rope, first, angles);
        job->kernels->rotate(entry + op->rope_at, angles, op->rope->size, op->rope->adjacent);
        const int32_t *pages = op->step->pages + sequence->first_page;
        job->kernels->to_halves(entry, size, entry_at(&op->entries, pages, first / op->entries.ratio));
    }
}

void run_pool(NmRuntime *runtime, const NmPool *op) { run_on_rows(runtime, pool_task, op, op->step->rows, ROW_GRAIN); }
