// The delta rule. A workgroup takes 32 columns of one head's state through all of a segment's tokens. A thread keeps
// 16 values of one column, so that no loop lies within the one over the tokens: drivers end long loops.

@group(0) @binding(2) var<storage> tokens: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

const THREADS = SIZE * 2u;

var<workgroup> partial: array<array<f32, 8>, 64>; // for each column what the key recalls, and then what the query gets

fn sixteen(at: u32) -> mat4x4f { return mat4x4f(tokens[at / 4u], tokens[at / 4u + 1u], tokens[at / 4u + 2u], tokens[at / 4u + 3u]); }
fn one(at: u32) -> f32 { return tokens[at / 4u][at % 4u]; }
fn dot16(a: mat4x4f, b: mat4x4f) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]) + dot(a[2], b[2]) + dot(a[3], b[3]); }
fn part_of(row: u32, part: u32) -> f32 { return select(0.0, partial[row][part], part < SIZE / 16u); }

fn sum_of(row: u32) -> f32 {
    return part_of(row, 0u) + part_of(row, 1u) + part_of(row, 2u) + part_of(row, 3u) + part_of(row, 4u) +
           part_of(row, 5u) + part_of(row, 6u) + part_of(row, 7u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let own = segment_at(id.y);
    let column = thread % 32u;
    let part = thread / 32u;
    let value = id.x * 32u + column;
    let head = value / SIZE;
    let query = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, IS_TILED) * SIZE + part * 16u;
    let first = (head * SIZE + part * 16u) * SIZE + value % SIZE;
    var state = mat4x4f();
    for (var i = 0u; i < 16u && own.settled > 0u; i++) { state[i / 4u][i % 4u] = slots[own.source * SLOT + first + i * SIZE]; }

    var kept = state;
    for (var position = own.settled; position < own.position + own.rows; position++) {
        let token = token_at(id.y, own, position) * STRIDE;
        let key = sixteen(token + KEY_HEADS * SIZE + query);
        state *= one(token + CONVOLVED + head);
        partial[column][part] = dot16(state, key);
        workgroupBarrier();
        let recalled = sum_of(column);
        state += key * ((one(token + 2u * KEY_HEADS * SIZE + value) - recalled) * one(token + CONVOLVED + VALUE_HEADS + head));
        partial[32u + column][part] = dot16(state, sixteen(token + query));
        workgroupBarrier();
        if part == 0u && position >= own.position {
            out[(own.first_row + position - own.position) * VALUE_HEADS * SIZE + value] = sum_of(32u + column);
        }
        if position < own.settles { kept = state; }
    }
    for (var i = 0u; i < 16u; i++) { slots[own.slot * SLOT + first + i * SIZE] = kept[i / 4u][i % 4u]; }
}
