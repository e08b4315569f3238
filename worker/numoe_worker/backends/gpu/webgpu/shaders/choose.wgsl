// The router's choice. An expert's rank is how many beat it, and a tie goes to the lower number.
// Scores are compared as integers, so that even NaNs give TOP_K different experts. Choose, in gpu/ops.py, has the constants.

@group(0) @binding(0) var<storage> logits: array<f32>;
@group(0) @binding(1) var<storage, read_write> routes: array<u32>;
@group(0) @binding(2) var<storage, read_write> counts: array<atomic<u32>>;
@group(0) @binding(3) var<storage> preferences: array<f32>;

const MEMBERS = EXPERTS / GROUPS;

var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> worth: array<u32, GROUPS>;
var<workgroup> chosen: array<u32, TOP_K>;
var<private> row: u32;
var<private> peak: f32;
var<private> whole: f32;

fn ordered(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return max(1u, select(bits | 0x80000000u, ~bits, bits >= 0x80000000u));
}

fn weight_of(expert: u32) -> f32 {
    if IS_SIGMOID { return 1.0 / (1.0 + exp(min(-logits[row + expert], 80.0))); }
    return exp(logits[row + expert] - peak) / whole;
}

fn score_of(expert: u32) -> f32 {
    if HAS_PREFERENCES { return weight_of(expert) + preferences[expert]; }
    return select(logits[row + expert], weight_of(expert), IS_SIGMOID);
}

fn is_used(group: u32) -> bool {
    var rank = 0u;
    for (var other = 0u; other < GROUPS; other++) {
        rank += u32(worth[other] > worth[group] || (worth[other] == worth[group] && other < group));
    }
    return rank < USED_GROUPS;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    row = id.x * LOGITS_STRIDE;
    peak = logits[row];
    whole = 0.0;
    for (var expert = 0u; expert < EXPERTS && !IS_SIGMOID; expert++) { peak = max(peak, logits[row + expert]); }
    for (var expert = 0u; expert < EXPERTS && !IS_SIGMOID; expert++) { whole += exp(logits[row + expert] - peak); }
    if thread < GROUPS && GROUPS > 1u {
        var best = vec2f(-1e30);
        for (var expert = thread * MEMBERS; expert < (thread + 1u) * MEMBERS; expert++) {
            best = vec2f(max(best.x, score_of(expert)), max(best.y, min(best.x, score_of(expert))));
        }
        worth[thread] = ordered(best.x + select(0.0, best.y, IS_SIGMOID));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += 256u) {
        keys[expert] = select(0u, ordered(score_of(expert)), GROUPS == 1u || is_used(expert / MEMBERS));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += 256u) {
        var rank = 0u;
        for (var other = 0u; other < EXPERTS && rank < TOP_K; other++) {
            rank += u32(keys[other] > keys[expert] || (keys[other] == keys[expert] && other < expert));
        }
        if rank < TOP_K { chosen[rank] = expert; }
    }
    workgroupBarrier();
    if thread >= TOP_K { return; }
    var total = select(1.0, 1e-20, NORMALISE);
    for (var k = 0u; k < TOP_K && NORMALISE; k++) { total += weight_of(chosen[k]); }
    let expert = chosen[thread];
    routes[id.x * ROUTES_STRIDE + 2u * thread] = expert;
    routes[id.x * ROUTES_STRIDE + 2u * thread + 1u] = bitcast<u32>(weight_of(expert) * SCALE / total);
    atomicAdd(&counts[expert], 1u);
}
