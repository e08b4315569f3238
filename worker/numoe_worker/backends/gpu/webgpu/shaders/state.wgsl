// What the shaders of a gated delta-net share. Recur, in gpu/ops.py, has the constants and the layout of a slot.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage, read_write> slots: array<f32>;

struct Segment { first_row: u32, rows: u32, position: u32, source: u32, slot: u32, settled: u32, settles: u32 }

fn segment_at(index: u32) -> Segment {
    let at = PLACES_AT + 2u * step[0] + SEGMENT_INTS * index;
    return Segment(step[at], step[at + 1u], step[at + 2u], step[at + 3u], step[at + 4u], step[at + 5u], step[at + 6u]);
}

fn in_ring(slot: u32, position: u32) -> u32 { return slot * SLOT + VALUE_HEADS * SIZE * SIZE + position % RING * STRIDE; }

// Among the prepared tokens: the step's rows, and then for each segment a ring's worth of those before them.
fn token_at(index: u32, own: Segment, position: u32) -> u32 {
    return select(step[0] + index * RING + position % RING, own.first_row + position - own.position, position >= own.position);
}
