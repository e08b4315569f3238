/* The kernels around the matrix products. kernels.h says what each does. */
#pragma once
#include "kernels/kernels.h"
#include "kernels/unpack.h"
#include <math.h>

INLINE void decode_quantised_column(NmType type, Place at, int lane, float scale, float *restrict out) {
    Codes codes;
    read_codes(type, at, &codes);
    FOR_ROLLED (int i = 0; i < NM_BLOCK; i++) out[i] = scale * decoded(type, &codes, i)[lane];
}

static void decode_column(const Panel *panel, int column, float scale, float *out) {
    const int lane = column % LANES;
    const int first = column - lane;
    Numbers numbers;
    for (int block = 0; block < panel->blocks; block++) {
        switch (panel->type) {
#define COLUMN_CASE(TYPE)                                                                                              \
    case TYPE:                                                                                                         \
        decode_quantised_column(TYPE, further(place_of(TYPE, panel, block, numbers), first), lane, scale, out);        \
        break;
            EACH_QUANTISED_TYPE(COLUMN_CASE)
        default:
            for (int i = 0; i < NM_BLOCK; i++)
                out[i] = scale * float_weights(panel->type, float_block(panel->type, panel, block), i, first)[lane];
        }
        out += NM_BLOCK;
    }
}

static void norm(const float *in, const float *weight, int size, float epsilon, float *out) {
    Floats squares[2] = {0};
    int i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES)
        FOR_UNROLLED (int v = 0; v < 2; v++) {
            Floats values = load_floats(in + i + v * LANES);
            squares[v] += values * values;
        }
    float sum = reduce_sum(squares[0] + squares[1]);
    for (; i < size; i++) sum += in[i] * in[i];
    float scale = 1 / sqrtf(sum / size + epsilon);
    for (i = 0; i + LANES <= size; i += LANES)
        store_floats(out + i, load_floats(in + i) * scale * load_floats(weight + i));
    for (; i < size; i++) out[i] = in[i] * scale * weight[i];
}

/* `angles` holds a cosine for each value, and then the signed sine that its partner is scaled by. */
static void rotate(float *head, const float *angles, int size, bool adjacent) {
    const float *sines = angles + size;
    const int half = size / 2;
    int pair = 0;
    if (adjacent) {
        for (; 2 * pair + LANES <= size; pair += LANES / 2) {
            Floats values = load_floats(head + 2 * pair);
            Floats partners = swap_neighbours(values);
            store_floats(head + 2 * pair,
                         values * load_floats(angles + 2 * pair) + partners * load_floats(sines + 2 * pair));
        }
    } else {
        for (; pair + LANES <= half; pair += LANES) {
            Floats first = load_floats(head + pair);
            Floats second = load_floats(head + half + pair);
            Floats cosine = load_floats(angles + pair);
            Floats sine = load_floats(sines + half + pair);
            store_floats(head + pair, first * cosine - second * sine);
            store_floats(head + half + pair, second * cosine + first * sine);
        }
    }
    for (; pair < half; pair++) {
        const int i = adjacent ? 2 * pair : pair;
        const int j = adjacent ? i + 1 : i + half;
        const float first = head[i];
        const float second = head[j];
        head[i] = first * angles[i] + second * sines[i];
        head[j] = second * angles[j] + first * sines[j];
    }
}

static float maximum(const float *in, int count) {
    Floats peaks = splat(-INFINITY);
    int i = 0;
    for (; i + LANES <= count; i += LANES) peaks = greater(load_floats(in + i), peaks);
    float peak = reduce_max(peaks);
    for (; i < count; i++) peak = in[i] > peak ? in[i] : peak;
    return peak;
}

static float sum_exp(const float *in, int count, float scale, float shift) {
    Floats sums = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES) sums += exponential(load_floats(in + i) * scale - shift);
    float sum = reduce_sum(sums);
    for (; i < count; i++) sum += expf(in[i] * scale - shift);
    return sum;
}

/* A block of values that are all tiny cannot be quantised, so a probability below e to this power becomes 0. */
#define LEAST_LOG_PROBABILITY -30.0f

static float to_probabilities(float *values, int count, float scale, float shift, float factor) {
    Floats sums = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        const Floats logs = greater(splat(LEAST_LOG_PROBABILITY), load_floats(values + i) * scale - shift);
        const Floats probabilities = (Floats)((Ints)exponential(logs) & (logs > LEAST_LOG_PROBABILITY));
        sums -= probabilities * logs;
        store_floats(values + i, probabilities * factor);
    }
    float entropy = reduce_sum(sums);
    for (; i < count; i++) {
        const float log_probability = fmaxf(LEAST_LOG_PROBABILITY, values[i] * scale - shift);
        const float probability = log_probability > LEAST_LOG_PROBABILITY ? expf(log_probability) : 0;
        entropy -= probability * log_probability;
        values[i] = probability * factor;
    }
    return entropy;
}

INLINE Floats at_most(Floats lanes, float limit) { return -greater(splat(-limit), -lanes); }

INLINE Floats activated(NmActivationKind kind, NmActivation activation, Floats gates, Floats ups) {
    if (kind == NM_SWIGLU) return gates * ups * sigmoid(gates);
    /* (1 + tanh(z)) / 2 is sigmoid(2z), and the first factor is twice the square root of 2 / pi. */
    if (kind == NM_GEGLU) return gates * ups * sigmoid(1.5957691216f * (gates + 0.044715f * gates * gates * gates));
    if (kind == NM_SQUARED_RELU) return greater(splat(0), gates) * gates;
    ups = kept_finite(ups, activation.limit);
    if (kind == NM_LIMITED_SILU) return at_most(gates * sigmoid(gates), activation.limit) * ups;
    gates = at_most(gates, activation.limit);
    if (kind == NM_LIMITED_SWIGLU) return gates * ups * sigmoid(gates);
    return gates * (ups + 1.0f) * sigmoid(gates * activation.slope);
}

INLINE void activate_as(NmActivationKind kind, float *gate, const float *up, int count, NmActivation activation) {
    for (int i = 0; i < count; i += LANES)
        store_floats(gate + i, activated(kind, activation, load_floats(gate + i), load_floats(up + i)));
}

static void activate(float *gate, const float *up, int count, const NmActivation *activation) {
    switch (activation->kind) {
    case NM_SWIGLU: activate_as(NM_SWIGLU, gate, up, count, *activation); break;
    case NM_CLAMPED_SWIGLU: activate_as(NM_CLAMPED_SWIGLU, gate, up, count, *activation); break;
    case NM_GEGLU: activate_as(NM_GEGLU, gate, up, count, *activation); break;
    case NM_LIMITED_SWIGLU: activate_as(NM_LIMITED_SWIGLU, gate, up, count, *activation); break;
    case NM_LIMITED_SILU: activate_as(NM_LIMITED_SILU, gate, up, count, *activation); break;
    case NM_SQUARED_RELU: activate_as(NM_SQUARED_RELU, gate, gate, count, *activation); break;
    }
}

static void gelu(float *values, int count) {
    for (int i = 0; i < count; i += LANES)
        store_floats(values + i, activated(NM_GEGLU, (NmActivation){0}, load_floats(values + i), splat(1)));
}

/* tanh(z) is sigmoid(2z) - sigmoid(-2z), which keeps the zeros of a row's padding exact. */
static void soft_cap(float *values, int count, float limit) {
    for (int i = 0; i < count; i += LANES) {
        const Floats doubled = load_floats(values + i) * (2 / limit);
        store_floats(values + i, (sigmoid(doubled) - sigmoid(-doubled)) * limit);
    }
}

static void gate(const float *in, bool is_silu, int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        Floats gates = load_floats(in + i);
        store_floats(out + i, load_floats(out + i) * sigmoid(gates) * (is_silu ? gates : splat(1)));
    }
}

static void add_gated(const float *in, const float *gates, int count, float *out) {
    for (int i = 0; i < count; i += LANES)
        store_floats(out + i, multiply_add(load_floats(in + i), sigmoid(load_floats(gates + i)), load_floats(out + i)));
}

static float dot(const float *first, const float *second, int count) {
    Floats sums[BLOCK_VECTORS] = {0};
    for (int i = 0; i < count; i += NM_BLOCK)
        FOR_UNROLLED (int v = 0; v < BLOCK_VECTORS; v++)
            sums[v] = multiply_add(load_floats(first + i + v * LANES), load_floats(second + i + v * LANES), sums[v]);
    FOR_UNROLLED (int v = 1; v < BLOCK_VECTORS; v++) sums[0] += sums[v];
    return reduce_sum(sums[0]);
}

static void mix_streams(float *values, int streams, int size, const float *mixing) {
    for (int i = 0; i < size; i += LANES) {
        Floats old[NM_MAX_RESIDUALS];
        for (int from = 0; from < streams; from++) old[from] = load_floats(values + from * size + i);
        for (int to = 0; to < streams; to++) {
            Floats sum = {0};
            for (int from = 0; from < streams; from++)
                sum = multiply_add(old[from], splat(mixing[from * streams + to]), sum);
            store_floats(values + to * size + i, sum);
        }
    }
}

INLINE Floats pooling_logits(const PooledToken *token, int i) {
    return token->logits ? load_floats(token->logits + i) + load_floats(token->place_logits + i) : splat(0);
}

static void pool(const PooledToken *tokens, int count, int size, float *out) {
    for (int i = 0; i < size; i += LANES) {
        Floats peaks = splat(-INFINITY);
        for (int t = 0; t < count; t++) peaks = greater(pooling_logits(&tokens[t], i), peaks);
        Floats sums = {0};
        Floats totals = {0};
        for (int t = 0; t < count; t++) {
            const Floats weights = exponential(pooling_logits(&tokens[t], i) - peaks);
            sums = multiply_add(weights, load_floats(tokens[t].values + i), sums);
            totals += weights;
        }
        store_floats(out + i, sums / totals);
    }
}

static void sum_positives(const float *tile, int rows, const float *weights, float *out) {
    Floats sums[PANEL_VECTORS] = {0};
    for (int r = 0; r < rows; r++) {
        const Floats weight = splat(weights ? weights[r] : 1);
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
            sums[v] = multiply_add(greater(splat(0), load_floats(tile + r * NM_PANEL + v * LANES)), weight, sums[v]);
    }
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) store_floats(out + v * LANES, sums[v]);
}

INLINE void copy_vector(const uint8_t *from, uint8_t *to) { store_words(to, (Words)pinned((Ints)load_words(from))); }

static void copy_rows(const void *in, size_t in_stride, int rows, size_t bytes, void *out, size_t out_stride) {
    for (int r = 0; r < rows; r++) {
        const uint8_t *from = (const uint8_t *)in + r * in_stride;
        uint8_t *to = (uint8_t *)out + r * out_stride;
        if (bytes < sizeof(Words)) {
            FOR_ROLLED (size_t i = 0; i < bytes; i += sizeof(Word)) *(Word *)(to + i) = *(const Word *)(from + i);
            continue;
        }
        const size_t last = bytes - sizeof(Words); /* The last vector may overlap the one before it. */
        FOR_ROLLED (size_t i = 0; i < last; i += sizeof(Words)) copy_vector(from + i, to + i);
        copy_vector(from + last, to + last);
    }
}

static void add_to_rows(const float *addend, int rows, float *tile) {
    for (int r = 0; r < rows; r++) {
        FOR_UNROLLED (int i = 0; i < NM_PANEL; i += LANES)
            store_floats(tile + i, load_floats(tile + i) + load_floats(addend + i));
        tile += NM_PANEL;
    }
}

INLINE void block_to_halves(NmType type, const uint8_t *in, uint16_t *out) {
    const float scale = load_halves(in)[0];
    FOR_UNROLLED (int i = 0; i < NM_BLOCK; i += LANES) {
        Words codes = type == NM_Q8_0 ? signed_byte(load_bytes(in + 2 + i), 0)
                                      : (load_bytes(in + 2 + i % 16) >> i / 16 * 4 & 15) - 8;
        store_halves(out + i, to_floats(codes) * scale);
    }
}

static void blocks_to_halves(NmType type, const uint8_t *in, int blocks, uint16_t *out) {
    for (int block = 0; block < blocks; block++) {
        if (type == NM_Q8_0) block_to_halves(NM_Q8_0, in, out);
        else block_to_halves(NM_Q4_0, in, out);
        in += column_bytes(type, NM_BLOCK);
        out += NM_BLOCK;
    }
}

static void add_scaled(const float *in, float scale, int count, float *out) {
    for (int i = 0; i < count; i += LANES) store_floats(out + i, load_floats(out + i) + load_floats(in + i) * scale);
}

static void to_halves(const float *in, int count, uint16_t *out) {
    const float largest_half = 65504;
    for (int i = 0; i < count; i += LANES) store_halves(out + i, kept_finite(load_floats(in + i), largest_half));
}

static void scatter(const float *tile, int rows, const int32_t *targets, const float *weights, float *out) {
    for (int r = 0; r < rows; r++) add_scaled(tile + r * NM_PANEL, weights[r], NM_PANEL, out + targets[r] * NM_PANEL);
}

/* Makes two passes over the rows, so that one row's reductions overlap the next one's work. */
static void softmax(float *scores, int rows, int pages, Softmax *states, float *shrinks) {
    const size_t stride = rows * NM_PAGE;
    for (int r = 0; r < rows; r++) {
        Floats peaks[2] = {splat(states[r].maximum), splat(states[r].maximum)};
        for (int page = 0; page < pages; page++)
            FOR_UNROLLED (int v = 0; v < BLOCK_VECTORS; v++)
                peaks[v % 2] = greater(peaks[v % 2], load_floats(scores + page * stride + r * NM_PAGE + v * LANES));
        const float peak = reduce_max(greater(peaks[0], peaks[1]));
        shrinks[r] = states[r].maximum - peak;
        states[r].maximum = peak;
    }
    for (int r = 0; r < rows; r += LANES) store_floats(shrinks + r, exponential(load_floats(shrinks + r)));
    for (int r = 0; r < rows; r++) {
        const float peak = states[r].maximum;
        Floats sums = {0};
        for (int page = 0; page < pages; page++)
            FOR_UNROLLED (int i = 0; i < NM_PAGE; i += LANES) {
                Floats terms = exponential_or_zero(load_floats(scores + page * stride + i) - peak);
                store_floats(scores + page * stride + i, terms);
                sums += terms;
            }
        states[r].sum = states[r].sum * shrinks[r] + reduce_sum(sums);
        scores += NM_PAGE;
    }
}
