// Copies SIZE values from each of a row's RUNS runs. `Splice` in gpu/ops.py has the constants.

@group(0) @binding(0) var<storage> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let run = id.x / SIZE;
    let in_run = id.x % SIZE;
    let row = id.y;
    if run >= RUNS { return; }
    out[row * OUT_STRIDE + run * OUT_RUN + OUT_AT + in_run] = x[row * X_STRIDE + run * X_RUN + X_AT + in_run];
}
