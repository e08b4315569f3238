/* Keeps memory busy while a kernel computes, also across the jump to the caller's next panel. */
#pragma once
#include "kernels/layout.h"

enum { PREFETCH_BYTES = 1024 };

INLINE void prefetch(const uint8_t *from, int bytes) {
    FOR_UNROLLED (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(from + i);
}

#ifndef STREAM_LOCALITY /* 3 fetches into L1, and 2 only as far as L2. */
#define STREAM_LOCALITY 3
#endif

/* This is for pages of the KV cache, and for products that are bound by memory. */
INLINE void prefetch_stream(const uint8_t *from, int bytes) {
    FOR_UNROLLED (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(from + i, 0, STREAM_LOCALITY);
}

/* A quantisation block's fields are read in any order, so the distance counts from its end. */
INLINE int prefetch_distance(NmType type, int lead) {
    return NM_PANEL * column_bytes(type, layout_of(type).weights) + lead;
}

/* Returns what to prefetch while reading byte `offset` of a panel. */
INLINE const uint8_t *ahead_of(NmType type, const Panel *panel, size_t offset, int lead) {
    size_t size = panel_bytes(type, panel->blocks);
    offset += prefetch_distance(type, lead);
    return offset < size ? panel->data + offset : panel->next + (offset - size);
}

/* Fetches the start of a panel that no earlier product has prefetched. */
INLINE void prefetch_start(const Panel *panel) {
    FOR_ROLLED (int i = 0; i < prefetch_distance(panel->type, 0); i += CACHE_LINE) __builtin_prefetch(panel->data + i);
}

/* Lines that will be needed soon, and that are fetched a few at a time. A core has room for only so many misses. */
typedef struct {
    const uint8_t *next, *end;
} Lookahead;

INLINE void fetch_lines(Lookahead *lookahead, int lines) {
    const uint8_t *wanted = lookahead->next + lines * CACHE_LINE;
    const uint8_t *end = wanted < lookahead->end ? wanted : lookahead->end;
    FOR_ROLLED (; lookahead->next < end; lookahead->next += CACHE_LINE) prefetch_stream(lookahead->next, CACHE_LINE);
}
