/* The kernels of a gated delta-net. kernels.h says what each does. */
#pragma once
#include "kernels/kernels.h"
#include "kernels/vector.h"

static void convolve(const float *const *inputs, const float *filter, int taps, int stride, int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        Floats sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum += load_floats(inputs[tap] + i) * load_floats(filter + tap * stride + i);
        store_floats(out + i, sum * sigmoid(sum));
    }
}

/* The state decays, is corrected so that the key recalls more of the values, and then answers the query.
 * That answer is the old state's answer, plus the correction times query . key. So the state is read in one pass. */
static void delta_rule(float *state, int size, const DeltaToken *token, float *out) {
    const float *query = token->query;
    const float *key = token->key;
    const float decay = token->decay;
    Floats recalled[PANEL_VECTORS] = {0};
    Floats answer[PANEL_VECTORS] = {0};
    Floats correction[PANEL_VECTORS];
    Floats overlap = {0};
    for (int i = 0; i < size; i += LANES) overlap += load_floats(query + i) * load_floats(key + i);
    for (int i = 0; i < size; i++)
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
            Floats held = load_floats(state + i * NM_PANEL + v * LANES);
            recalled[v] += held * key[i];
            answer[v] += held * query[i];
        }
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        correction[v] = (load_floats(token->values + v * LANES) - recalled[v] * decay) * token->beta;
        store_floats(out + v * LANES, answer[v] * decay + correction[v] * reduce_sum(overlap));
    }
    for (int i = 0; i < size; i++) {
        const float key_value = key[i];
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
            float *held = state + i * NM_PANEL + v * LANES;
            store_floats(held, load_floats(held) * decay + correction[v] * key_value);
        }
    }
}
