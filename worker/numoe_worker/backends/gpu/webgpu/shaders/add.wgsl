// Adds SCALE * addend to x. A row has QUADS vectors of four values.

@group(0) @binding(0) var<storage> addend: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> x: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let offset = id.y * QUADS + id.x;
    if id.x < QUADS { x[offset] += SCALE * addend[offset]; }
}
