/* Operations that take one row at a time. */
#include "../pack.h"
#include "ops.h"

enum { ROW_GRAIN = 8 }; /* fewer rows are done sooner than another core can fetch them */

static void embed_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmEmbed *op = job->op;
    (void)scratch;
    for (int r = begin; r < end; r++) {
        int token = op->step->tokens[r] - op->first_token;
        float *out = row_at(&op->out, r);
        if (token < 0 || token >= op->table.columns) {
            memset(out, 0, op->out.stride * sizeof(float));
            continue;
        }
        Panel panel = panel_at(&op->table, token / NM_PANEL);
        if (panel.stride) pack_and_decode(job->kernels, &panel, token % NM_PANEL, op->scale, out);
        else job->kernels->decode_column(&panel, token % NM_PANEL, op->scale, out);
    }
}

void embed(NmRuntime *runtime, const NmEmbed *op) {
    pool_run(runtime->pool, embed_task, &(RowJob){runtime->kernels, op}, *op->out.count, 1);
}

static void norm_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmNorm *op = job->op;
    (void)scratch;
    for (int r = begin; r < end; r++)
        for (int i = 0; i < op->in.width; i += op->size)
            job->kernels->norm(row_at(&op->in, r) + i, op->weight, op->size, op->epsilon, row_at(&op->out, r) + i);
}

void normalise(NmRuntime *runtime, const NmNorm *op) {
    pool_run(runtime->pool, norm_task, &(RowJob){runtime->kernels, op}, *op->out.count, ROW_GRAIN);
}

static void add_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmAdd *op = job->op;
    (void)scratch;
    for (int r = begin; r < end; r++)
        job->kernels->add_scaled(row_at(&op->in, r), op->scale, op->in.stride, row_at(&op->out, r));
}

void add_rows(NmRuntime *runtime, const NmAdd *op) {
    pool_run(runtime->pool, add_task, &(RowJob){runtime->kernels, op}, *op->out.count, ROW_GRAIN);
}

static void gate_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmGate *op = job->op;
    (void)scratch;
    for (int r = begin; r < end; r++)
        job->kernels->gate(row_at(&op->in, r), op->is_silu, op->in.stride, row_at(&op->out, r));
}

void gate_rows(NmRuntime *runtime, const NmGate *op) {
    pool_run(runtime->pool, gate_task, &(RowJob){runtime->kernels, op}, *op->out.count, ROW_GRAIN);
}

static void splice_task(const void *argument, int begin, int end, void *scratch) {
    const NmSplice *op = argument;
    const int in_size = op->in.width / op->runs, out_size = op->out.width / op->runs;
    (void)scratch;
    for (int r = begin; r < end; r++)
        for (int run = 0; run < op->runs; run++)
            memcpy(row_at(&op->out, r) + run * out_size + op->out_at, row_at(&op->in, r) + run * in_size + op->in_at,
                   op->size * sizeof(float));
}

void splice_rows(NmRuntime *runtime, const NmSplice *op) {
    pool_run(runtime->pool, splice_task, op, *op->out.count, ROW_GRAIN);
}

static void copy_task(const void *argument, int begin, int end, void *scratch) {
    const NmCopy *op = argument;
    (void)scratch;
    for (int r = begin; r < end; r++)
        memcpy(row_at(&op->out, r), row_at(&op->in, op->step ? op->step->outputs[r].row : r),
               op->in.stride * sizeof(float));
}

void copy_rows(NmRuntime *runtime, const NmCopy *op) {
    pool_run(runtime->pool, copy_task, op, *op->out.count, ROW_GRAIN);
}
