// A workgroup caches one quantisation block of keys or of values, which takes BYTES bytes. It follows rope.wgsl.

@group(0) @binding(3) var<storage, read_write> cached: array<u32>;

const CODE_BITS = select(4u, 8u, BYTES == Q8_BYTES);
const ZERO_CODE = 1u << (CODE_BITS - 1u);

var<workgroup> block: array<f32, 32>;

@compute @workgroup_size(32)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = id.x / (PADDED_SIZE / 32u);
    let block_index = id.x % (PADDED_SIZE / 32u);
    let row = id.y;
    let position = position_of(row);
    block[thread] = rotated(row * STRIDE + (FIRST_HEAD + head) * HEAD_SIZE, block_index * 32u + thread, row);
    workgroupBarrier();

    let start = (first_block_of(row, position, head) + block_index) * (BYTES / 4u);
    if BYTES == F16_BYTES {
        if thread < 16u { cached[start + thread] = pack2x16float(vec2f(block[2u * thread], block[2u * thread + 1u])); }
        return;
    }

    // The 32 codes fill CODE_BITS words, and a thread writes each word.
    if thread >= CODE_BITS { return; }
    var extreme = 0.0;
    for (var i = 0u; i < 32u; i++) { extreme = select(block[i], extreme, abs(block[i]) <= abs(extreme)); }
    let scale = select(extreme / -8.0, abs(extreme) / 127.0, CODE_BITS == 8u);
    var word = 0u;
    for (var i = 0u; i < 32u / CODE_BITS; i++) {
        let scaled = select(0.0, round(block[thread * 32u / CODE_BITS + i] / scale), scale != 0.0);
        let code = min(u32(scaled + f32(ZERO_CODE)), 2u * ZERO_CODE - 1u);
        word |= code << (CODE_BITS * i);
    }
    cached[start + 1u + thread] = word;
    if thread == 0u { cached[start] = bitcast<u32>(scale); }
}
