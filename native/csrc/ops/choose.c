/* The router's choice of experts. */
#include "ops.h"
#include <math.h>

enum { ROW_GRAIN = 8 };

/* Largest first, and the lower number on a tie. Even NaNs give top_k different experts. */
static void keep_largest(const float *logits, int count, int top_k, NmRoute *routes) {
    for (int e = 0; e < count; e++) {
        if (e >= top_k && !(logits[e] > routes[top_k - 1].weight)) continue;
        int place = smaller(e, top_k - 1);
        for (; place > 0 && logits[e] > routes[place - 1].weight; place--) routes[place] = routes[place - 1];
        routes[place] = (NmRoute){e, logits[e]};
    }
}

static void choose_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmChoose *op = job->op;
    (void)scratch;
    for (int r = begin; r < end; r++) {
        const float *logits = row_at(&op->logits, r);
        NmRoute *routes = (NmRoute *)row_at(&op->routes, r);
        keep_largest(logits, op->logits.width, op->top_k, routes);
        float peak = routes[0].weight, total = 0;
        for (int k = 0; k < op->top_k; k++) total += routes[k].weight = expf(routes[k].weight - peak);
        if (!op->normalise) total = job->kernels->sum_exp(logits, op->logits.width, 1, peak);
        for (int k = 0; k < op->top_k; k++) routes[k].weight /= total;
    }
}

void choose_experts(NmRuntime *runtime, const NmChoose *op) {
    int rows = *op->routes.count;
    pool_run(runtime->pool, choose_task, &(RowJob){runtime->kernels, op}, rows, ROW_GRAIN);
    for (int r = 0; r < rows; r++)
        for (int k = 0; k < op->top_k; k++) op->expert_tokens[((NmRoute *)row_at(&op->routes, r))[k].expert]++;
}
