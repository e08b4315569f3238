/* A chain of samplers, each of which changes the candidates' logits or drops some candidates. Each has the meaning that
 * llama.cpp gives it. */
#pragma once
#include "ops/candidates.h"

#define GREEDY_TEMPERATURE 1e-6f /* Below this, only the likeliest token is left. */

/* There is always at least one. Their logits are scaled. */
typedef struct {
    Candidate *items;
    int count;
} Candidates;

/* Applies the output's samplers from number `first` on, and draws a token. It overwrites the row's logits, and the
 * memory after the candidates, where it needs 2 bytes for each token of the vocabulary. */
int run_samplers(Candidates candidates, int first, Logits row, NmOutput *output, const NmStep *step);
