// Adds up each row's weighted results from the experts that are here, in the router's order.
// `ExpertProducts` in gpu/products.py has the constants.

@group(0) @binding(0) var<storage> results: array<f32>;
@group(0) @binding(1) var<storage> routes: array<u32>;
@group(0) @binding(2) var<storage> places: array<i32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;
@group(0) @binding(4) var<storage, read_write> counters: array<atomic<u32>>;
@group(0) @binding(5) var<storage> step: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let column = id.x;
    let row = id.y;
    if column >= WIDTH { return; }
    var sum = 0.0;
    var assignments = 0u;
    for (var k = 0u; k < TOP_K; k++) {
        let pair = row * ROUTES_STRIDE + 2u * k;
        if places[routes[pair]] >= 0 {
            sum += bitcast<f32>(routes[pair + 1u]) * results[(row * TOP_K + k) * STRIDE + column];
            assignments++;
        }
    }
    out[row * STRIDE + column] = sum;
    if column == 0u {
        atomicAdd(&counters[0], assignments);
        // Each unsorted assignment reads its expert's weights. For sorted ones, sort_by_expert.wgsl counts the reads.
        if step[COUNT_AT] * TOP_K <= MAX_UNSORTED { atomicAdd(&counters[1], assignments); }
    }
}
