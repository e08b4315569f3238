// Causal attention with an online softmax. A workgroup takes one row's four query heads of one KV head, in the
// lanes of its vectors, and one part of the context, 64 tokens at a time. A dispatch covers only a window of the
// context, since drivers end long loops, and the next one goes on from its state:
//
//   state: [row][part][four heads] of SUMS sums, then the maximum and the total
//
// Constants: FIRST_HEAD, GROUP, QUADS of heads for a KV head, STRIDE, SCALE, WINDOW tokens for each part, PARTS_AT,
// SEEN tokens at most, KEY_BYTES and VALUE_BYTES of a block.

@group(0) @binding(3) var<storage> cached_keys: array<u32>;
@group(0) @binding(4) var<storage> cached_values: array<u32>;
@group(0) @binding(5) var<storage> window: u32;
@group(0) @binding(6) var<storage, read_write> state: array<vec4f>;

const OWN = (SUMS + 63u) / 64u; // sums that a thread keeps
const LOWEST = vec4f(-1e30);

var<workgroup> queries: array<vec4f, PADDED>;
var<workgroup> scores: array<vec4f, 64>;
var<workgroup> peaks: array<vec4f, 8>;
var<workgroup> tokens: array<u32, 64>;

// Four values of a block, from 4 * `quad` on.
fn four_keys(block: u32, quad: u32) -> vec4f {
    let at = block * (KEY_BYTES / 4u);
    if KEY_BYTES == HALF_BYTES {
        return vec4f(unpack2x16float(cached_keys[at + 2u * quad]), unpack2x16float(cached_keys[at + 2u * quad + 1u]));
    }
    let bits = select(4u, 8u, KEY_BYTES == Q8_BYTES);
    let codes = vec4u(cached_keys[at + 1u + quad * bits / 8u]) >> ((4u * quad + vec4u(0u, 1u, 2u, 3u)) * bits % 32u);
    return (vec4f(codes & vec4u((1u << bits) - 1u)) - f32(1u << (bits - 1u))) * bitcast<f32>(cached_keys[at]);
}

fn value_of(block: u32, i: u32) -> f32 {
    let at = block * (VALUE_BYTES / 4u);
    if VALUE_BYTES == HALF_BYTES { return unpack2x16float(cached_values[at + i / 2u] >> (i % 2u * 16u)).x; }
    let bits = select(4u, 8u, VALUE_BYTES == Q8_BYTES);
    let code = extractBits(cached_values[at + 1u + i * bits / 32u], i * bits % 32u, bits);
    return (f32(code) - f32(1u << (bits - 1u))) * bitcast<f32>(cached_values[at]);
}

fn four_terms(first: u32, i: u32) -> vec4f {
    return mat4x4f(queries[i], queries[i + 1u], queries[i + 2u], queries[i + 3u]) * four_keys(first + i / 32u, i % 32u / 4u);
}

fn score_of(first: u32) -> vec4f {
    var score = vec4f(0.0);
    for (var i = 0u; i < PADDED; i += 8u) { score += four_terms(first, i) + four_terms(first, i + 4u); }
    return score;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = id.y;
    let head = id.x / QUADS;
    let parts = step[PARTS_AT];
    let position = position_of(row);
    let start = window * WINDOW * parts;
    if start > position { return; }

    let firsts = row * STRIDE + ((FIRST_HEAD + head) * GROUP + min(id.x % QUADS * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(GROUP - 1u))) * SIZE;
    for (var i = thread; i < PADDED; i += 64u) {
        queries[i] = SCALE * vec4f(rotated(firsts.x, i, position), rotated(firsts.y, i, position),
                                   rotated(firsts.z, i, position), rotated(firsts.w, i, position));
    }
    let own = ((row * parts + id.z) * HEADS * QUADS + id.x) * (SUMS + 2u);
    var sums = array<vec4f, OWN>();
    var peak = LOWEST;
    var total = vec4f(0.0);
    if window > 0u {
        for (var j = 0u; j < OWN; j++) { sums[j] = state[own + min(thread + 64u * j, SUMS - 1u)]; }
        peak = state[own + SUMS];
        total = state[own + SUMS + 1u];
    }
    storageBarrier();

    let end = min(position + 1u, start + WINDOW * parts);
    let oldest = max(position + 1u, SEEN) - SEEN;
    for (var first = max(start, oldest) + 64u * id.z; first < end; first += 64u * parts) {
        workgroupBarrier();
        var score = LOWEST;
        if first + thread < end {
            tokens[thread] = cached_at(row, first + thread, head);
            score = score_of(tokens[thread]);
        }
        scores[thread] = score;
        workgroupBarrier();
        if thread < 8u {
            var most = LOWEST;
            for (var i = 0u; i < 8u; i++) { most = max(most, scores[thread * 8u + i]); }
            peaks[thread] = most;
        }
        workgroupBarrier();
        let before = peak;
        for (var i = 0u; i < 8u; i++) { peak = max(peak, peaks[i]); }
        scores[thread] = exp(score - peak);
        workgroupBarrier();
        let shrink = exp(max(before - peak, vec4f(-100.0)));
        total *= shrink;
        for (var j = 0u; j < OWN; j++) { sums[j] *= shrink; }
        for (var t = 0u; t < min(64u, end - first); t++) {
            total += scores[t];
            for (var j = 0u; j < OWN; j++) {
                let i = min(thread + 64u * j, SUMS - 1u);
                sums[j] += scores[t] * value_of(tokens[t] + i / 32u, i % 32u);
            }
        }
    }
    for (var j = 0u; j < OWN; j++) {
        if thread + 64u * j < SUMS { state[own + thread + 64u * j] = sums[j]; }
    }
    if thread == 0u {
        state[own + SUMS] = peak;
        state[own + SUMS + 1u] = total;
    }
}
