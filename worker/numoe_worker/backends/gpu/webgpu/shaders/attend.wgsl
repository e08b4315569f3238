// Causal attention with an online softmax. It follows rope.wgsl, and `Attend` in gpu/ops.py has most of its constants.
//
// A workgroup takes one quad of one row: four query heads of one KV head, in the lanes of its vectors. A KV head has
// QUADS quads. The workgroup also takes only one partition of the context, 64 tokens at a time. Drivers end long loops,
// so a dispatch is one pass over PASS_TOKENS tokens of each partition, and the next pass goes on from its results:
//
//   partials: [row][partition][quad] of SUMS sums, then the highest score, then the softmax's total

@group(0) @binding(3) var<storage> cached_keys: array<u32>;
@group(0) @binding(4) var<storage> cached_values: array<u32>;
@group(0) @binding(5) var<storage> pass_index: u32;
@group(0) @binding(6) var<storage, read_write> partials: array<vec4f>;

const THREAD_SUMS = (SUMS + 63u) / 64u;
const LOWEST = vec4f(-1e30);

var<workgroup> queries: array<vec4f, PADDED_SIZE>;
var<workgroup> scores: array<vec4f, 64>;
var<workgroup> highest_of_eight: array<vec4f, 8>;
var<workgroup> first_blocks: array<u32, 64>; // Where each of the 64 tokens lies in the cache.

// Returns four values of a quantisation block of keys, from value 4 * `index` on.
fn four_keys(block: u32, index: u32) -> vec4f {
    let start = block * (KEY_BYTES / 4u);
    if KEY_BYTES == F16_BYTES {
        let word = start + 2u * index;
        return vec4f(unpack2x16float(cached_keys[word]), unpack2x16float(cached_keys[word + 1u]));
    }
    let bits = select(4u, 8u, KEY_BYTES == Q8_BYTES);
    let shifts = (4u * index + vec4u(0u, 1u, 2u, 3u)) * bits % 32u;
    let codes = (vec4u(cached_keys[start + 1u + index * bits / 8u]) >> shifts) & vec4u((1u << bits) - 1u);
    return (vec4f(codes) - f32(1u << (bits - 1u))) * bitcast<f32>(cached_keys[start]);
}

fn cached_value(block: u32, index: u32) -> f32 {
    let start = block * (VALUE_BYTES / 4u);
    if VALUE_BYTES == F16_BYTES {
        return unpack2x16float(cached_values[start + index / 2u] >> (index % 2u * 16u)).x;
    }
    let bits = select(4u, 8u, VALUE_BYTES == Q8_BYTES);
    let code = extractBits(cached_values[start + 1u + index * bits / 32u], index * bits % 32u, bits);
    return (f32(code) - f32(1u << (bits - 1u))) * bitcast<f32>(cached_values[start]);
}

// Returns what four dimensions, from `dim` on, add to each head's score.
fn four_terms(first_block: u32, dim: u32) -> vec4f {
    let four_queries = mat4x4f(queries[dim], queries[dim + 1u], queries[dim + 2u], queries[dim + 3u]);
    return four_queries * four_keys(first_block + dim / 32u, dim % 32u / 4u);
}

fn score_of(first_block: u32) -> vec4f {
    var score = vec4f(0.0);
    for (var dim = 0u; dim < PADDED_SIZE; dim += 8u) {
        score += four_terms(first_block, dim) + four_terms(first_block, dim + 4u);
    }
    return score;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let quad = id.x;
    let row = id.y;
    let partition_index = id.z;
    let kv_head = quad / QUADS;
    let partitions = step[PARTITIONS_AT];
    let position = position_of(row);
    let pass_start = pass_index * PASS_TOKENS * partitions;
    var sight = position;
    var anchor = position;
    if SEES_AHEAD {
        sight = place_of(row, SIGHT_AT);
        anchor = place_of(row, ANCHOR_AT);
    }
    if pass_start > sight { return; }

    // A lane past the group's last head repeats that head.
    let heads_in_group = min(quad % QUADS * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(GROUP - 1u));
    let heads = row * STRIDE + ((FIRST_HEAD + kv_head) * GROUP + heads_in_group) * HEAD_SIZE;
    for (var dim = thread; dim < PADDED_SIZE; dim += 64u) {
        queries[dim] = SCALE * vec4f(rotated(heads.x, dim, row), rotated(heads.y, dim, row),
                                     rotated(heads.z, dim, row), rotated(heads.w, dim, row));
    }

    let partial = ((row * partitions + partition_index) * KV_HEADS * QUADS + quad) * (SUMS + 2u);
    var sums = array<vec4f, THREAD_SUMS>();
    var highest = LOWEST;
    var total = vec4f(0.0);
    if pass_index > 0u {
        for (var j = 0u; j < THREAD_SUMS; j++) {
            sums[j] = partials[partial + min(thread + 64u * j, SUMS - 1u)];
        }
        highest = partials[partial + SUMS];
        total = partials[partial + SUMS + 1u];
    }
    storageBarrier();

    let end = min(sight + 1u, pass_start + PASS_TOKENS * partitions);
    let oldest = max(anchor + 1u, SLIDING_WINDOW) - SLIDING_WINDOW;
    for (var first = max(pass_start, oldest) + 64u * partition_index; first < end; first += 64u * partitions) {
        // Each thread scores one token.
        workgroupBarrier();
        var score = LOWEST;
        if first + thread < end {
            first_blocks[thread] = first_block_of(row, first + thread, kv_head);
            score = score_of(first_blocks[thread]);
        }
        scores[thread] = score;
        workgroupBarrier();

        // The highest score is found in two rounds of eight.
        if thread < 8u {
            var best = LOWEST;
            for (var i = 0u; i < 8u; i++) { best = max(best, scores[thread * 8u + i]); }
            highest_of_eight[thread] = best;
        }
        workgroupBarrier();
        let old_highest = highest;
        for (var i = 0u; i < 8u; i++) { highest = max(highest, highest_of_eight[i]); }
        scores[thread] = exp(score - highest);
        workgroupBarrier();

        // Each thread adds up its own dimensions of all the tokens' values.
        let rescale = exp(max(old_highest - highest, vec4f(-100.0)));
        total *= rescale;
        for (var j = 0u; j < THREAD_SUMS; j++) { sums[j] *= rescale; }
        for (var token = 0u; token < min(64u, end - first); token++) {
            total += scores[token];
            for (var j = 0u; j < THREAD_SUMS; j++) {
                let dim = min(thread + 64u * j, SUMS - 1u);
                sums[j] += scores[token] * cached_value(first_blocks[token] + dim / 32u, dim % 32u);
            }
        }
    }

    for (var j = 0u; j < THREAD_SUMS; j++) {
        if thread + 64u * j < SUMS { partials[partial + thread + 64u * j] = sums[j]; }
    }
    if thread == 0u {
        partials[partial + SUMS] = highest;
        partials[partial + SUMS + 1u] = total;
    }
}
