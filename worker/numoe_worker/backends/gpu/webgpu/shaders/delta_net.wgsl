// What the shaders of a gated delta-net share. `Recur` in gpu/ops.py has the constants and the layout of a slot.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage, read_write> slots: array<f32>;

struct Sequence {
    first_row: u32,
    rows: u32,
    position: u32,
    source: u32,  // The slot that the state is read from.
    slot: u32,    // The slot that it is written to.
    settled: u32, // How many tokens the state has taken in when it is read.
    settles: u32, // How many it may have taken in when it is written.
}

fn sequence_at(index: u32) -> Sequence {
    let first = POSITIONS_AT + 2u * step[ROWS_AT] + SEQUENCE_INTS * index;
    return Sequence(step[first], step[first + 1u], step[first + 2u], step[first + 3u], step[first + 4u],
                    step[first + 5u], step[first + 6u]);
}

fn ring_row(slot: u32, position: u32) -> u32 {
    return slot * SLOT_FLOATS + VALUE_HEADS * HEAD_SIZE * HEAD_SIZE + position % RING_ROWS * STRIDE;
}

// The convolved tokens are the step's rows, and then, for each sequence, a ring's worth of the tokens before its rows.
fn token_index(sequence_index: u32, sequence: Sequence, position: u32) -> u32 {
    let among_rows = sequence.first_row + position - sequence.position;
    let among_earlier = step[ROWS_AT] + sequence_index * RING_ROWS + position % RING_ROWS;
    return select(among_earlier, among_rows, position >= sequence.position);
}
