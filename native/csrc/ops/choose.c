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

/* Leaves only the best groups' experts a chance. */
static void keep_groups(const NmRouting *op, float *ranks) {
    const int size = op->logits.width / op->groups;
    float worth[NM_MAX_GROUPS];
    NmRoute best[NM_MAX_GROUPS];
    for (int g = 0; g < op->groups; g++) {
        keep_largest(ranks + g * size, size, 2, best);
        worth[g] = best[0].weight + (op->is_sigmoid ? best[1].weight : 0);
    }
    keep_largest(worth, op->groups, op->groups, best);
    for (int g = op->used_groups; g < op->groups; g++)
        for (int e = 0; e < size; e++) ranks[best[g].expert * size + e] = -INFINITY;
}

/* A softmax keeps the logits' order, so the plainest routers need it only for the experts they chose. */
static void choose_row(const Kernels *kernels, const NmRouting *op, const float *logits, NmRoute *routes,
                       float *ranks) {
    const int count = op->logits.width;
    const bool is_plain = !op->is_sigmoid && !op->preferences && op->groups == 1;
    float peak = kernels->maximum(logits, count);
    float whole = op->is_sigmoid || (is_plain && op->normalise) ? 1 : kernels->sum_exp(logits, count, 1, peak);
    if (op->is_sigmoid) {
        for (int e = 0; e < op->logits.stride; e++) ranks[e] = 1;
        kernels->gate(logits, false, op->logits.stride, ranks);
    } else if (!is_plain)
        for (int e = 0; e < count; e++) ranks[e] = expf(logits[e] - peak) / whole;
    for (int e = 0; e < count && op->preferences; e++) ranks[e] += op->preferences[e];
    if (op->groups > 1) keep_groups(op, ranks);
    keep_largest(is_plain ? logits : ranks, count, op->top_k, routes);

    float total = 1e-20f;
    for (int k = 0; k < op->top_k; k++) {
        float logit = logits[routes[k].expert];
        total += routes[k].weight = op->is_sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - peak) / whole;
    }
    for (int k = 0; k < op->top_k; k++) routes[k].weight *= op->normalise ? op->scale / total : op->scale;
}

static void choose_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmRouting *op = job->op;
    for (int r = begin; r < end; r++)
        choose_row(job->kernels, op, row_at(&op->logits, r), (NmRoute *)row_at(&op->routes, r), scratch);
}

void choose_experts(NmRuntime *runtime, const NmRouting *op) {
    int rows = *op->routes.count;
    pool_run(runtime->pool, choose_task, &(RowJob){runtime->kernels, op}, rows, ROW_GRAIN);
    for (int r = 0; r < rows && op->expert_tokens; r++)
        for (int k = 0; k < op->top_k; k++) op->expert_tokens[((NmRoute *)row_at(&op->routes, r))[k].expert]++;
}
