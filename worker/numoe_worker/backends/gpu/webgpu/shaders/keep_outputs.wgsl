// Gathers the rows that need logits. A row has QUADS vectors of four values.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> x: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> out: array<vec4u>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= QUADS { return; }
    let row = step[OUTPUT_ROWS_AT + id.y];
    out[id.y * QUADS + id.x] = x[row * QUADS + id.x];
}
