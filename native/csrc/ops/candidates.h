/* The tokens that sampling may still choose, and a heap that finds the likeliest of them. */
#pragma once
#include "kernels/kernels.h"

typedef struct {
    float logit;
    int32_t token;
} Candidate;

/* A row's logits stay unscaled, so that the vocabulary is passed over as few times as possible. */
typedef struct {
    const Kernels *kernels;
    float *values;
    int count;
    float scale;
} Logits;

enum { MASK_WORD_BITS = 32 };

static inline void swap(Candidate *first, Candidate *second) {
    const Candidate moved = *first;
    *first = *second;
    *second = moved;
}

static inline void sift_down(Candidate *heap, int count, int parent) {
    while (2 * parent + 1 < count) {
        int child = 2 * parent + 1;
        if (child + 1 < count && heap[child + 1].logit > heap[child].logit) child++;
        if (!(heap[child].logit > heap[parent].logit)) return;
        swap(&heap[parent], &heap[child]);
        parent = child;
    }
}

static inline void make_heap(Candidate *heap, int count) {
    for (int parent = count / 2 - 1; parent >= 0; parent--) sift_down(heap, count, parent);
}

/* Moves the largest candidate to heap[count - 1], and leaves a heap before it. */
static inline Candidate pop_largest(Candidate *heap, int count) {
    swap(&heap[0], &heap[count - 1]);
    sift_down(heap, count - 1, 0);
    return heap[count - 1];
}
