/* The operations that take one row at a time. */
#include "kernels/pack.h"
#include "ops/ops.h"
#include <math.h>

static void embed_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmEmbed *op = job->op;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const int column = op->step->tokens[row] - op->first_token;
        float *out = row_at(&op->out, row);
        if (column < 0 || column >= op->table.columns) {
            memset(out, 0, op->out.stride * sizeof(float));
            continue;
        }
        const Panel panel = panel_at(&op->table, column / NM_PANEL);
        if (panel.stride) pack_and_decode(job->kernels, &panel, column % NM_PANEL, op->scale, out);
        else job->kernels->decode_column(&panel, column % NM_PANEL, op->scale, out);
    }
}

void run_embed(NmRuntime *runtime, const NmEmbed *op) { run_on_rows(runtime, embed_task, op, *op->out.count, 1); }

static void insert_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmInsert *op = job->op;
    const size_t bytes = op->out.width * sizeof(float);
    (void)scratch;
    for (int row = begin; row < end; row++) {
        float *out = row_at(&op->out, row);
        if (op->step->has_places && op->step->places[row].is_given)
            memcpy(out, row_at(&op->given, row) + op->at, bytes);
        else if (!op->keeps_text) memset(out, 0, bytes);
    }
}

void run_insert(NmRuntime *runtime, const NmInsert *op) {
    if (op->step->has_places || !op->keeps_text) run_on_rows(runtime, insert_task, op, op->step->rows, ROW_GRAIN);
}

static void gelu_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmGelu *op = job->op;
    (void)scratch;
    for (int row = begin; row < end; row++) job->kernels->gelu(row_at(&op->rows, row), op->rows.stride);
}

void run_gelu(NmRuntime *runtime, const NmGelu *op) { run_on_rows(runtime, gelu_task, op, *op->rows.count, ROW_GRAIN); }

/* It keeps many partial sums, so that the compiler can use vectors. */
static float mean_of(const float *values, int count) {
    float sums[NM_BLOCK] = {0};
    const int whole = count / NM_BLOCK * NM_BLOCK;
    for (int first = 0; first < whole; first += NM_BLOCK)
        for (int i = 0; i < NM_BLOCK; i++) sums[i] += values[first + i];
    float total = 0;
    for (int i = whole; i < count; i++) total += values[i];
    for (int i = 0; i < NM_BLOCK; i++) total += sums[i];
    return total / count;
}

static void layer_norm(const Kernels *kernels, const NmNorm *op, const float *in, float *out) {
    const float mean = mean_of(in, op->size);
    for (int i = 0; i < op->size; i++) out[i] = in[i] - mean;
    kernels->norm(out, op->weight, op->size, op->epsilon, out);
    for (int i = 0; i < op->size; i++) out[i] += op->bias[i];
}

static void norm_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmNorm *op = job->op;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const float *in = row_at(&op->in, row);
        float *out = row_at(&op->out, row);
        for (int i = 0; i < op->in.width; i += op->size) {
            if (op->bias) layer_norm(job->kernels, op, in + i, out + i);
            else job->kernels->norm(in + i, op->weight + i % op->weight_size, op->size, op->epsilon, out + i);
        }
    }
}

void run_norm(NmRuntime *runtime, const NmNorm *op) { run_on_rows(runtime, norm_task, op, *op->out.count, ROW_GRAIN); }

static void add_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmAdd *op = job->op;
    (void)scratch;
    for (int row = begin; row < end; row++)
        job->kernels->add_scaled(row_at(&op->in, row), op->scale, op->in.stride, row_at(&op->out, row));
}

void run_add(NmRuntime *runtime, const NmAdd *op) { run_on_rows(runtime, add_task, op, *op->out.count, ROW_GRAIN); }

static void sum_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmSum *op = job->op;
    for (int row = begin; row < end; row++) {
        const size_t offset = (size_t)row * op->out.stride;
        float *out = row_at(&op->out, row);
        float *sum = op->accumulates ? scratch : out;
        memcpy(sum, op->terms[0] + offset, op->out.stride * sizeof(float));
        for (int i = 1; i < op->count; i++) job->kernels->add_scaled(op->terms[i] + offset, 1, op->out.stride, sum);
        if (op->accumulates) job->kernels->add_scaled(sum, op->scale, op->out.stride, out);
    }
}

void run_sum(NmRuntime *runtime, const NmSum *op) { run_on_rows(runtime, sum_task, op, *op->out.count, ROW_GRAIN); }

static void scale_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmScale *op = job->op;
    const bool has_places = op->step && op->step->has_places;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const float factor = op->factors[has_places && op->step->places[row].is_given];
        float *values = row_at(&op->rows, row);
        for (int i = 0; i < op->rows.width; i++) values[i] *= factor;
    }
}

void run_scale(NmRuntime *runtime, const NmScale *op) {
    run_on_rows(runtime, scale_task, op, *op->rows.count, ROW_GRAIN);
}

static void soft_cap_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmSoftCap *op = job->op;
    (void)scratch;
    for (int row = begin; row < end; row++) job->kernels->soft_cap(row_at(&op->rows, row), op->rows.stride, op->limit);
}

void run_soft_cap(NmRuntime *runtime, const NmSoftCap *op) {
    run_on_rows(runtime, soft_cap_task, op, *op->rows.count, 1);
}

static void gate_heads(const NmGate *op, const float *gates, float *values) {
    const int size = op->out.width / op->in.width;
    for (int head = 0; head < op->in.width; head++) {
        const float factor = logistic(gates[head]) * (op->is_silu ? gates[head] : 1);
        for (int i = 0; i < size; i++) values[head * size + i] *= factor;
    }
}

static void gate_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmGate *op = job->op;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        if (op->in.width < op->out.width) gate_heads(op, row_at(&op->in, row), row_at(&op->out, row));
        else job->kernels->gate(row_at(&op->in, row), op->is_silu, op->in.stride, row_at(&op->out, row));
    }
}

void run_gate(NmRuntime *runtime, const NmGate *op) { run_on_rows(runtime, gate_task, op, *op->out.count, ROW_GRAIN); }

static void reweigh_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmReweigh *op = job->op;
    const int head_size = op->rows.width / op->log_sums.width;
    (void)scratch;
    for (int row = begin; row < end; row++)
        for (int head = 0; head < op->log_sums.width; head++) {
            const size_t index = (size_t)row * op->log_sums.stride + head;
            const float own = op->log_sums.data[index];
            if (own == -INFINITY) continue; /* The part saw no token, so its head is all zeros. */
            float whole = 0;
            for (int part = 0; part < op->parts; part++) whole += expf(op->all_log_sums[part][index] - own);
            float *values = row_at(&op->rows, row) + head * head_size;
            for (int i = 0; i < head_size; i++) values[i] *= 1 / whole;
        }
}

void run_reweigh(NmRuntime *runtime, const NmReweigh *op) {
    run_on_rows(runtime, reweigh_task, op, *op->rows.count, ROW_GRAIN);
}

static void splice_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmSplice *op = job->op;
    (void)scratch;
    const int in_size = op->in.width / op->runs;
    const int out_size = op->out.width / op->runs;
    for (int row = begin; row < end; row++) {
        const float *in = row_at(&op->in, row) + op->in_at;
        float *out = row_at(&op->out, row) + op->out_at;
        for (int run = 0; run < op->runs; run++)
            memcpy(out + run * out_size, in + run * in_size, op->size * sizeof(float));
    }
}

void run_splice(NmRuntime *runtime, const NmSplice *op) {
    run_on_rows(runtime, splice_task, op, *op->out.count, ROW_GRAIN);
}

static void copy_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmCopy *op = job->op;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const int source_row = op->step ? op->step->outputs[row].row : row;
        memcpy(row_at(&op->out, row), row_at(&op->in, source_row), op->in.stride * sizeof(float));
    }
}

void run_copy(NmRuntime *runtime, const NmCopy *op) { run_on_rows(runtime, copy_task, op, *op->out.count, ROW_GRAIN); }
