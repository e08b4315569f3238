// The delta rule. A workgroup takes 32 columns of one head's state through all of a sequence's tokens. A thread keeps a
// slice of 16 values of one column, so that no loop lies within the loop over the tokens: drivers end long loops.

@group(0) @binding(2) var<storage> tokens: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

const THREADS = HEAD_SIZE * 2u;

// Each slice's share of a dot product. The first 32 lines are the columns times the key, and the others the query.
var<workgroup> slice_sums: array<array<f32, 8>, 64>;

fn load_16(offset: u32) -> mat4x4f {
    let first = offset / 4u;
    return mat4x4f(tokens[first], tokens[first + 1u], tokens[first + 2u], tokens[first + 3u]);
}

fn load_1(offset: u32) -> f32 { return tokens[offset / 4u][offset % 4u]; }

fn dot16(left: mat4x4f, right: mat4x4f) -> f32 {
    return dot(left[0], right[0]) + dot(left[1], right[1]) + dot(left[2], right[2]) + dot(left[3], right[3]);
}

fn slice_sum(line: u32, slice: u32) -> f32 { return select(0.0, slice_sums[line][slice], slice < HEAD_SIZE / 16u); }

fn line_sum(line: u32) -> f32 {
    return slice_sum(line, 0u) + slice_sum(line, 1u) + slice_sum(line, 2u) + slice_sum(line, 3u) +
           slice_sum(line, 4u) + slice_sum(line, 5u) + slice_sum(line, 6u) + slice_sum(line, 7u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let sequence = sequence_at(id.y);
    let column = thread % 32u;
    let slice = thread / 32u;
    let value_column = id.x * 32u + column;
    let head = value_column / HEAD_SIZE;
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, IS_TILED);
    let query_column = key_head * HEAD_SIZE + slice * 16u;
    let in_slot = (head * HEAD_SIZE + slice * 16u) * HEAD_SIZE + value_column % HEAD_SIZE;

    var state = mat4x4f();
    if sequence.settled > 0u { // A new sequence starts from zeros, whatever its slot holds.
        for (var i = 0u; i < 16u; i++) {
            state[i / 4u][i % 4u] = slots[sequence.source * SLOT_FLOATS + in_slot + i * HEAD_SIZE];
        }
    }

    var settled_state = state;
    for (var position = sequence.settled; position < sequence.position + sequence.rows; position++) {
        let token = token_index(id.y, sequence, position) * STRIDE;
        let key = load_16(token + KEY_HEADS * HEAD_SIZE + query_column);
        let decay = load_1(token + CONVOLVED + head);
        state *= decay;
        slice_sums[column][slice] = dot16(state, key);
        workgroupBarrier();

        let error = load_1(token + 2u * KEY_HEADS * HEAD_SIZE + value_column) - line_sum(column);
        let beta = load_1(token + CONVOLVED + VALUE_HEADS + head);
        state += key * (error * beta);
        slice_sums[32u + column][slice] = dot16(state, load_16(token + query_column));
        workgroupBarrier();

        if slice == 0u && position >= sequence.position {
            let row = sequence.first_row + position - sequence.position;
            out[row * VALUE_HEADS * HEAD_SIZE + value_column] = line_sum(32u + column);
        }
        if position < sequence.settles { settled_state = state; }
    }

    for (var i = 0u; i < 16u; i++) {
        slots[sequence.slot * SLOT_FLOATS + in_slot + i * HEAD_SIZE] = settled_state[i / 4u][i % 4u];
    }
}
