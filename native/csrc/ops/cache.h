/* The KV cache. A page holds NM_PAGE tokens, head by head, in halves:
 *
 *   keys    [head size][32 tokens]                 an F16 panel whose columns are tokens
 *   values  [head size / 32][32 tokens][32]        blocks of F16 panels whose inputs are tokens
 *
 * So attention runs on the same products as the weights do. Head sizes are padded to 32. */
#pragma once
#include "../runtime.h"

_Static_assert(NM_PAGE == NM_PANEL && NM_PAGE == NM_BLOCK, "a page is one panel wide and one block deep");

enum { SQUARE_BYTES = NM_PAGE * NM_PANEL * 2 };

INLINE int head_blocks(const NmAttend *op) { return divide_up(op->head_size, NM_BLOCK); }
INLINE int kv_heads(const NmAttend *op) { return op->keys.width / op->head_size; }
INLINE size_t head_bytes(const NmAttend *op) { return 2 * (size_t)head_blocks(op) * SQUARE_BYTES; }
INLINE size_t page_bytes(const NmAttend *op) { return kv_heads(op) * head_bytes(op); }

INLINE uint8_t *cached_keys(const NmAttend *op, int page, int head) {
    return op->cache + page * page_bytes(op) + head * head_bytes(op);
}

INLINE uint8_t *cached_values(const NmAttend *op, int page, int head) {
    return cached_keys(op, page, head) + head_bytes(op) / 2;
}

/* Rotates the step's queries and keys, and stores its keys and values. */
void update_cache(NmRuntime *runtime, const NmAttend *op);
