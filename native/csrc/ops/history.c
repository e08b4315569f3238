/* The operations that keep a sequence's last rows, or look back on them. */
#include "ops/history.h"
#include "kernels/pack.h"
#include "ops/ops.h"
#include "platform/platform.h"

/* A unit is one sequence. */
static void remember_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmRemember *op = job->op;
    const Ring ring = ring_for(&op->history, &op->in);
    (void)scratch;
    for (int index = begin; index < end; index++)
        remember_columns(&ring, &op->step->sequences[index], 0, op->in.stride);
}

void run_remember(NmRuntime *runtime, const NmRemember *op) {
    run_on_rows(runtime, remember_task, op, op->step->sequence_count, ROW_GRAIN);
}

static void convolve_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmConvolve *op = job->op;
    const Ring ring = ring_for(&op->history, &op->in);
    const int width = op->in.width;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const NmSequence *sequence = sequence_of(op->step, row);
        const int position = position_of(sequence, row);
        const int taps = smaller(op->taps, position / op->dilation + 1);
        const float *inputs[MAX_TAPS];
        for (int tap = 0; tap < taps; tap++)
            inputs[tap] = row_from(&ring, sequence, position - (taps - 1 - tap) * op->dilation);
        const float *filter = op->filter + (op->taps - taps) * width;
        job->kernels->convolve(inputs, filter, taps, width, NULL, width, row_at(&op->out, row));
    }
}

void run_convolve(NmRuntime *runtime, const NmConvolve *op) {
    run_on_rows(runtime, convolve_task, op, op->step->rows, ROW_GRAIN);
}

/* Hashes the `order` tokens that end at a row. Those before the text's start, or before a separator, count as one. */
static uint64_t hash_of(const NmNGrams *op, int row, int order) {
    const Ring ring = ring_for(&op->history, &op->tokens);
    const NmSequence *sequence = sequence_of(op->step, row);
    const int position = position_of(sequence, row);
    uint64_t hash = 0;
    bool is_cut_off = false;
    for (int back = 0; back < order; back++) {
        if (back > position) is_cut_off = true;
        const int token = is_cut_off ? op->separator : (int)*row_from(&ring, sequence, position - back);
        if (back && token == op->separator) is_cut_off = true;
        hash ^= (uint64_t)token * op->multipliers[back];
    }
    return hash;
}

/* A unit is one head of one row. Returns its entry of the table, as a matrix of one column. */
static NmMatrix entry_for(const NmNGrams *op, int unit) {
    const int head = unit % op->heads;
    const uint64_t hash = hash_of(op, unit / op->heads, 2 + head / op->heads_per_order);
    int64_t entry = op->offsets[head] + hash % op->sizes[head];
    const NmMatrix *part = op->parts;
    for (; entry >= part->columns; part++) entry -= part->columns;
    return (NmMatrix){part->data + entry * part->stride, part->type, 1, part->depth, part->stride};
}

/* All the entries are asked for before any is read, so that the disk can fetch them side by side. */
static void ask_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    (void)scratch;
    for (int unit = begin; unit < end; unit++) {
        const NmMatrix entry = entry_for(job->op, unit);
        expect_to_read(entry.data, entry.stride);
    }
}

static void ngrams_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmNGrams *op = job->op;
    for (int unit = begin; unit < end; unit++) {
        const NmMatrix entry = entry_for(op, unit);
        const Panel panel = panel_at(&entry, 0);
        pack_and_decode(job->kernels, &panel, 0, 1, scratch);
        memcpy(row_at(&op->out, unit / op->heads) + unit % op->heads * entry.depth, scratch,
               entry.depth * sizeof(float));
    }
}

void run_ngrams(NmRuntime *runtime, const NmNGrams *op) {
    for (int row = 0; row < op->step->rows; row++) *row_at(&op->tokens, row) = op->step->tokens[row];
    run_on_rows(runtime, ask_task, op, op->step->rows * op->heads, 1);
    run_on_rows(runtime, ngrams_task, op, op->step->rows * op->heads, 1);
}
