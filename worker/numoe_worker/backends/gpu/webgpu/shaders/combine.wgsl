// Adds up each row's visits to the experts that are here, in the router's order.
// Constants: WIDTH, STRIDE, TOP_K, ROUTES_STRIDE, COUNT_AT, SPARSE_SLOTS.

@group(0) @binding(0) var<storage> results: array<f32>;
@group(0) @binding(1) var<storage> routes: array<u32>;
@group(0) @binding(2) var<storage> places: array<i32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;
@group(0) @binding(4) var<storage, read_write> visits: array<atomic<u32>>;
@group(0) @binding(5) var<storage> step: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= WIDTH { return; }
    var sum = 0.0;
    var met = 0u;
    for (var k = 0u; k < TOP_K; k++) {
        let route = id.y * ROUTES_STRIDE + 2u * k;
        if places[routes[route]] >= 0 {
            sum += bitcast<f32>(routes[route + 1u]) * results[(id.y * TOP_K + k) * STRIDE + id.x];
            met++;
        }
    }
    out[id.y * STRIDE + id.x] = sum;
    if id.x == 0u {
        atomicAdd(&visits[0], met);
        if step[COUNT_AT] * TOP_K <= SPARSE_SLOTS { atomicAdd(&visits[1], met); } // or else group.wgsl counts
    }
}
