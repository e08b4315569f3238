// The product for a few rows. A workgroup takes 16 columns of one row, and 16 threads walk along each four columns.

@group(0) @binding(5) var<storage> routes: array<u32>;
@group(0) @binding(6) var<storage> places: array<u32>;

var<workgroup> thread_sums: array<vec4f, 64>;

fn dot16(left: mat4x4f, right: mat4x4f) -> f32 {
    let sums = left[0] * right[0] + left[1] * right[1] + left[2] * right[2] + left[3] * right[3];
    return sums.x + sums.y + sums.z + sums.w;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_column = id.x * 16u;
    let row = id.y;
    var matrix = 0u;
    if IS_ROUTED {
        let expert = routes[row / TOP_K * ROUTES_STRIDE + row % TOP_K * 2u];
        matrix = places[expert] - FIRST; // A place before this slab wraps around, to past CAPACITY.
        if matrix >= CAPACITY { return; }
    }

    let column = first_column + thread / 16u * 4u;
    var sums = vec4f(0.0);
    for (var group = thread % 16u; group < GROUPS; group += 16u) {
        let values = load_inputs(row, column, group);
        sums += vec4f(dot16(decode(column_offset(matrix, column), group), values),
                      dot16(decode(column_offset(matrix, column + 1u), group), values),
                      dot16(decode(column_offset(matrix, column + 2u), group), values),
                      dot16(decode(column_offset(matrix, column + 3u), group), values));
    }
    thread_sums[thread] = sums;
    workgroupBarrier();

    if thread < 16u {
        var sum = 0.0;
        for (var i = 0u; i < 16u; i++) { sum += thread_sums[thread / 4u * 16u + i][thread % 4u]; }
        store_result(matrix, row, first_column + thread, sum);
    }
}
