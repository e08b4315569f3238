/* A few tokens of a recurrent layer, which meet the state together, in matrix products.
 *
 * At each token, a head's state S decays, and gains the outer product of the key k and a correction u. The answer is
 * q S. Let G(i) be the decay from the chunk's start through token i, and G(i, j) that from after token j. With the
 * state S at the chunk's start:
 *
 *   u(i)      = beta(i) (v(i) - G(i) k(i) S - the sum over j < i of G(i, j) k(i).k(j) u(j))
 *   answer(i) = G(i) q(i) S + the sum over j <= i of G(i, j) q(i).k(j) u(j)
 *   next S    = G(last) S + the sum over j of G(last, j) k(j) u(j)
 *
 * Mamba-2 does not correct what the state recalls, so its u is beta v. Chunks begin at multiples of their length, so a
 * token's result does not depend on how its sequence was divided into steps. */
#pragma once
#include "base.h"

enum { CHUNK_TOKENS = 8, MAX_KEY_SIZE = 256 };

/* Entry [i][j] is the product of token i's key or query with token j's key. */
typedef struct {
    float of_keys[CHUNK_TOKENS][CHUNK_TOKENS];
    float of_queries[CHUNK_TOKENS][CHUNK_TOKENS];
} Overlaps;

/* What the value heads of one key head share. */
typedef struct {
    _Alignas(CACHE_LINE) float queries[CHUNK_TOKENS][MAX_KEY_SIZE];
    float keys[CHUNK_TOKENS][MAX_KEY_SIZE];
    float log_decays[CHUNK_TOKENS][MAX_KEY_SIZE]; /* With a decay for each channel, this is the logarithm of G(i). */

    /* open_chunk fills the next three. */
    float probes[2 * CHUNK_TOKENS * MAX_KEY_SIZE]; /* This FLOAT32 operand has the keys, and then the queries. */
    float state_decays[MAX_KEY_SIZE];              /* With a decay for each channel, this is G(last). */
    Overlaps overlaps;

    NmRule rule;
    int key_size;
    int tokens;
    int first_answered; /* The tokens before this one belong to earlier steps, and need no answer. */
} KeyChunk;

INLINE int probing_keys(const KeyChunk *chunk) { return chunk->rule == NM_MAMBA ? 0 : chunk->tokens; }
INLINE int probe_count(const KeyChunk *chunk) { return probing_keys(chunk) + chunk->tokens - chunk->first_answered; }

/* What the strips of one value head share. */
typedef struct {
    /* weigh_chunk fills these three. */
    _Alignas(CACHE_LINE) Overlaps overlaps;
    float decays[CHUNK_TOKENS][CHUNK_TOKENS]; /* This is G(i, j). */
    float from_start[CHUNK_TOKENS];           /* This is G(i). */

    float log_decays[CHUNK_TOKENS]; /* This is the logarithm of G(i), or 0 with a decay for each channel. */
    float betas[CHUNK_TOKENS];
    float skip; /* So much of a value goes straight to its answer. */
} ValueChunk;

/* NM_PANEL columns of a head's state, as float[key size][NM_PANEL]. A strip needs no other strip. */
typedef struct {
    _Alignas(CACHE_LINE) float values[CHUNK_TOKENS][NM_PANEL];
    const float *state;
    float *next_state; /* This may be the state itself, or NULL. */
    float *out;        /* The first answer goes here. */
    size_t out_stride;
} Strip;
