// x *= the sigmoid of `by`, or its SiLU. Constants: STRIDE, IS_SILU.

@group(0) @binding(0) var<storage> by: array<f32>;
@group(0) @binding(1) var<storage, read_write> x: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let at = id.y * STRIDE + id.x;
    if id.x < STRIDE { x[at] *= select(1.0, by[at], IS_SILU) / (1.0 + exp(min(-by[at], 80.0))); }
}
