/* Quantised weights times int8 activations on tiles.
 *
 * The tile unit and the vector unit work at once. After each slice of 64 inputs that the tiles are given, the vector
 * unit folds a little of the next run, and scales a few of the sums that the tiles stored last:
 *
 *   tiles     dots of run 1, band 0      | dots of run 1, band 1      | dots of run 2, band 0
 *   vectors   fold the first half of 2   | fold the second half of 2  | fold the first half of 3
 *             scale run 0, band 1        | scale run 1, band 0        | scale run 1, band 1
 */
#include "isa/amx.h"

#include "kernels/runs.h"
#include <stdalign.h>

extern const Kernels avx512_vnni_kernels; /* Its folders serve the tiles too. */

enum { SLICE_BLOCKS = TILE_BYTES / NM_BLOCK };

/* A run of one panel, folded to signed bytes.
 *
 * Blocks that have scales of their own cannot share a sum. Each pair of them lies around a block of zeros, so that a
 * slice holds either the first and the zeros, or the zeros and the second. */
typedef struct {
    alignas(CACHE_LINE) Quads quads[RUN_BLOCKS + RUN_BLOCKS / 2];
    RunScales scales;
} TileSlab;

INLINE int place_in_slab(bool has_one_scale, int block) { return has_one_scale ? block : block + (block + 1) / 2; }

/* The folding of one run, which is done a step at a time. The first step finds the units, and the others take a block
 * each. */
typedef struct {
    const Panel *panel;
    Folder folder;
    TileSlab *slab;
    int first; /* The run begins at this block. */
    int steps;
    int done;
} RunFolding;

INLINE void start_folding(RunFolding *folding, int first, TileSlab *slab) {
    folding->first = first;
    folding->slab = slab;
    folding->steps = first < folding->panel->blocks ? 1 + blocks_from(folding->panel, first) : 0;
    folding->done = 0;
}

INLINE void fold_until(bool has_one_scale, RunFolding *folding, int steps) {
    TileSlab *slab = folding->slab;
    for (; folding->done < steps; folding->done++) {
        const int block = folding->done - 1;
        if (block < 0) {
            folding->folder.find_units(folding->panel, folding->first, &slab->scales);
        } else {
            folding->folder.fold_block(folding->panel, folding->first + block, &slab->scales, 0,
                                       &slab->quads[place_in_slab(has_one_scale, block)]);
        }
    }
}

/* Sums that the tiles have stored, and that wait to be scaled and added to `tile`. */
typedef struct {
    Ints sums[BAND_ROWS][PANEL_VECTORS];
    Floats units[PANEL_VECTORS];
    const Int8Run *in;
    float *tile;
    int block;
    int rows;
    int done; /* So many of the rows have been scaled. */
} Pending;

INLINE void scale_until(Pending *pending, int rows) {
    for (int r = pending->done; r < rows; r++) {
        const float row_scale = pending->in[r].scales[pending->block].scale;
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
            add_scaled_sums(pending->sums[r][v], pending->units[v], row_scale,
                            pending->tile + r * NM_PANEL + v * LANES);
    }
    pending->done = rows;
}

/* The vector unit's work during one run, which is spread over that run's slices. */
typedef struct {
    Pending pending;
    RunFolding folding;
    Lookahead lookahead;
    int slices;
    int slices_done;
    int lines; /* So many lines are fetched after each slice. */
} SideWork;

/* Multiplies a band by `blocks` blocks from `first` on, which share their scales, and leaves the sums pending. */
INLINE void multiply_span(bool has_one_scale, const TileSlab *slab, int first, int blocks, const Int8Run *in, int rows,
                          float *tile, SideWork *side) {
    Pending *pending = &side->pending;
    const int slices = divide_up(blocks, SLICE_BLOCKS);
    zero_sums(rows);
    for (int slice = 0; slice < slices; slice++) {
        const int block = first + slice * SLICE_BLOCKS;
        const int8_t *values = in->values + block / SLICE_BLOCKS * TILE_BYTES;
        const Quads *weights = &slab->quads[place_in_slab(has_one_scale, block) - block % SLICE_BLOCKS];
        MULTIPLY_SLICE(tdpbssd, values, sizeof(Int8Run), rows, weights);

        side->slices_done++;
        fetch_lines(&side->lookahead, side->lines);
        fold_until(has_one_scale, &side->folding, divide_up(side->folding.steps * side->slices_done, side->slices));
        scale_until(pending, pending->rows * (slice + 1) / slices);
    }
    store_sums(rows, pending->sums);
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
        pending->units[v] = load_floats(&slab->scales.units[first][v * LANES]);
    pending->in = in;
    pending->tile = tile;
    pending->block = first;
    pending->rows = rows;
    pending->done = 0;
}

/* While run number `run` is multiplied, the next is folded, so the run after that is fetched. That may be the next
 * panel's first run or its second. */
INLINE Lookahead lookahead_during(const Panel *panel, int run, int first, size_t run_bytes) {
    const bool is_last = first + RUN_BLOCKS >= panel->blocks;
    const uint8_t *second_run = panel->next + run_bytes;
    if (!is_last) return lookahead_after(panel, first + RUN_BLOCKS, run_bytes, 0);
    if (run == 0) return (Lookahead){panel->next, second_run};
    return (Lookahead){second_run, second_run + run_bytes};
}

INLINE void multiply_panel(bool has_one_scale, const Panel *panel, const Int8Run *in, int rows, float *tile) {
    const size_t run_bytes = panel_bytes(panel->type, RUN_BLOCKS);
    TileSlab slabs[2];
    for (int b = 0; b < RUN_BLOCKS && !has_one_scale; b += SLICE_BLOCKS)
        for (int slab = 0; slab < 2; slab++) memset(&slabs[slab].quads[place_in_slab(false, b) + 1], 0, sizeof(Quads));

    SideWork side;
    side.pending.done = 0;
    side.pending.rows = 0;
    side.folding = (RunFolding){.panel = panel, .folder = avx512_vnni_kernels.folders[panel->type]};
    start_folding(&side.folding, 0, &slabs[0]);
    fold_until(has_one_scale, &side.folding, side.folding.steps);

    int run = 0;
    for (int first = 0; first < panel->blocks; first += RUN_BLOCKS) {
        const int blocks = blocks_from(panel, first);
        const int span = has_one_scale ? blocks : 1;
        start_folding(&side.folding, first + RUN_BLOCKS, &slabs[(run + 1) % 2]);
        side.lookahead = lookahead_during(panel, run, first, run_bytes);
        side.slices = divide_up(rows, BAND_ROWS) * (has_one_scale ? divide_up(blocks, SLICE_BLOCKS) : blocks);
        side.slices_done = 0;
        side.lines = divide_up(run_bytes, side.slices * CACHE_LINE);
        for (int row = 0; row < rows; row += BAND_ROWS)
            for (int b = 0; b < blocks; b += span)
                multiply_span(has_one_scale, &slabs[run % 2], b, span, in + row, smaller(BAND_ROWS, rows - row),
                              tile + row * NM_PANEL, &side);
        run++;
        in += rows;
    }
    scale_until(&side.pending, side.pending.rows);
}

void multiply_int8_tiles(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    if (!accumulate) memset(tile, 0, rows * NM_PANEL * sizeof(float));
    configure_tiles();
    if (is_folded(panel->type)) multiply_panel(true, panel, operand, rows, tile);
    else multiply_panel(false, panel, operand, rows, tile);
}
