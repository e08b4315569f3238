// The router's choice. An expert's rank is how many beat it, and a tie goes to the lower number.
// Logits are compared as integers, so that even NaNs give TOP_K different experts.
// Constants: EXPERTS, TOP_K, LOGITS_STRIDE, ROUTES_STRIDE, NORMALISE.

@group(0) @binding(0) var<storage> logits: array<u32>;
@group(0) @binding(1) var<storage, read_write> routes: array<u32>;
@group(0) @binding(2) var<storage, read_write> counts: array<atomic<u32>>;

var<workgroup> chosen: array<u32, TOP_K>;

fn ordered(bits: u32) -> u32 { return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u); }

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = id.x * LOGITS_STRIDE;
    for (var expert = thread; expert < EXPERTS; expert += 256u) {
        let own = ordered(logits[row + expert]);
        var rank = 0u;
        for (var other = 0u; other < EXPERTS && rank < TOP_K; other++) {
            let theirs = ordered(logits[row + other]);
            rank += u32(theirs > own || (theirs == own && other < expert));
        }
        if rank < TOP_K { chosen[rank] = expert; }
    }
    workgroupBarrier();
    if thread >= TOP_K { return; }
    let peak = bitcast<f32>(logits[row + chosen[0]]);
    var total = 0.0;
    for (var i = 0u; i < select(EXPERTS, TOP_K, NORMALISE); i++) {
        total += exp(bitcast<f32>(logits[row + select(i, chosen[i % TOP_K], NORMALISE)]) - peak);
    }
    let expert = chosen[thread];
    routes[id.x * ROUTES_STRIDE + 2u * thread] = expert;
    routes[id.x * ROUTES_STRIDE + 2u * thread + 1u] = bitcast<u32>(exp(bitcast<f32>(logits[row + expert]) - peak) / total);
    atomicAdd(&counts[expert], 1u);
}
