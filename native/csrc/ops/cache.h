/* The KV cache. A page holds NM_PAGE tokens, head by head:
 *
 *   keys    [head size][32 tokens]                 a panel whose columns are tokens
 *   values  [head size / 32][32 tokens][32]        in halves, blocks of F16 panels whose inputs are tokens
 *
 * So attention runs on the same products as the weights do. Head sizes are padded to 32. Quantised values have a
 * quantisation block for each 32, and become halves a few pages at a time. A latent cache has only values, and its keys
 * are their transpose. Sparse attention lays its keys out as values too, and transposes them when they are read. */
#pragma once
#include "runtime/runtime.h"

_Static_assert(NM_PAGE == NM_PANEL && NM_PAGE == NM_BLOCK, "a page is one panel wide and one block deep");

enum { SQUARE_BYTES = NM_PAGE * NM_PANEL * 2 }; /* A square is 32 halves of each of a page's tokens. */

/* One head's rows lie too far apart for the CPU to prefetch them. So they are fetched this many rows ahead. */
enum { ROWS_AHEAD = 4 };

INLINE int head_blocks(const NmCache *cache) { return divide_up(cache->head_size, NM_BLOCK); }
INLINE int value_blocks(const NmCache *cache) { return divide_up(cache->value_size, NM_BLOCK); }
INLINE bool transposes_keys(const NmCache *cache) { return cache->is_latent || cache->has_key_rows; }
INLINE size_t key_bytes(const NmCache *cache) {
    return cache->is_latent ? 0 : panel_bytes(cache->key_type, head_blocks(cache));
}
INLINE size_t head_bytes(const NmCache *cache) {
    return key_bytes(cache) + panel_bytes(cache->value_type, value_blocks(cache));
}
INLINE size_t page_bytes(const NmCache *cache) { return cache->heads * head_bytes(cache); }

/* Returns whether attention multiplies halves as 16-bit integers. Keys are then stored as such. */
INLINE bool attends_in_int16(const NmRuntime *runtime) { return runtime->kernels->multiply[INT16] && !runtime->tiles; }

/* Returns whether the pages hold pairs of BF16 in place of halves, which tiles can load as they are. */
INLINE bool has_paired_pages(const NmRuntime *runtime, const NmAttend *op) {
    const NmCache *cache = &op->cache;
    return runtime->tiles && !op->is_precise && !transposes_keys(cache) && cache->key_type == NM_F16 &&
           cache->value_type == NM_F16;
}

INLINE uint8_t *cached_keys(const NmCache *cache, int page, int head) {
    return cache->data + page * page_bytes(cache) + head * head_bytes(cache);
}

INLINE uint8_t *cached_values(const NmCache *cache, int page, int head, int block) {
    return cached_keys(cache, page, head) + key_bytes(cache) + panel_bytes(cache->value_type, block);
}

/* Returns the sequence's page table for this operation. */
INLINE const int32_t *pages_of(const NmAttend *op, const NmSequence *sequence) {
    return op->step->pages + sequence->first_page + (op->window ? op->step->window_tables_at : 0);
}

/* Transposes 32 by 32 halves. */
void transpose_square(const void *restrict square, void *restrict transposed);

/* Norms one head of a query or a key, and rotates it to the position of its row. */
void place_head(const Kernels *kernels, const NmAttend *op, NmHeadNorm norm, const float *head, int row, float *out);

typedef struct {
    const NmRuntime *runtime;
    const NmAttend *op;
    int pages; /* The step writes to this many. */
} StoreJob;

/* Fills the job, and returns the phase that stores the step's keys and values. */
Phase store_phase(const NmRuntime *runtime, const NmAttend *op, StoreJob *job);

/* Returns the units of that phase that store one KV head. */
INLINE Needs stores_of_head(const StoreJob *job, int head) {
    return (Needs){.first = head * job->pages, .count = job->pages, .stride = 1};
}

/* Returns one page's keys. `scratch` has SQUARE_BYTES for each block of a head, and for one more. */
Panel keys_of(const NmRuntime *runtime, const NmCache *cache, int page, int head, uint8_t *scratch);

/* Returns one block of the values of `count` pages. `scratch` has SQUARE_BYTES for each page. */
Panel values_of(const Kernels *kernels, const NmCache *cache, const int32_t *pages, int count, int head, int block,
                uint8_t *scratch);
