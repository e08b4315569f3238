// Multiplies x by the sigmoid of `by`, or with IS_SILU by its SiLU. Each gate is for RUN values.

@group(0) @binding(0) var<storage> by: array<f32>;
@group(0) @binding(1) var<storage, read_write> x: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= WIDTH { return; }
    let gate = by[id.y * BY_STRIDE + id.x / RUN];
    x[id.y * STRIDE + id.x] *= select(1.0, gate, IS_SILU) / (1.0 + exp(min(-gate, 80.0)));
}
