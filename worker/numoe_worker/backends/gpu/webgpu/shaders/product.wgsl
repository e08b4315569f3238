// What both products share. A slot is a row of the output: a row of the step, or one row's visit to one expert.
// Constants: COLUMNS, COLUMN_BYTES, FIRST and ROOM (see Slab), X_STRIDE, OUT_STRIDE, VISITS_PER_X, RUN_COLUMNS,
// HAS_BIAS, IS_GATED, LIMIT and SLOPE (see Clamp; a limit of 0 is none).

@group(0) @binding(0) var<storage> weights: array<u32>;
@group(0) @binding(1) var<storage> x: array<mat4x4f>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<storage> bias: array<f32>;

const GROUPS = (DEPTH + 15u) / 16u;

fn inputs(slot: u32, column: u32, group: u32) -> mat4x4f {
    return x[slot / VISITS_PER_X * (X_STRIDE / 16u) + (FIRST + column) / RUN_COLUMNS * GROUPS + group];
}

// Past the last column it is the last again, so that every thread has something to read.
fn column_at(matrix: u32, column: u32) -> u32 { return (matrix * COLUMNS + min(column, COLUMNS - 1u)) * COLUMN_BYTES; }

// With IS_GATED the output holds the gate's result, and this is SwiGLU.
fn put(matrix: u32, slot: u32, column: u32, sum: f32) {
    if column >= COLUMNS { return; }
    let at = slot * OUT_STRIDE + select(FIRST, 0u, IS_ROUTED) + column;
    var value = sum;
    if HAS_BIAS { value += bias[select(FIRST, (FIRST + matrix) * COLUMNS, IS_ROUTED) + column]; }
    if IS_GATED {
        var gate = out[at];
        if LIMIT > 0.0 {
            gate = select(gate, LIMIT, gate > LIMIT);
            value = select(value, sign(value) * LIMIT, abs(value) > LIMIT) + 1.0;
        }
        value *= gate / (1.0 + exp(min(-SLOPE * gate, 80.0)));
    }
    out[at] = value;
}
