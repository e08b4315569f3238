// Puts each sequence's last input rows into its slot's ring.

@group(0) @binding(2) var<storage> x: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let column = id.x;
    let age = id.y;
    let sequence = sequence_at(id.z);
    let end = sequence.position + sequence.rows;
    if column >= STRIDE || age >= end { return; }
    let position = end - 1u - age;
    var value = slots[ring_row(sequence.source, position) + column];
    if age < sequence.rows { value = x[(sequence.first_row + sequence.rows - 1u - age) * STRIDE + column]; }
    slots[ring_row(sequence.slot, position) + column] = value;
}
