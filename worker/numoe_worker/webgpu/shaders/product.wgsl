// What both products share. A slot is a row of the output: a row of the step, or one row's visit to one expert.
// Constants: COLUMNS, COLUMN_BYTES, FIRST and ROOM (see Slab), X_STRIDE, OUT_STRIDE, VISITS_PER_X, IS_GATED.

@group(0) @binding(0) var<storage> weights: array<u32>;
@group(0) @binding(1) var<storage> x: array<mat4x4f>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

const GROUPS = (DEPTH + 15u) / 16u;

fn inputs(slot: u32, group: u32) -> mat4x4f { return x[slot / VISITS_PER_X * (X_STRIDE / 16u) + group]; }

// Past the last column it is the last again, so that every thread has something to read.
fn column_at(matrix: u32, column: u32) -> u32 { return (matrix * COLUMNS + min(column, COLUMNS - 1u)) * COLUMN_BYTES; }

// With IS_GATED the output holds the gate's result, and this is SwiGLU.
fn put(slot: u32, column: u32, value: f32) {
    if column >= COLUMNS { return; }
    let at = slot * OUT_STRIDE + select(FIRST, 0u, IS_ROUTED) + column;
    if IS_GATED {
        let gate = out[at];
        out[at] = gate / (1.0 + exp(min(-gate, 80.0))) * value;
    } else {
        out[at] = value;
    }
}
