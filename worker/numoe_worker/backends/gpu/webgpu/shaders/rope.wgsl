// Rope, and where a token lies in the KV cache. Constants: SIZE and PADDED of a head, HEADS, PLACES_AT, and
// the rope's: ROPE_AT, ROPE_SIZE, IS_ADJACENT, MAGNITUDE.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> turns: array<u32>;
@group(0) @binding(2) var<storage> unrotated: array<f32>;

fn position_of(row: u32) -> u32 { return step[PLACES_AT + 2u * row]; }

const HALF_BYTES = 64u; // of a block of 32. Cache, in gpu/ops.py, has the others.
const Q8_BYTES = 36u;

// In blocks.
fn cached_at(row: u32, position: u32, head: u32) -> u32 {
    let page = step[step[PLACES_AT + 2u * row + 1u] + position / 32u];
    return ((page * 32u + position % 32u) * HEADS + head) * (PADDED / 32u);
}

// Value i of the head that starts at `first`, or 0 in the padding. Whole turns fall off the top of the integer
// product: a GPU's sine is accurate only near 0.
fn rotated(first: u32, i: u32, position: u32) -> f32 {
    if i >= SIZE { return 0.0; }
    let own = i - ROPE_AT;
    if own >= ROPE_SIZE { return unrotated[first + i]; }
    let pair = select(own % (ROPE_SIZE / 2u), own / 2u, IS_ADJACENT);
    let partner = select((own + ROPE_SIZE / 2u) % ROPE_SIZE, own ^ 1u, IS_ADJACENT);
    let angle = f32(bitcast<i32>(position * turns[pair])) * (6.283185307179586 / 4294967296.0);
    let sine = select(sin(angle), -sin(angle), own < partner);
    return MAGNITUDE * (unrotated[first + i] * cos(angle) + unrotated[first + ROPE_AT + partner] * sine);
}
