// Puts each segment's last inputs into its slot's ring.

@group(0) @binding(2) var<storage> x: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let own = segment_at(id.z);
    if id.x >= STRIDE || id.y >= own.position + own.rows { return; }
    let position = own.position + own.rows - 1u - id.y;
    var value = slots[in_ring(own.source, position) + id.x];
    if id.y < own.rows { value = x[(own.first_row + own.rows - 1u - id.y) * STRIDE + id.x]; }
    slots[in_ring(own.slot, position) + id.x] = value;
}
