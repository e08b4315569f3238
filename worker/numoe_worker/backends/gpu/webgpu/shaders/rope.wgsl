// Rope, and where a token lies in the KV cache. gpu/ops.py has the constants in `Attend`, and the layout in `Cache`.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> turns: array<u32>;
@group(0) @binding(2) var<storage> unrotated: array<f32>;

// The sizes of a quantisation block of 32 values, which tell the cache's types apart.
const F16_BYTES = 64u;
const Q8_BYTES = 36u;

fn position_of(row: u32) -> u32 { return step[POSITIONS_AT + 2u * row]; }

// Returns one field of the row's place. In a step without places, each is the row's position.
fn place_of(row: u32, field: u32) -> u32 {
    let places = step[PLACES_AT];
    if places == 0u { return position_of(row); }
    return step[places + PLACE_INTS * row + field];
}

// Returns the index in the cache of the first quantisation block of a head, at a position of the row's sequence.
fn first_block_of(row: u32, position: u32, head: u32) -> u32 {
    let page_table = step[POSITIONS_AT + 2u * row + 1u] + select(0u, step[WINDOW_TABLES_AT], HAS_WINDOW);
    let page = step[page_table + position / 32u];
    return ((page * 32u + position % 32u) * KV_HEADS + head) * (PADDED_SIZE / 32u);
}

// Returns one dimension of the head that starts at `head`, after rope. In the padding, it returns 0.
fn rotated(head: u32, dim: u32, row: u32) -> f32 {
    if dim >= HEAD_SIZE { return 0.0; }
    let rope_dim = dim - ROPE_AT; // A dimension before ROPE_AT wraps around, to past ROPE_SIZE.
    if rope_dim >= ROPE_SIZE { return unrotated[head + dim]; }
    let pair = select(rope_dim % max(1u, ROPE_SIZE / 2u), rope_dim / 2u, IS_ADJACENT);
    let partner = select((rope_dim + ROPE_SIZE / 2u) % max(1u, ROPE_SIZE), rope_dim ^ 1u, IS_ADJACENT);
    var position = position_of(row);
    if HAS_AXES { position = place_of(row, turns[ROPE_SIZE / 2u + pair]); }
    // Whole turns overflow out of the integer product. That matters, because a GPU's sine is accurate only near 0.
    let angle = f32(bitcast<i32>(position * turns[pair])) * (6.283185307179586 / 4294967296.0);
    let sine = select(sin(angle), -sin(angle), rope_dim < partner);
    return MAGNITUDE * (unrotated[head + dim] * cos(angle) + unrotated[head + ROPE_AT + partner] * sine);
}
