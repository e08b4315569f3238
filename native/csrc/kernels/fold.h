/* Decodes a run of up to 256 weights to bytes that share one unit for each column.
 *
 * Each quantisation block's scale and minimum are folded into its codes, so that a whole run adds up in integers:
 *
 *   byte = (factor * code + addend) / 256      weight = unit * byte
 *
 * Here `code` is the file's code, moved to the top of a byte and centred on zero. The factor is unsigned, so a block
 * with a negative scale has its codes inverted instead. A weight moves by less than one unit, which is about 1/127 of
 * its run's largest. Q8_0 would lose too much by that. Its codes stay as they are, with a unit for each block. */
#pragma once
#include "kernels/kernels.h"
#include "kernels/unpack.h"

/* For each signed byte of `codes`, returns (factor * code + addend) / 256, rounded to the nearest, plus `bias`.
 * Both halves of a lane of `factors` hold the same number below 256, and both halves of a lane of `addends` hold the
 * same number. Ties round up in even bytes, and down in odd ones. */
INLINE Words scale_bytes(Words codes, Words factors, Words addends, int bias);

/* Copies the lower half of each lane into its upper half. */
INLINE Words in_both_halves(Words lanes);

INLINE int code_bits(NmType type) { return 32 - __builtin_clz(coding_of(type).largest_code); }

/* Returns how far a code moves to reach the top of its byte. */
INLINE int lift_of(NmType type) { return 8 - code_bits(type); }

/* Returns the factor of the block that has a run's largest scale. */
INLINE int largest_factor(NmType type) {
    const Coding coding = coding_of(type);
    /* MXFP4's scales are powers of two. With this factor, those down to a quarter of the largest stay exact. */
    if (type == NM_MXFP4) return 128;
    if (coding.has_minimum) return UINT8_MAX;
    const int reach = larger(coding.offset, coding.largest_code - coding.offset) << lift_of(type);
    return smaller(UINT8_MAX, (INT8_MAX << 8) / reach);
}

/* What the passes over a run's scales have found so far. */
typedef struct {
    Floats scale;   /* This is the largest magnitude of a scale. */
    Floats weight;  /* This is the largest magnitude of a weight, in a type with minimums. */
    Floats spoiled; /* This is NaN once a scale is not finite, and zero until then. */
} Peaks;

INLINE void read_block_scales(NmType type, Place at, Scales *out, Peaks *peaks) {
    const Coding coding = coding_of(type);
    FOR_UNROLLED (int g = 0; g < coding.groups; g++) {
        const Scales scales = scales_of(type, at, g);
        out[g] = scales;
        peaks->scale = greater(peaks->scale, magnitude(scales.scale));
        /* The sub-blocks of a quantisation block share its halves, so the first tells whether those are finite. */
        const bool has_new_halves = at.sub_block == 0 && (g == 0 || type == NM_FP4_H);
        if (has_new_halves) peaks->spoiled += scales.scale * 0.0f;
        if (!coding.has_minimum) continue;
        const Floats highest = scales.minimum + scales.scale * (float)coding.largest_code;
        peaks->weight = greater(peaks->weight, greater(magnitude(scales.minimum), magnitude(highest)));
        if (has_new_halves) peaks->spoiled += scales.minimum * 0.0f;
    }
}

/* What turns the codes that share a scale into bytes. */
typedef struct {
    Words flips, factors, addends;
} Folding;

INLINE Folding folding_of(NmType type, Scales scales, Floats inverse) {
    const Coding coding = coding_of(type);
    const Words is_negative = (Words)((Ints)scales.scale >> 31);
    const Words factor = (Words)nearest(magnitude(scales.scale) * (inverse * (1.0f / (1 << lift_of(type)))));
    const Words factors = in_both_halves(factor);
    const Words flips = is_negative ^ 0x80808080u;

    /* An inverted code is one less than the code's negative, so it gets the factor added. */
    const int middle_code = (1 << (code_bits(type) - 1)) - coding.offset;
    if (!middle_code) return (Folding){flips, factors, factors & is_negative};
    Floats middle_weight = scales.scale * (float)middle_code;
    if (coding.has_minimum) middle_weight += scales.minimum;
    return (Folding){flips, factors, in_both_halves((factor & is_negative) + (Words)nearest(middle_weight * inverse))};
}

/* This also finds all the run's foldings. Each has a long chain of instructions, and here those overlap. */
INLINE void find_units_of(NmType type, const Panel *panel, int first, int blocks, RunScales *restrict run) {
    const int sub_blocks = sub_blocks_of(type);
    const int groups = coding_of(type).groups;
    const uint8_t *data = panel->data + first / sub_blocks * panel_bytes(type, sub_blocks);
    FOR_ROLLED (int column = 0; column < NM_PANEL; column += LANES) {
        Peaks peaks = {0};
        Scales scales[2 * RUN_BLOCKS];
        FOR_UNROLLED (int b = 0; b < RUN_BLOCKS; b++) {
            /* A short run repeats its last block, which changes no peak. */
            const int block = smaller(b, blocks - 1);
            const Place at = {data + block / sub_blocks * panel_bytes(type, sub_blocks), column, b % sub_blocks, NULL};
            if (is_folded(type)) read_block_scales(type, at, &scales[b * groups], &peaks);
            else store_floats(&run->units[b][column], block_scales(type, at).scale);
        }
        if (!is_folded(type)) continue;
        const Floats by_factor = peaks.scale * (256.0f / (largest_factor(type) << lift_of(type)));
        const Floats unit = greater(by_factor, peaks.weight * (1.0f / INT8_MAX));
        const Floats inverse = 256.0f / greater(unit, splat(1e-30f));
        store_floats(&run->units[0][column], unit + peaks.spoiled);
        FOR_UNROLLED (int group = 0; group < RUN_BLOCKS * groups; group++) {
            const Folding folding = folding_of(type, scales[group], inverse);
            store_words(&run->foldings[group].flips[column], folding.flips);
            store_words(&run->foldings[group].factors[column], folding.factors);
            store_words(&run->foldings[group].addends[column], folding.addends);
        }
    }
}

/* A whole run gets code of its own, in which every address is a constant. */
INLINE void find_units(NmType type, const Panel *panel, int first, RunScales *run) {
    const int blocks = sub_blocks_of(type) > 1 ? RUN_BLOCKS : blocks_from(panel, first);
    if (blocks == RUN_BLOCKS) find_units_of(type, panel, first, RUN_BLOCKS, run);
    else find_units_of(type, panel, first, blocks, run);
}

/* A block has a folding for each of its one or two scales. */
INLINE void load_foldings(NmType type, const RunScales *run, int block, int column, Folding *foldings) {
    const int groups = coding_of(type).groups;
    FOR_UNROLLED (int g = 0; g < groups; g++)
        foldings[g] = (Folding){.flips = load_words(&run->foldings[block * groups + g].flips[column]),
                                .factors = load_words(&run->foldings[block * groups + g].factors[column]),
                                .addends = load_words(&run->foldings[block * groups + g].addends[column])};
}

/* Writes the bytes of an octet's two quads. */
INLINE void fold_two_quads(NmType type, Place at, int octet, const Folding *foldings, int bias, Words *bytes) {
    const Folding folding = foldings[2 * octet * coding_of(type).groups / QUADS];
    two_quads(type, at, octet, lift_of(type), bytes);
    FOR_UNROLLED (int q = 0; q < 2; q++)
        bytes[q] = scale_bytes(bytes[q] ^ folding.flips, folding.factors, folding.addends, bias);
}

INLINE void fold_columns(NmType type, Place at, int block, const RunScales *run, int bias, Quads *restrict out) {
    Folding foldings[2];
    load_foldings(type, run, block, at.column, foldings);
    FOR_UNROLLED (int octet = 0; octet < QUADS / 2; octet++) {
        Words bytes[2];
        fold_two_quads(type, at, octet, foldings, bias, bytes);
        FOR_UNROLLED (int q = 0; q < 2; q++) store_words(&(*out)[2 * octet + q][at.column], bytes[q]);
    }
}

INLINE void copy_columns(Place at, Quads *restrict out) {
    FOR_UNROLLED (int q = 0; q < QUADS; q++) store_words(&(*out)[q][at.column], quad_of(NM_Q8_0, at, q, 0));
}

/* Folds `vectors` vectors of a block's columns, from column `first` on. */
INLINE void fold_vectors(NmType type, const Panel *panel, unsigned block, int first, int vectors, const RunScales *run,
                         int bias, Quads *out) {
    Numbers numbers;
    const Place place = place_of_vectors(type, panel, block, first, vectors, numbers);
    /* Each sub-block gets code of its own, in which its shifts are constants. Codebooks would gain little from that. */
    const int variants = is_coded(type) ? 1 : sub_blocks_of(type);
    FOR_UNROLLED (int sub_block = 0; sub_block < variants; sub_block++) {
        if (variants > 1 && sub_block != place.sub_block) continue;
        FOR_ROLLED (int v = 0; v < vectors; v++) {
            const Place at = {place.block, first + v * LANES, variants > 1 ? sub_block : place.sub_block, numbers};
            if (is_folded(type)) fold_columns(type, at, block % RUN_BLOCKS, run, bias, out);
            else copy_columns(at, out);
        }
    }
}

/* All kernels call one copy of find_units, so that the compiler cannot round it in two ways. */
#define FOLDING_FUNCTIONS(TYPE)                                                                                        \
    static NOINLINE void find_units_##TYPE(const Panel *panel, int first, RunScales *run) {                            \
        find_units(TYPE, panel, first, run);                                                                           \
    }                                                                                                                  \
    static void fold_block_##TYPE(const Panel *panel, int block, const RunScales *run, Quads *out) {                   \
        fold_vectors(TYPE, panel, block, 0, PANEL_VECTORS, run, BYTE_BIAS, out);                                       \
    }
EACH_QUANTISED_TYPE(FOLDING_FUNCTIONS)

#ifdef SERVES_TILES
#define SIGNED_FOLDING(TYPE)                                                                                           \
    static void fold_signed_##TYPE(const Panel *panel, int block, int column, const RunScales *run, Quads *out) {      \
        fold_vectors(TYPE, panel, block, column, 1, run, 0, out);                                                      \
    }
EACH_QUANTISED_TYPE(SIGNED_FOLDING)
#define FOLDER_ENTRY(TYPE) [TYPE] = {find_units_##TYPE, fold_block_##TYPE, fold_signed_##TYPE},
#else
#define FOLDER_ENTRY(TYPE) [TYPE] = {find_units_##TYPE, fold_block_##TYPE, NULL},
#endif
static const Folder folders[NM_TYPES] = {EACH_QUANTISED_TYPE(FOLDER_ENTRY)};
