// x += SCALE * addend. Constants: QUADS in a row, SCALE.

@group(0) @binding(0) var<storage> addend: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> x: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < QUADS { x[id.y * QUADS + id.x] += SCALE * addend[id.y * QUADS + id.x]; }
}
