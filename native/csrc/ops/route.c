/* Routes each row to its top_k experts. */
#include "ops/ops.h"
#include <math.h>

/* Puts the largest score first, and the lower index first on a tie. Even NaNs give top_k different experts. */
static void keep_largest(const float *scores, int count, int top_k, NmRoute *routes) {
    for (int expert = 0; expert < count; expert++) {
        if (expert >= top_k && !(scores[expert] > routes[top_k - 1].weight)) continue;
        int place = smaller(expert, top_k - 1);
        while (place > 0 && scores[expert] > routes[place - 1].weight) {
            routes[place] = routes[place - 1];
            place--;
        }
        routes[place] = (NmRoute){.expert = expert, .weight = scores[expert]};
    }
}

/* Leaves a chance only to the experts of the best groups. A group counts its best score, or its best two sigmoids. */
static void mask_worse_groups(const NmRouting *op, float *scores) {
    const int size = op->logits.width / op->groups;
    float group_scores[NM_MAX_GROUPS];
    for (int group = 0; group < op->groups; group++) {
        NmRoute best[2];
        keep_largest(scores + group * size, size, 2, best);
        group_scores[group] = best[0].weight + (op->scoring != NM_SOFTMAX ? best[1].weight : 0);
    }
    NmRoute ranking[NM_MAX_GROUPS];
    keep_largest(group_scores, op->groups, op->groups, ranking);
    for (int rank = op->used_groups; rank < op->groups; rank++) {
        const int group = ranking[rank].expert;
        for (int i = 0; i < size; i++) scores[group * size + i] = -INFINITY;
    }
}

/* `softmax` is used only by a router that scores by it. */
static float score_of(const NmRouting *op, float logit, Softmax softmax) {
    if (op->scoring == NM_SIGMOID) return logistic(logit);
    if (op->scoring == NM_ROOT_SOFTPLUS) return sqrtf(softplus(logit));
    return expf(logit - softmax.maximum) / softmax.sum;
}

/* Writes the scores by which the experts are ranked. */
static void score_experts(const Kernels *kernels, const NmRouting *op, const float *logits, Softmax softmax,
                          float *scores) {
    const int count = op->logits.width;
    if (op->scoring == NM_SIGMOID) {
        for (int i = 0; i < op->logits.stride; i++) scores[i] = 1;
        kernels->gate(logits, false, op->logits.stride, scores);
    } else {
        for (int i = 0; i < count; i++) scores[i] = score_of(op, logits[i], softmax);
    }
    if (op->preferences)
        for (int i = 0; i < count; i++) scores[i] += op->preferences[i];
    if (op->groups > 1) mask_worse_groups(op, scores);
}

static void weigh_routes(const NmRouting *op, const float *logits, Softmax softmax, NmRoute *routes) {
    float total = 1e-20f;
    for (int k = 0; k < op->top_k; k++) {
        routes[k].weight = score_of(op, logits[routes[k].expert], softmax);
        total += routes[k].weight;
    }
    const float factor = op->normalise ? op->scale / total : op->scale;
    for (int k = 0; k < op->top_k; k++) routes[k].weight *= factor;
}

/* The numbers come from a file, so they are not trusted. */
static void take_given(const NmRouting *op, const float *given, NmRoute *routes) {
    for (int k = 0; k < op->top_k; k++) routes[k].expert = fminf(fmaxf(given[k], 0), op->logits.width - 1);
}

static void route_row(const Kernels *kernels, const NmRouting *op, int row, float *scores) {
    const float *logits = row_at(&op->logits, row);
    NmRoute *routes = (NmRoute *)row_at(&op->routes, row);
    const bool has_softmax = op->scoring == NM_SOFTMAX;
    const int count = op->logits.width;
    /* A softmax keeps the logits' order, so the plainest routers need it only for the experts that they route to. */
    const bool ranks_by_logits = has_softmax && !op->preferences && op->groups == 1;
    const bool sum_cancels = ranks_by_logits && op->normalise;
    Softmax softmax = {.maximum = kernels->maximum(logits, count), .sum = 1};
    if (has_softmax && !sum_cancels) softmax.sum = kernels->sum_exp(logits, count, 1, softmax.maximum);

    if (op->given.data) {
        take_given(op, row_at(&op->given, row), routes);
    } else {
        if (!ranks_by_logits) score_experts(kernels, op, logits, softmax, scores);
        keep_largest(ranks_by_logits ? logits : scores, count, op->top_k, routes);
    }
    weigh_routes(op, logits, softmax, routes);
}

static void route_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmRouting *op = job->op;
    for (int row = begin; row < end; row++) route_row(job->kernels, op, row, scratch);
}

void run_route(NmRuntime *runtime, const NmRouting *op) {
    const int rows = *op->routes.count;
    run_on_rows(runtime, route_task, op, rows, ROW_GRAIN);
    if (!op->expert_tokens) return;
    for (int row = 0; row < rows; row++) {
        const NmRoute *routes = (const NmRoute *)row_at(&op->routes, row);
        for (int k = 0; k < op->top_k; k++) op->expert_tokens[routes[k].expert]++;
    }
}

void run_scale_routes(const NmScale *op) {
    const int top_k = op->rows.width * sizeof(float) / sizeof(NmRoute);
    for (int row = 0; row < *op->rows.count; row++) {
        NmRoute *routes = (NmRoute *)row_at(&op->rows, row);
        for (int k = 0; k < top_k; k++) routes[k].weight *= op->factors[routes[k].expert];
    }
}
