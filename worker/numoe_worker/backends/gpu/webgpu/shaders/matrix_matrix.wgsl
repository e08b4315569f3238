// For many slots. A workgroup takes 32 slots by 64 columns, and decodes each weight once for all of those slots.
// A thread sums 8 slots by 4 columns. Constants: IS_ROUTED, COUNT_AT, TILES_AT.

@group(0) @binding(5) var<storage> step: array<u32>;
@group(0) @binding(6) var<storage> order: array<u32>; // see group.wgsl

// 16 inputs at a time, as [four inputs][column or slot].
var<workgroup> some_weights: array<array<vec4f, 64>, 4>;
var<workgroup> some_inputs: array<array<vec4f, 32>, 4>;

fn slot_at(index: u32) -> u32 {
    if IS_ROUTED { return order[index]; }
    return index;
}

fn four_slots(quad: u32, first: u32) -> mat4x4f {
    return mat4x4f(some_inputs[quad][first], some_inputs[quad][first + 1u], some_inputs[quad][first + 2u],
                   some_inputs[quad][first + 3u]);
}

fn put_four(matrix: u32, index: u32, end: u32, column: u32, values: vec4f) {
    if index >= end { return; }
    let slot = slot_at(index);
    put(matrix, slot, column, values.x);
    put(matrix, slot, column + 16u, values.y);
    put(matrix, slot, column + 32u, values.z);
    put(matrix, slot, column + 48u, values.w);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var matrix = 0u;
    var first = id.y * 32u;
    var end = min(first + 32u, step[COUNT_AT]);
    if IS_ROUTED {
        let tile = TILES_AT + 1u + 3u * id.y;
        matrix = order[tile] - FIRST;
        if id.y >= order[TILES_AT] || matrix >= ROOM { return; }
        first = order[tile + 1u];
        end = order[tile + 2u];
    }
    let own_column = column_at(matrix, id.x * 64u + thread);
    let own_slot = slot_at(min(first + thread % 32u, end - 1u));
    let lane = thread % 16u;
    let band = thread / 16u * 8u;
    var early = mat4x4f();
    var late = mat4x4f();
    for (var group = 0u; group < GROUPS; group++) {
        let decoded = decode(own_column, group);
        some_weights[0][thread] = decoded[0];
        some_weights[1][thread] = decoded[1];
        some_weights[2][thread] = decoded[2];
        some_weights[3][thread] = decoded[3];
        if thread < 32u {
            let values = inputs(own_slot, id.x * 64u, group);
            some_inputs[0][thread] = values[0];
            some_inputs[1][thread] = values[1];
            some_inputs[2][thread] = values[2];
            some_inputs[3][thread] = values[3];
        }
        workgroupBarrier();
        if first + band < end {
            for (var quad = 0u; quad < 4u; quad++) {
                let columns = transpose(mat4x4f(some_weights[quad][lane], some_weights[quad][lane + 16u],
                                                some_weights[quad][lane + 32u], some_weights[quad][lane + 48u]));
                early += columns * four_slots(quad, band);
                late += columns * four_slots(quad, band + 4u);
            }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < 4u; i++) {
        put_four(matrix, first + band + i, end, id.x * 64u + lane, early[i]);
        put_four(matrix, first + band + 4u + i, end, id.x * 64u + lane, late[i]);
    }
}
