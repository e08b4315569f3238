// The product for many rows. A workgroup takes a tile of 32 rows by 64 columns, and decodes each weight once for all
// of those rows. A thread sums 8 rows by 4 columns.

@group(0) @binding(5) var<storage> step: array<u32>;
@group(0) @binding(6) var<storage> order: array<u32>; // sort_by_expert.wgsl writes it.

// One group of 16 inputs at a time, as [four inputs][column or row].
var<workgroup> tile_weights: array<array<vec4f, 64>, 4>;
var<workgroup> tile_inputs: array<array<vec4f, 32>, 4>;

fn row_at(index: u32) -> u32 {
    if IS_ROUTED { return order[index]; }
    return index;
}

fn four_rows(quad: u32, first: u32) -> mat4x4f {
    return mat4x4f(tile_inputs[quad][first], tile_inputs[quad][first + 1u], tile_inputs[quad][first + 2u],
                   tile_inputs[quad][first + 3u]);
}

// A thread's four columns are 16 apart.
fn store_four(matrix: u32, index: u32, end: u32, column: u32, values: vec4f) {
    if index >= end { return; }
    let row = row_at(index);
    store_result(matrix, row, column, values.x);
    store_result(matrix, row, column + 16u, values.y);
    store_result(matrix, row, column + 32u, values.z);
    store_result(matrix, row, column + 48u, values.w);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_column = id.x * 64u;
    let tile_index = id.y;
    var matrix = 0u;
    var start = tile_index * 32u;
    var end = min(start + 32u, step[COUNT_AT]);
    if IS_ROUTED {
        let tile = TILES_AT + 1u + 3u * tile_index;
        matrix = order[tile] - FIRST; // A place before this slab wraps around, to past CAPACITY.
        if tile_index >= order[TILES_AT] || matrix >= CAPACITY { return; }
        start = order[tile + 1u];
        end = order[tile + 2u];
    }

    let column_to_decode = column_offset(matrix, first_column + thread);
    let row_to_load = row_at(min(start + thread % 32u, end - 1u));
    let thread_column = thread % 16u;
    let thread_row = thread / 16u * 8u;
    var upper_sums = mat4x4f();
    var lower_sums = mat4x4f();
    for (var group = 0u; group < GROUPS; group++) {
        let decoded = decode(column_to_decode, group);
        tile_weights[0][thread] = decoded[0];
        tile_weights[1][thread] = decoded[1];
        tile_weights[2][thread] = decoded[2];
        tile_weights[3][thread] = decoded[3];
        if thread < 32u {
            let values = load_inputs(row_to_load, first_column, group);
            tile_inputs[0][thread] = values[0];
            tile_inputs[1][thread] = values[1];
            tile_inputs[2][thread] = values[2];
            tile_inputs[3][thread] = values[3];
        }
        workgroupBarrier();
        if start + thread_row < end {
            for (var quad = 0u; quad < 4u; quad++) {
                let columns = transpose(mat4x4f(
                    tile_weights[quad][thread_column], tile_weights[quad][thread_column + 16u],
                    tile_weights[quad][thread_column + 32u], tile_weights[quad][thread_column + 48u]));
                upper_sums += columns * four_rows(quad, thread_row);
                lower_sums += columns * four_rows(quad, thread_row + 4u);
            }
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < 4u; i++) {
        store_four(matrix, start + thread_row + i, end, first_column + thread_column, upper_sums[i]);
        store_four(matrix, start + thread_row + 4u + i, end, first_column + thread_column, lower_sums[i]);
    }
}
