// Causal attention with an online softmax. A workgroup takes one row's four query heads of one KV head, in the
// lanes of its vectors, and one part of the context, 64 tokens at a time. A dispatch covers only a window of the
// context, since drivers end long loops, and the next one goes on from its state:
//
//   state: [row][part][four heads] of PADDED sums, then the maximum and the total
//
// Constants: FIRST_HEAD, GROUP, QUADS of heads for a KV head, STRIDE, SCALE, WINDOW tokens for each part, PARTS_AT.

@group(0) @binding(3) var<storage> cached_keys: array<vec4u>;
@group(0) @binding(4) var<storage> cached_values: array<u32>;
@group(0) @binding(5) var<storage> window: u32;
@group(0) @binding(6) var<storage, read_write> state: array<vec4f>;

const OWN = (PADDED + 63u) / 64u; // sums that a thread keeps
const LOWEST = vec4f(-1e30);

var<workgroup> queries: array<vec4f, PADDED>;
var<workgroup> scores: array<vec4f, 64>;
var<workgroup> peaks: array<vec4f, 8>;
var<workgroup> tokens: array<u32, 64>;

fn two_terms(word: u32, i: u32) -> vec4f {
    let keys = unpack2x16float(word);
    return queries[i] * keys.x + queries[i + 1u] * keys.y;
}

fn score_of(at: u32) -> vec4f {
    var score = vec4f(0.0);
    for (var i = 0u; i < PADDED; i += 8u) {
        let words = cached_keys[(at + i) / 8u];
        score += two_terms(words.x, i) + two_terms(words.y, i + 2u) + two_terms(words.z, i + 4u) + two_terms(words.w, i + 6u);
    }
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
    let own = ((row * parts + id.z) * HEADS * QUADS + id.x) * (PADDED + 2u);
    var sums = array<vec4f, OWN>();
    var peak = LOWEST;
    var total = vec4f(0.0);
    if window > 0u {
        for (var j = 0u; j < OWN; j++) { sums[j] = state[own + min(thread + 64u * j, PADDED - 1u)]; }
        peak = state[own + PADDED];
        total = state[own + PADDED + 1u];
    }
    storageBarrier();

    let end = min(position + 1u, start + WINDOW * parts);
    for (var first = start + 64u * id.z; first < end; first += 64u * parts) {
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
                let at = tokens[t] + min(thread + 64u * j, PADDED - 1u);
                sums[j] += scores[t] * unpack2x16float(cached_values[at / 2u] >> (at % 2u * 16u)).x;
            }
        }
    }
    for (var j = 0u; j < OWN; j++) {
        if thread + 64u * j < PADDED { state[own + thread + 64u * j] = sums[j]; }
    }
    if thread == 0u {
        state[own + PADDED] = peak;
        state[own + PADDED + 1u] = total;
    }
}
