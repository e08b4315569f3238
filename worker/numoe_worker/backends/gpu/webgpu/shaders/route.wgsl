// Routes a row to its TOP_K experts. A workgroup takes one row. `Route` in gpu/ops.py has the constants.
// An expert's rank is how many others beat it, and a tie goes to the lower number.

@group(0) @binding(0) var<storage> logits: array<f32>;
@group(0) @binding(1) var<storage, read_write> routes: array<u32>;
@group(0) @binding(2) var<storage, read_write> counts: array<atomic<u32>>;
@group(0) @binding(3) var<storage> score_bias: array<f32>;

const GROUP_SIZE = EXPERTS / GROUPS;

var<workgroup> expert_keys: array<u32, EXPERTS>;
var<workgroup> group_keys: array<u32, GROUPS>;
var<workgroup> chosen: array<u32, TOP_K>;
var<private> row_start: u32;
var<private> highest_logit: f32;
var<private> softmax_total: f32;

// Scores are compared as integers, so that even NaNs give TOP_K different experts. The key 0 excludes an expert.
fn sort_key(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return max(1u, select(bits | 0x80000000u, ~bits, bits >= 0x80000000u));
}

fn beats(key: u32, index: u32, other_key: u32, other_index: u32) -> bool {
    return key > other_key || (key == other_key && index < other_index);
}

fn weight_of(expert: u32) -> f32 {
    let logit = logits[row_start + expert];
    if IS_SIGMOID { return 1.0 / (1.0 + exp(min(-logit, 80.0))); }
    return exp(logit - highest_logit) / softmax_total;
}

fn score_of(expert: u32) -> f32 {
    if HAS_SCORE_BIAS { return weight_of(expert) + score_bias[expert]; }
    return select(logits[row_start + expert], weight_of(expert), IS_SIGMOID);
}

// A group's score is that of its best expert, or with a sigmoid the sum of its best two.
fn group_score(group: u32) -> f32 {
    var best = -1e30f;
    var second = -1e30f;
    for (var expert = group * GROUP_SIZE; expert < (group + 1u) * GROUP_SIZE; expert++) {
        let score = score_of(expert);
        second = max(second, min(best, score));
        best = max(best, score);
    }
    return best + select(0.0, second, IS_SIGMOID);
}

fn is_used(group: u32) -> bool {
    var rank = 0u;
    for (var other = 0u; other < GROUPS; other++) {
        rank += u32(beats(group_keys[other], other, group_keys[group], group));
    }
    return rank < USED_GROUPS;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = id.x;
    row_start = row * LOGITS_STRIDE;
    highest_logit = logits[row_start];
    softmax_total = 0.0;
    if !IS_SIGMOID {
        for (var expert = 0u; expert < EXPERTS; expert++) {
            highest_logit = max(highest_logit, logits[row_start + expert]);
        }
        for (var expert = 0u; expert < EXPERTS; expert++) {
            softmax_total += exp(logits[row_start + expert] - highest_logit);
        }
    }

    if thread < GROUPS && GROUPS > 1u { group_keys[thread] = sort_key(group_score(thread)); }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += 256u) {
        let is_eligible = GROUPS == 1u || is_used(expert / GROUP_SIZE);
        expert_keys[expert] = select(0u, sort_key(score_of(expert)), is_eligible);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += 256u) {
        var rank = 0u;
        for (var other = 0u; other < EXPERTS && rank < TOP_K; other++) {
            rank += u32(beats(expert_keys[other], other, expert_keys[expert], expert));
        }
        if rank < TOP_K { chosen[rank] = expert; }
    }
    workgroupBarrier();

    if thread >= TOP_K { return; }
    var total = 1.0;
    if NORMALISE {
        total = 1e-20;
        for (var k = 0u; k < TOP_K; k++) { total += weight_of(chosen[k]); }
    }
    let expert = chosen[thread];
    let pair = row * ROUTES_STRIDE + 2u * thread;
    routes[pair] = expert;
    routes[pair + 1u] = bitcast<u32>(weight_of(expert) * SCALE / total);
    atomicAdd(&counts[expert], 1u);
}
