// Rotates the keys, and caches them and the values. A thread takes two of each. Constants: FIRST_HEAD, STRIDE.

@group(0) @binding(3) var<storage> values: array<f32>;
@group(0) @binding(4) var<storage, read_write> cached_keys: array<u32>;
@group(0) @binding(5) var<storage, read_write> cached_values: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let head = 2u * id.x / PADDED;
    let i = 2u * id.x % PADDED;
    if head >= HEADS || i >= SIZE { return; }
    let position = position_of(id.y);
    let first = id.y * STRIDE + (FIRST_HEAD + head) * SIZE;
    let at = (cached_at(id.y, position, head) + i) / 2u;
    cached_keys[at] = pack2x16float(vec2f(rotated(first, i, position), rotated(first, i + 1u, position)));
    cached_values[at] = pack2x16float(vec2f(values[first + i], values[first + i + 1u]));
}
