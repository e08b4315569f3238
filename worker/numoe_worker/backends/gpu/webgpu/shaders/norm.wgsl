// RMS norm. A workgroup takes one run of SIZE values, in a row of STRIDE values.

@group(0) @binding(0) var<storage> x: array<f32>;
@group(0) @binding(1) var<storage> weight: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

var<workgroup> squares: array<f32, 64>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = id.y * STRIDE + id.x * SIZE;
    var sum = 0.0;
    for (var i = thread; i < SIZE; i += 64u) { sum += x[first + i] * x[first + i]; }
    squares[thread] = sum;
    workgroupBarrier();

    var total = 0.0;
    for (var i = 0u; i < 64u; i++) { total += squares[i]; }
    let factor = inverseSqrt(total / f32(SIZE) + EPSILON);
    for (var i = thread; i < SIZE; i += 64u) { out[first + i] = x[first + i] * factor * weight[id.x % WEIGHT_RUNS * SIZE + i]; }
}
