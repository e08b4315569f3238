/* The kernels of a recurrent layer. chunk.h has the formulas, and kernels.h says what each kernel does. */
#pragma once
#include "kernels/multiply_float.h"
#include "kernels/rowwise.h"

static void convolve(const float *const *inputs, const float *filter, int taps, int stride, const float *bias,
                     int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        Floats sum = bias ? load_floats(bias + i) : splat(0);
        for (int tap = 0; tap < taps; tap++)
            sum = multiply_add(load_floats(inputs[tap] + i), load_floats(filter + tap * stride + i), sum);
        store_floats(out + i, sum * sigmoid(sum));
    }
}

static void scale_to_length(float *head, int size, float length) {
    const float factor = length / sqrtf(dot(head, head, size) + 1e-6f);
    for (int i = 0; i < size; i += LANES) store_floats(head + i, load_floats(head + i) * factor);
}

/* Multiplies each value of a head by exp(later - earlier). Both are sums of logarithms, and `earlier` may be NULL. */
INLINE void decay_head(const float *head, const float *later, const float *earlier, int size, float *out) {
    for (int i = 0; i < size; i += LANES) {
        const Floats exponents = load_floats(later + i) - (earlier ? load_floats(earlier + i) : splat(0));
        store_floats(out + i, load_floats(head + i) * exponential(exponents));
    }
}

static void add_channel_decays(const float *alphas, const float *offsets, float rate, float lowest, int token,
                               KeyChunk *chunk) {
    for (int i = 0; i < chunk->key_size; i += LANES) {
        const Floats own = lowest * sigmoid(-rate * (load_floats(alphas + i) + load_floats(offsets + i)));
        const Floats earlier = token ? load_floats(chunk->log_decays[token - 1] + i) : splat(0);
        store_floats(chunk->log_decays[token] + i, earlier + own);
    }
}

static void find_overlaps(KeyChunk *chunk) {
    const int size = chunk->key_size;
    float decayed[MAX_KEY_SIZE];
    for (int i = 0; i < chunk->tokens; i++)
        for (int j = 0; j <= i; j++) {
            const float *key = chunk->keys[j];
            if (chunk->rule == NM_CHANNEL_DELTA && j < i) {
                decay_head(key, chunk->log_decays[i], chunk->log_decays[j], size, decayed);
                key = decayed;
            }
            if (chunk->rule != NM_MAMBA && j < i) chunk->overlaps.of_keys[i][j] = dot(chunk->keys[i], key, size);
            if (i >= chunk->first_answered) chunk->overlaps.of_queries[i][j] = dot(chunk->queries[i], key, size);
        }
}

/* Makes a token's key or query one row of the operand that meets the state. */
static void fill_probe(KeyChunk *chunk, const float *head, int token, int row) {
    float decayed[MAX_KEY_SIZE];
    if (chunk->rule == NM_CHANNEL_DELTA) {
        decay_head(head, chunk->log_decays[token], NULL, chunk->key_size, decayed);
        head = decayed;
    }
    prepare_float(head, NM_BLOCK, chunk->key_size / NM_BLOCK, chunk->probes + row * NM_BLOCK,
                  probe_count(chunk) * piece_bytes(FLOAT32));
}

static void decay_keys_to_the_end(KeyChunk *chunk) {
    const float *last = chunk->log_decays[CHUNK_TOKENS - 1];
    for (int j = 0; j < CHUNK_TOKENS; j++)
        decay_head(chunk->keys[j], last, chunk->log_decays[j], chunk->key_size, chunk->keys[j]);
    for (int i = 0; i < chunk->key_size; i += LANES)
        store_floats(chunk->state_decays + i, exponential(load_floats(last + i)));
}

static void open_chunk(KeyChunk *chunk) {
    const int size = chunk->key_size;
    const int keys = probing_keys(chunk);
    for (int i = 0; i < keys; i++) {
        scale_to_length(chunk->keys[i], size, 1);
        fill_probe(chunk, chunk->keys[i], i, i);
    }
    for (int i = chunk->first_answered; i < chunk->tokens; i++) {
        if (chunk->rule != NM_MAMBA) scale_to_length(chunk->queries[i], size, 1 / sqrtf(size));
        fill_probe(chunk, chunk->queries[i], i, keys + i - chunk->first_answered);
    }
    find_overlaps(chunk);
    if (chunk->rule == NM_CHANNEL_DELTA && chunk->tokens == CHUNK_TOKENS) decay_keys_to_the_end(chunk);
}

static void weigh_chunk(const KeyChunk *chunk, ValueChunk *head) {
    float *decays = head->decays[0];
    for (int i = 0; i < CHUNK_TOKENS; i++)
        for (int j = 0; j < CHUNK_TOKENS; j++) head->decays[i][j] = head->log_decays[i] - head->log_decays[j];
    for (int i = 0; i < CHUNK_TOKENS * CHUNK_TOKENS; i += LANES) {
        const Floats factors = exponential(-magnitude(load_floats(decays + i)));
        store_floats(decays + i, factors);
        store_floats(head->overlaps.of_keys[0] + i, load_floats(chunk->overlaps.of_keys[0] + i) * factors);
        store_floats(head->overlaps.of_queries[0] + i, load_floats(chunk->overlaps.of_queries[0] + i) * factors);
    }
    for (int i = 0; i < CHUNK_TOKENS; i++) head->from_start[i] = expf(fmaxf(LOWEST_EXPONENT, head->log_decays[i]));
}

/* Adds the outer product of each key and its correction to the decayed state. */
static void advance_strip(const KeyChunk *chunk, const ValueChunk *head, const Strip *strip,
                          const float corrections[CHUNK_TOKENS][NM_PANEL]) {
    enum { VECTORS = LANES >= 16 ? 2 : 1 }; /* The corrections stay in registers. */
    const float *to_end = head->decays[CHUNK_TOKENS - 1];
    const float head_decay = head->from_start[CHUNK_TOKENS - 1];
    const bool has_channel_decays = chunk->rule == NM_CHANNEL_DELTA;
    const float *state = strip->state;
    float *next_state = strip->next_state;
    for (int column = 0; column < NM_PANEL; column += VECTORS * LANES) {
        Floats terms[CHUNK_TOKENS][VECTORS];
        FOR_UNROLLED (int j = 0; j < CHUNK_TOKENS; j++)
            FOR_UNROLLED (int v = 0; v < VECTORS; v++)
                terms[j][v] = load_floats(corrections[j] + column + v * LANES) * to_end[j];
        for (int i = 0, size = chunk->key_size; i < size; i++) {
            const float decay = has_channel_decays ? chunk->state_decays[i] : head_decay;
            Floats held[VECTORS];
            FOR_UNROLLED (int v = 0; v < VECTORS; v++)
                held[v] = load_floats(state + i * NM_PANEL + column + v * LANES) * decay;
            FOR_UNROLLED (int j = 0; j < CHUNK_TOKENS; j++)
                FOR_UNROLLED (int v = 0; v < VECTORS; v++)
                    held[v] = multiply_add(terms[j][v], splat(chunk->keys[j][i]), held[v]);
            FOR_UNROLLED (int v = 0; v < VECTORS; v++)
                store_floats(next_state + i * NM_PANEL + column + v * LANES, held[v]);
        }
    }
}

/* Returns `sum` plus the first `count` corrections, each times its overlap. */
INLINE Floats with_overlaps(Floats sum, const float *overlaps, const float *corrections, int count) {
    for (int j = 0; j < count; j++)
        sum = multiply_add(load_floats(corrections + j * NM_PANEL), splat(overlaps[j]), sum);
    return sum;
}

static void run_strip(const KeyChunk *chunk, const ValueChunk *head, const Strip *strip) {
    _Alignas(CACHE_LINE) float recalled[2 * CHUNK_TOKENS][NM_PANEL];
    _Alignas(CACHE_LINE) float corrections[CHUNK_TOKENS][NM_PANEL];
    const uint8_t *state = (const uint8_t *)strip->state;
    const int blocks = chunk->key_size / NM_BLOCK;
    const Panel panel = {.data = state, .type = NM_F32, .blocks = blocks, .next = state + panel_bytes(NM_F32, blocks)};
    if (probe_count(chunk)) multiply_float(&panel, chunk->probes, probe_count(chunk), recalled[0], false);

    const int first_query = probing_keys(chunk) - chunk->first_answered;
    for (int i = 0; i < chunk->tokens; i++)
        for (int column = 0; column < NM_PANEL; column += LANES) {
            const Floats values = load_floats(strip->values[i] + column);
            Floats errors = values;
            if (chunk->rule != NM_MAMBA) {
                const Floats from_state = load_floats(recalled[i] + column) * head->from_start[i];
                errors -= with_overlaps(from_state, head->overlaps.of_keys[i], corrections[0] + column, i);
            }
            store_floats(corrections[i] + column, errors * head->betas[i]);
            if (i < chunk->first_answered) continue;
            const Floats from_state = load_floats(recalled[first_query + i] + column);
            Floats answer = multiply_add(from_state, splat(head->from_start[i]), values * head->skip);
            answer = with_overlaps(answer, head->overlaps.of_queries[i], corrections[0] + column, i + 1);
            store_floats(strip->out + (i - chunk->first_answered) * strip->out_stride + column, answer);
        }
    if (strip->next_state) advance_strip(chunk, head, strip, corrections);
}
