/* Groups a step's rows by expert, and lays out the memory in which the experts work.
 *
 * A visit is one row's route to one expert that this worker holds. Visits are sorted by expert and cut into chunks. */
#pragma once
#include "ops/operand.h"
#include <stdalign.h>

/* Counts the finished panels of one run of a chunk's hidden rows. */
typedef struct {
    alignas(CACHE_LINE) atomic_int panels;
} RunProgress;

/* Gate and up make a chunk's hidden rows, a panel at a time, and down takes them as an operand. */
typedef struct {
    const NmExpert *expert;
    int first_visit;
    int first_panel, first_run; /* These count the hidden rows' panels and runs in all earlier chunks. */
    size_t first_float;         /* This counts their floats. */
    Operand in;                 /* This lies in a thread's scratch, after SCRATCH_TILES tiles. */
    Operand hidden;
    bool is_skipped; /* Gate and up pass it over, since its expert is still being read, or it was done before. */
} Chunk;

enum { SCRATCH_TILES = 1 + RUN_BLOCKS }; /* The first is for up, and the others are for gate. */

typedef struct {
    const NmRuntime *runtime;
    const NmExperts *op;
    uint8_t *memory; /* The chunks' hidden operands lie here. */

    Operand row; /* Each row of the input is prepared once, as an operand of its own. */
    uint8_t *rows;
    size_t row_bytes;

    Chunk *chunks;
    int32_t *visit_rows;
    float *visit_weights;
    int chunk_count;
    int visit_count;
    int panel_count; /* This and the next two count the hidden rows' panels, runs and floats in all the chunks. */
    int run_count;
    size_t float_count;
    size_t scratch_bytes; /* The largest chunk needs this much. */

    /* A run is rounded as a whole. If there are enough runs, a thread makes all of one run's panels. If there are not,
     * threads divide each run, and the hidden floats wait in `hidden_floats` until their run is complete. */
    bool divides_runs;
    float *hidden_floats;
    RunProgress *progress;

    float *kept_tiles; /* Unless this is NULL, down's tiles wait here for the sum. */
} Dispatch;

INLINE bool has_up(const NmExperts *op) { return op->activation.kind != NM_SQUARED_RELU; }

/* Returns false if there is not enough memory. */
bool group_by_expert(NmRuntime *runtime, const NmExperts *op, Dispatch *dispatch);
