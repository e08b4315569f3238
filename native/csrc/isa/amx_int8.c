/* Folded weights times int8 activations on tiles.
 *
 * Beside each dot product, the vector unit folds a little of the next run and scales a few sums of the band before:
 *
 *   tiles     dots of run 1, band 0      | dots of run 1, band 1      | dots of run 2, band 0
 *   vectors   fold the first half of 2   | fold the second half of 2  | fold the first half of 3
 *             scale run 0, band 1        | scale run 1, band 0        | scale run 1, band 1
 */
#include "isa/amx.h"

#include "kernels/runs.h"
#include <stdalign.h>

extern const Kernels avx512_vnni_kernels; /* Its folders serve the tiles too. */

enum { SLICE_BLOCKS = TILE_BYTES / NM_BLOCK, RUN_SLICES = RUN_BLOCKS / SLICE_BLOCKS };

/* A band's sums are stored during the next band's first slice. So many of its rows are scaled with each later dot. */
enum { ROWS_PER_DOT = 3 };
_Static_assert(ROWS_PER_DOT *(RUN_SLICES - 1) * QUADRANTS >= BAND_ROWS, "every row is scaled");
_Static_assert(RUN_SLICES *QUADRANTS == RUN_BLOCKS * PANEL_VECTORS, "a run has as many dots as steps of folding");

/* A run of one panel, folded to signed bytes. */
typedef struct {
    alignas(CACHE_LINE) Quads quads[RUN_BLOCKS];
    RunScales scales;
} TileSlab;

/* The folding of one run. A step is one vector of columns of one block. */
typedef struct {
    const Panel *panel;
    Folder folder;
    PanelFetch fetch;
    TileSlab *slab;
    int first; /* The run begins at this block. */
    Pace pace;
} Folding;

INLINE void start_folding(Folding *folding, int first, TileSlab *slab) {
    folding->first = first;
    folding->slab = slab;
    restart(&folding->pace, PANEL_VECTORS * larger(0, blocks_from(folding->panel, first)));
    if (folding->pace.steps) folding->folder.find_units(folding->panel, first, &slab->scales);
}

INLINE void fold_step(Folding *folding) {
    TileSlab *slab = folding->slab;
    const int block = folding->pace.done / PANEL_VECTORS;
    const int column = folding->pace.done % PANEL_VECTORS * LANES;
    fetch_step(&folding->fetch);
    folding->folder.fold_signed(folding->panel, folding->first + block, column, &slab->scales, &slab->quads[block]);
    folding->pace.done++;
}

/* One band's share of one run. */
typedef struct {
    Floats units[PANEL_VECTORS];
    const Int8Run *in;
    const float *earlier; /* The sums are added to these rows, which are the tile's own or one row of zeros. */
    size_t earlier_stride;
    float *tile;
    int rows;
} Band;

typedef Ints BandSums[BAND_ROWS][PANEL_VECTORS];

INLINE void scale_row(const Band *band, BandSums sums, int row) {
    const float row_scale = band->in[row].scales[0].scale;
    const float *earlier = band->earlier + row * band->earlier_stride;
    float *out = band->tile + row * NM_PANEL;
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
        store_floats(out + v * LANES,
                     with_scaled_sums(load_floats(earlier + v * LANES), sums[row][v], band->units[v], row_scale));
}

/* Leaves the band's sums in the tiles, and finishes the band before it. */
INLINE void multiply_band(const Int8Run *in, int rows, const TileSlab *slab, int slices, const Band *before,
                          int rows_before, Folding *folding) {
    BandSums sums;
    FOR_UNROLLED (int dot = 0; dot < RUN_SLICES * QUADRANTS; dot++) {
        const int slice = dot / QUADRANTS;
        const int quadrant = dot % QUADRANTS;
        const bool is_needed = slice < slices && has_quadrant(rows, quadrant);
        if (is_needed)
            load_factors(quadrant, in->values + slice * TILE_BYTES, sizeof *in, &slab->quads[slice * SLICE_BLOCKS]);
        if (slice == 0 && has_quadrant(rows_before, quadrant)) store_quadrant(quadrant, sums);
        if (slice == 0 && is_needed) zero_quadrant(quadrant);

        if (is_step_due(&folding->pace)) fold_step(folding);
        FOR_UNROLLED (int i = 0; i < ROWS_PER_DOT; i++) {
            const int row = (dot - QUADRANTS) * ROWS_PER_DOT + i;
            if (row >= 0 && row < BAND_ROWS && row < rows_before) scale_row(before, sums, row);
        }
        if (is_needed) add_int8_dots(quadrant);
    }
}

INLINE Band band_of(const TileSlab *slab, const Int8Run *in, int rows, float *tile, bool accumulate) {
    static const alignas(CACHE_LINE) float zeros[NM_PANEL];
    Band band = {.in = in,
                 .earlier = accumulate ? tile : zeros,
                 .earlier_stride = accumulate ? NM_PANEL : 0,
                 .tile = tile,
                 .rows = rows};
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) band.units[v] = load_floats(&slab->scales.units[0][v * LANES]);
    return band;
}

void multiply_int8_tiles(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    TileSlab slabs[2];
    Folding folding = {.panel = panel,
                       .folder = avx512_vnni_kernels.folders[panel->type],
                       .fetch = fetch_of_next(panel, PANEL_VECTORS),
                       .pace = pace_for(rows)};
    start_folding(&folding, 0, &slabs[0]);
    while (folding.pace.done < folding.pace.steps) fold_step(&folding);

    configure_tiles();
    const Int8Run *in = operand;
    Band before = {.rows = 0};
    for (int first = 0; first < panel->blocks; first += RUN_BLOCKS) {
        const TileSlab *slab = folding.slab;
        const int slices = divide_up(blocks_from(panel, first), SLICE_BLOCKS);
        start_folding(&folding, first + RUN_BLOCKS, slab == &slabs[0] ? &slabs[1] : &slabs[0]);
        for (int row = 0; row < rows; row += BAND_ROWS) {
            const int height = smaller(BAND_ROWS, rows - row);
            /* The usual case gets code of its own, in which nothing is checked. */
            if (height == BAND_ROWS && before.rows == BAND_ROWS && slices == RUN_SLICES)
                multiply_band(in + row, BAND_ROWS, slab, RUN_SLICES, &before, BAND_ROWS, &folding);
            else multiply_band(in + row, height, slab, slices, &before, before.rows, &folding);
            before = band_of(slab, in + row, height, tile + row * NM_PANEL, accumulate || first > 0);
        }
        in += rows;
    }

    BandSums sums;
    store_band(before.rows, sums);
    for (int row = 0; row < before.rows; row++) scale_row(&before, sums, row);
}
