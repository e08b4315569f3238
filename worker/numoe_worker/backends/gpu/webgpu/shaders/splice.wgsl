// Copies SIZE values of each of a row's RUNS runs. Constants: the STRIDE, RUN and AT of X and of OUT.

@group(0) @binding(0) var<storage> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let run = id.x / SIZE;
    let i = id.x % SIZE;
    if run < RUNS { out[id.y * OUT_STRIDE + run * OUT_RUN + OUT_AT + i] = x[id.y * X_STRIDE + run * X_RUN + X_AT + i]; }
}
