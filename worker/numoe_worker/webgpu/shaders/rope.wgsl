// Rope, and where a token lies in the KV cache. Constants: SIZE and PADDED of a head, IS_ADJACENT, HEADS, PLACES_AT.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> turns: array<u32>;
@group(0) @binding(2) var<storage> unrotated: array<f32>;

fn position_of(row: u32) -> u32 { return step[PLACES_AT + 2u * row]; }

// In halves.
fn cached_at(row: u32, position: u32, head: u32) -> u32 {
    let page = step[step[PLACES_AT + 2u * row + 1u] + position / 32u];
    return ((page * 32u + position % 32u) * HEADS + head) * PADDED;
}

// Value i of the head that starts at `first`, or 0 in the padding. Whole turns fall off the top of the integer
// product: a GPU's sine is accurate only near 0.
fn rotated(first: u32, i: u32, position: u32) -> f32 {
    if i >= SIZE { return 0.0; }
    let pair = select(i % (SIZE / 2u), i / 2u, IS_ADJACENT);
    let partner = select((i + SIZE / 2u) % SIZE, i ^ 1u, IS_ADJACENT);
    let angle = f32(bitcast<i32>(position * turns[pair])) * (6.283185307179586 / 4294967296.0);
    return unrotated[first + i] * cos(angle) + unrotated[first + partner] * select(sin(angle), -sin(angle), i < partner);
}
