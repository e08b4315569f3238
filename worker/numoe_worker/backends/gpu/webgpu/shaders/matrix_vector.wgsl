// For a few slots. A workgroup takes 16 columns of one slot: 16 threads walk along each four of them.
// Constants: IS_ROUTED, TOP_K, ROUTES_STRIDE.

@group(0) @binding(5) var<storage> routes: array<u32>;
@group(0) @binding(6) var<storage> places: array<u32>;

var<workgroup> partial: array<vec4f, 64>;

fn dot16(a: mat4x4f, b: mat4x4f) -> f32 {
    let sums = a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    return sums.x + sums.y + sums.z + sums.w;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let slot = id.y;
    var matrix = 0u;
    if IS_ROUTED {
        matrix = places[routes[slot / TOP_K * ROUTES_STRIDE + slot % TOP_K * 2u]] - FIRST;
        if matrix >= ROOM { return; }
    }
    let first = id.x * 16u + thread / 16u * 4u;
    var sums = vec4f(0.0);
    for (var group = thread % 16u; group < GROUPS; group += 16u) {
        let values = inputs(slot, first, group);
        sums += vec4f(dot16(decode(column_at(matrix, first), group), values),
                      dot16(decode(column_at(matrix, first + 1u), group), values),
                      dot16(decode(column_at(matrix, first + 2u), group), values),
                      dot16(decode(column_at(matrix, first + 3u), group), values));
    }
    partial[thread] = sums;
    workgroupBarrier();
    if thread < 16u {
        var sum = 0.0;
        for (var i = 0u; i < 16u; i++) { sum += partial[thread / 4u * 16u + i][thread % 4u]; }
        put(matrix, slot, id.x * 16u + thread, sum);
    }
}
