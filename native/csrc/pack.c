#include "pack.h"
#include <stdalign.h>

/* A slab is packed into the cache and multiplied at once. A strip is a whole number of any type's blocks, and a run. */
enum { STRIP = RUN_INPUTS, SLAB_BYTES = NM_PANEL * STRIP * sizeof(float) };

typedef uint32_t Quad __attribute__((vector_size(16), aligned(1), may_alias));

/* `count` fields of `size` bytes from each column. */
INLINE void interleave(const uint8_t **in, size_t stride, int columns, int count, int size, uint8_t **out) {
    for (int f = 0; f < count; f++, *in += size, *out += NM_PANEL * size)
        FOR_UNROLLED_BY_4 (int c = 0; c < columns; c++) memcpy(*out + c * size, *in + c * stride, size);
}

/* Four words from each column of a full panel. */
INLINE void interleave_quads(const uint8_t *in, size_t stride, Quad *out) {
    const Quad low = {0, 4, 1, 5}, high = {2, 6, 3, 7};
    for (int c = 0; c < NM_PANEL / 4; c++, in += 4 * stride) {
        Quad q[4];
        FOR_UNROLLED (int i = 0; i < 4; i++) q[i] = *(const Quad *)(in + i * stride);
        Quad early[] = {__builtin_shuffle(q[0], q[2], low), __builtin_shuffle(q[1], q[3], low)};
        Quad late[] = {__builtin_shuffle(q[0], q[2], high), __builtin_shuffle(q[1], q[3], high)};
        out[c] = __builtin_shuffle(early[0], early[1], low);
        out[c + NM_PANEL / 4] = __builtin_shuffle(early[0], early[1], high);
        out[c + 2 * NM_PANEL / 4] = __builtin_shuffle(late[0], late[1], low);
        out[c + 3 * NM_PANEL / 4] = __builtin_shuffle(late[0], late[1], high);
    }
}

INLINE void pack_columns(NmType type, const uint8_t *in, size_t stride, int columns, int depth, uint8_t *out) {
    Layout layout = layout_of(type);
    if (type == NM_F32) layout.weights = layout.words = depth;
    for (int done = 0; done < depth; done += layout.weights) {
        if (layout.small_bytes == 1) interleave(&in, stride, columns, layout.head, 1, &out);
        else interleave(&in, stride, columns, layout.head, 2, &out);
        int words = layout.words;
        for (; words >= 4 && columns == NM_PANEL; words -= 4, in += sizeof(Quad), out += NM_PANEL * sizeof(Quad))
            interleave_quads(in, stride, (Quad *)out);
        interleave(&in, stride, columns, words, 4, &out);
        interleave(&in, stride, columns, layout.tail, 2, &out);
    }
}

void pack(NmType type, const uint8_t *in, size_t stride, int columns, int depth, uint8_t *out) {
    if (columns < NM_PANEL || depth % NM_BLOCK) memset(out, 0, panel_bytes(type, divide_up(depth, NM_BLOCK)));
    if (columns == NM_PANEL) pack_columns(type, in, stride, NM_PANEL, depth, out);
    else pack_columns(type, in, stride, columns, depth, out);
}

void pack_column(NmType type, const uint8_t *in, int depth, int column, uint8_t *out) {
    const Layout layout = layout_of(type);
    if (type == NM_F16) {
        for (int i = 0; i < depth; i++) memcpy(out + 2 * (i * NM_PANEL + column), in + 2 * i, 2);
        return;
    }
    for (int done = 0; done < depth; done += layout.weights)
        for (int f = 0; f < layout.head + layout.words + layout.tail; f++) {
            int size = f < layout.head || f >= layout.head + layout.words ? layout.small_bytes : 4;
            memcpy(out + column * size, in, size);
            in += size, out += NM_PANEL * size;
        }
}

/* Meanwhile the same strip of the next panel is fetched, since no hardware prefetcher follows 32 short streams. */
static void pack_strip(const Panel *panel, int first, uint8_t *out) {
    int depth = smaller(STRIP, panel->depth - first);
    size_t offset = column_bytes(panel->type, first), bytes = column_bytes(panel->type, depth);
    for (int c = 0; c < NM_PANEL; c++)
        for (size_t at = 0; at < bytes; at += CACHE_LINE)
            __builtin_prefetch(panel->next + c * panel->stride + offset + at, 0, 2);
    pack(panel->type, panel->data + offset, panel->stride, panel->columns, depth, out);
}

void pack_and_multiply(Multiply *multiply, const Panel *panel, const uint8_t *operand, Format format, int rows,
                       float *tile) {
    alignas(CACHE_LINE) uint8_t slab[SLAB_BYTES];
    const int strip_bytes = panel_bytes(panel->type, STRIP / NM_BLOCK), most = SLAB_BYTES / strip_bytes * STRIP;
    for (int first = 0; first < panel->depth; first += most) {
        int depth = smaller(most, panel->depth - first);
        for (int done = 0; done < depth; done += STRIP)
            pack_strip(panel, first + done, slab + done / STRIP * strip_bytes);
        Panel packed = {slab, panel->type, divide_up(depth, NM_BLOCK), .next = slab};
        const size_t pieces_before = (size_t)piece_count(format, first / NM_BLOCK) * rows;
        multiply(&packed, operand + pieces_before * piece_bytes(format), rows, tile, first > 0);
    }
}

void pack_and_decode(const Kernels *kernels, const Panel *panel, int column, float scale, float *out) {
    alignas(CACHE_LINE) uint8_t slab[SLAB_BYTES];
    for (int first = 0; first < panel->depth; first += STRIP) {
        int depth = smaller(STRIP, panel->depth - first);
        pack(panel->type, panel->data + column * panel->stride + column_bytes(panel->type, first), 0, 1, depth, slab);
        kernels->decode_column(&(Panel){slab, panel->type, divide_up(depth, NM_BLOCK), .next = slab}, 0, scale,
                               out + first);
    }
}
