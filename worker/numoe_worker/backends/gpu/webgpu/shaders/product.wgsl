// What matrix_vector.wgsl and matrix_matrix.wgsl share. gpu/products.py explains the rows and has the constants.

@group(0) @binding(0) var<storage> weights: array<u32>;
@group(0) @binding(1) var<storage> x: array<mat4x4f>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<storage> bias: array<f32>;

const GROUPS = (DEPTH + 15u) / 16u; // A group is 16 weights of a column, or 16 inputs.

fn load_inputs(row: u32, column: u32, group: u32) -> mat4x4f {
    let input_row = row / ROWS_PER_INPUT;
    let run = (FIRST + column) / RUN_COLUMNS;
    return x[input_row * (X_STRIDE / 16u) + run * GROUPS + group];
}

// Returns a column's first byte. Past the last column it is the last again, so that every thread has something to read.
fn column_offset(matrix: u32, column: u32) -> u32 {
    return (matrix * COLUMNS + min(column, COLUMNS - 1u)) * COLUMN_BYTES;
}

// With IS_GATED, the output holds the gate's result, and this is SwiGLU. A LIMIT of 0 means no clamp.
fn store_result(matrix: u32, row: u32, column: u32, sum: f32) {
    if column >= COLUMNS { return; }
    let offset = row * OUT_STRIDE + select(FIRST, 0u, IS_ROUTED) + column;
    var value = sum;
    if HAS_BIAS { value += bias[select(FIRST, (FIRST + matrix) * COLUMNS, IS_ROUTED) + column]; }
    if IS_GATED {
        var gate = out[offset];
        if LIMIT > 0.0 {
            gate = select(gate, LIMIT, gate > LIMIT);
            value = select(value, sign(value) * LIMIT, abs(value) > LIMIT) + 1.0;
        }
        value *= gate / (1.0 + exp(min(-SLOPE * gate, 80.0)));
    }
    out[offset] = value;
}
