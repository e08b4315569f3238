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

// These are the numbers of `ActivationKind`, which has the formulas.
const SWIGLU = 0u;
const CLAMPED_SWIGLU = 1u;
const GEGLU = 2u;
const LIMITED_SILU = 4u;
const SQUARED_RELU = 5u;

fn times_sigmoid(value: f32, of_value: f32) -> f32 { return value / (1.0 + exp(min(-of_value, 80.0))); }

// Unlike `min`, this lets a NaN through.
fn limited(value: f32) -> f32 { return select(value, LIMIT, value > LIMIT); }

fn activated(gate: f32, up: f32) -> f32 {
    if ACTIVATION == SWIGLU { return times_sigmoid(gate, gate) * up; }
    if ACTIVATION == GEGLU { return times_sigmoid(gate, 1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up; }
    if ACTIVATION == SQUARED_RELU { return select(up * up, 0.0, up < 0.0); }
    let limited_up = -limited(-limited(up));
    if ACTIVATION == LIMITED_SILU { return limited(times_sigmoid(gate, gate)) * limited_up; }
    let shift = select(0.0, 1.0, ACTIVATION == CLAMPED_SWIGLU);
    return times_sigmoid(limited(gate), SLOPE * limited(gate)) * (limited_up + shift);
}

// With IS_GATED, the output holds the gate's result, and gets the activation of the two.
fn store_result(matrix: u32, row: u32, column: u32, sum: f32) {
    if column >= COLUMNS { return; }
    let offset = row * OUT_STRIDE + select(FIRST, 0u, IS_ROUTED) + column;
    var value = sum;
    if HAS_BIAS { value += bias[select(FIRST, (FIRST + matrix) * COLUMNS, IS_ROUTED) + column]; }
    if IS_GATED { value = activated(out[offset], value); }
    out[offset] = value;
}
