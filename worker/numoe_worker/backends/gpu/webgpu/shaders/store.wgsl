// Caches one block of keys, rotated, or of values, whose rope lies past their end. Constants: FIRST_HEAD, STRIDE, BYTES.

@group(0) @binding(3) var<storage, read_write> cached: array<u32>;

const BITS = select(4u, 8u, BYTES == Q8_BYTES); // of a code
const CENTRE = 1u << (BITS - 1u);

var<workgroup> block: array<f32, 32>;

@compute @workgroup_size(32)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = id.x / (PADDED / 32u);
    let index = id.x % (PADDED / 32u);
    block[thread] = rotated(id.y * STRIDE + (FIRST_HEAD + head) * SIZE, index * 32u + thread, position_of(id.y));
    workgroupBarrier();
    let at = (cached_at(id.y, position_of(id.y), head) + index) * (BYTES / 4u);
    if BYTES == HALF_BYTES {
        if thread < 16u { cached[at + thread] = pack2x16float(vec2f(block[2u * thread], block[2u * thread + 1u])); }
        return;
    }
    if thread >= BITS { return; }
    var peak = 0.0;
    for (var i = 0u; i < 32u; i++) { peak = select(block[i], peak, abs(block[i]) <= abs(peak)); }
    let scale = select(peak / -8.0, abs(peak) / 127.0, BITS == 8u);
    var word = 0u;
    for (var i = 0u; i < 32u / BITS; i++) {
        let steps = select(0.0, round(block[thread * 32u / BITS + i] / scale), scale != 0.0);
        word |= min(u32(steps + f32(CENTRE)), 2u * CENTRE - 1u) << (BITS * i);
    }
    cached[at + 1u + thread] = word;
    if thread == 0u { cached[at] = bitcast<u32>(scale); }
}
