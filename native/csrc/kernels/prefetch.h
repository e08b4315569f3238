/* Keeps memory busy while a kernel computes, also across the jump to the caller's next panel. */
#pragma once
#include "../layout.h"

#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 2048
#endif
#ifndef PREFETCH_HINT
#define PREFETCH_HINT 3
#endif

INLINE void prefetch(const uint8_t *from, int bytes) {
    UNROLL for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(from + i, 0, PREFETCH_HINT);
}

/* What to prefetch while reading byte `offset` of a panel that is `size` bytes long. */
INLINE const uint8_t *ahead_of(const Panel *panel, size_t size, size_t offset) {
    offset += PREFETCH_BYTES;
    return offset < size ? panel->data + offset : panel->next + (offset - size);
}
