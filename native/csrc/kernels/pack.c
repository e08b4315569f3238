#include "kernels/pack.h"
#include <stdalign.h>

/* A slab is packed into the CPU's cache and multiplied at once. It consists of strips. A strip is one run, and a whole
 * number of any type's quantisation blocks. */
enum { STRIP = RUN_INPUTS, SLAB_BYTES = NM_PANEL * STRIP * sizeof(float) };

typedef uint32_t FourWords __attribute__((vector_size(16), aligned(1), may_alias));

/* Where the next field is read from the first column, and where it goes in the panel. */
typedef struct {
    const uint8_t *in;
    uint8_t *out;
} Cursor;

/* Moves `count` fields of `size` bytes from each column. */
INLINE void interleave(Cursor *cursor, size_t stride, int columns, int count, int size) {
    for (int field = 0; field < count; field++) {
        FOR_UNROLLED_BY_4 (int column = 0; column < columns; column++)
            memcpy(cursor->out + column * size, cursor->in + column * stride, size);
        cursor->in += size;
        cursor->out += NM_PANEL * size;
    }
}

INLINE FourWords zip_low(FourWords first, FourWords second) { return SHUFFLE(first, second, 0, 4, 1, 5); }
INLINE FourWords zip_high(FourWords first, FourWords second) { return SHUFFLE(first, second, 2, 6, 3, 7); }

/* Moves four words from each column of a full panel, by transposing them for four columns at a time. */
INLINE void interleave_four_words(Cursor *cursor, size_t stride) {
    enum { GROUPS = NM_PANEL / 4 };
    const uint8_t *in = cursor->in;
    FourWords *out = (FourWords *)cursor->out;
    for (int group = 0; group < GROUPS; group++) {
        FourWords columns[4];
        FOR_UNROLLED (int i = 0; i < 4; i++) columns[i] = *(const FourWords *)(in + i * stride);
        const FourWords early[] = {zip_low(columns[0], columns[2]), zip_low(columns[1], columns[3])};
        const FourWords late[] = {zip_high(columns[0], columns[2]), zip_high(columns[1], columns[3])};
        out[group] = zip_low(early[0], early[1]);
        out[group + GROUPS] = zip_high(early[0], early[1]);
        out[group + 2 * GROUPS] = zip_low(late[0], late[1]);
        out[group + 3 * GROUPS] = zip_high(late[0], late[1]);
        in += 4 * stride;
    }
    cursor->in += sizeof(FourWords);
    cursor->out += NM_PANEL * sizeof(FourWords);
}

INLINE void pack_columns(NmType type, const uint8_t *in, size_t stride, int columns, int depth, uint8_t *out) {
    Layout layout = layout_of(type);
    if (type == NM_F32) {
        /* Taken as one long block, the floats can move four at a time. */
        layout.weights = depth;
        layout.words = depth;
    }
    Cursor cursor = {in, out};
    for (int done = 0; done < depth; done += layout.weights) {
        /* A constant size makes each copy one instruction. */
        if (layout.small_bytes == 1) interleave(&cursor, stride, columns, layout.head, 1);
        else interleave(&cursor, stride, columns, layout.head, 2);
        int words = layout.words;
        for (; words >= 4 && columns == NM_PANEL; words -= 4) interleave_four_words(&cursor, stride);
        interleave(&cursor, stride, columns, words, 4);
        interleave(&cursor, stride, columns, layout.tail, 2);
    }
}

void pack(NmType type, const uint8_t *in, size_t stride, int columns, int depth, uint8_t *out) {
    if (columns < NM_PANEL || depth % NM_BLOCK) memset(out, 0, panel_bytes(type, divide_up(depth, NM_BLOCK)));
    /* A full panel gets code of its own, in which the number of columns is a constant. */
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
        for (int field = 0; field < layout.head + layout.words + layout.tail; field++) {
            const bool is_small = field < layout.head || field >= layout.head + layout.words;
            const int size = is_small ? layout.small_bytes : 4;
            memcpy(out + column * size, in, size);
            in += size;
            out += NM_PANEL * size;
        }
}

/* Also fetches the same strip of the next panel, since no hardware prefetcher follows 32 short streams. */
static void pack_strip(const Panel *panel, int first, uint8_t *out) {
    const int depth = smaller(STRIP, panel->depth - first);
    const size_t offset = column_bytes(panel->type, first);
    const size_t bytes = column_bytes(panel->type, depth);
    for (int column = 0; column < NM_PANEL; column++)
        for (size_t fetched = 0; fetched < bytes; fetched += CACHE_LINE)
            __builtin_prefetch(panel->next + column * panel->stride + offset + fetched, 0, 2);
    pack(panel->type, panel->data + offset, panel->stride, panel->columns, depth, out);
}

static Panel slab_as_panel(const uint8_t *slab, NmType type, int depth) {
    return (Panel){.data = slab, .type = type, .blocks = divide_up(depth, NM_BLOCK), .next = slab};
}

void pack_and_multiply(Multiply *multiply, const Panel *panel, const uint8_t *operand, Format format, int rows,
                       float *tile) {
    alignas(CACHE_LINE) uint8_t slab[SLAB_BYTES];
    const int strip_bytes = panel_bytes(panel->type, STRIP / NM_BLOCK);
    const int slab_depth = SLAB_BYTES / strip_bytes * STRIP;
    for (int first = 0; first < panel->depth; first += slab_depth) {
        const int depth = smaller(slab_depth, panel->depth - first);
        for (int done = 0; done < depth; done += STRIP)
            pack_strip(panel, first + done, slab + done / STRIP * strip_bytes);
        const Panel packed = slab_as_panel(slab, panel->type, depth);
        const size_t pieces_before = (size_t)piece_count(format, first / NM_BLOCK) * rows;
        multiply(&packed, operand + pieces_before * piece_bytes(format), rows, tile, first > 0);
    }
}

void pack_and_decode(const Kernels *kernels, const Panel *panel, int column, float scale, float *out) {
    alignas(CACHE_LINE) uint8_t slab[SLAB_BYTES];
    for (int first = 0; first < panel->depth; first += STRIP) {
        const int depth = smaller(STRIP, panel->depth - first);
        pack(panel->type, panel->data + column * panel->stride + column_bytes(panel->type, first), 0, 1, depth, slab);
        const Panel packed = slab_as_panel(slab, panel->type, depth);
        kernels->decode_column(&packed, 0, scale, out + first);
    }
}
