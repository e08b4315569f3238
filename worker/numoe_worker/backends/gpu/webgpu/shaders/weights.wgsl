// What is particular to each weight type: how a group of 16 weights comes out of the file's layout.
// Offsets are in bytes. Each type's name is a constant, and TYPE is one of them. IS_ALIGNED says that every
// quantisation block, or every column of floats, starts on a word.

fn word_at(offset: u32) -> u32 {
    let index = offset / 4u;
    if IS_ALIGNED { return weights[index]; }
    // A shift by 32 would do nothing, so the next word is shifted in two steps.
    let shift = offset % 4u * 8u;
    return (weights[index] >> shift) | (weights[index + 1u] << (31u - shift) << 1u);
}

fn four_words_at(offset: u32) -> vec4u {
    let index = offset / 4u;
    let words = vec4u(weights[index], weights[index + 1u], weights[index + 2u], weights[index + 3u]);
    if IS_ALIGNED { return words; }
    let shift = vec4u(offset % 4u * 8u);
    return (words >> shift) | (vec4u(words.yzw, weights[index + 4u]) << (31u - shift) << vec4u(1u));
}

// Returns `count` bits of a byte, from bit `first` on.
fn bits_at(offset: u32, first: u32, count: u32) -> u32 {
    return (weights[offset / 4u] >> (offset % 4u * 8u + first)) & ((1u << count) - 1u);
}

fn half_at(offset: u32) -> f32 { return unpack2x16float(weights[offset / 4u] >> (offset % 4u * 8u)).x; }

// Returns `count` bits of each of 16 bytes, moved from bit `first` to bit `to`.
fn bit_plane(offset: u32, first: u32, count: u32, to: u32) -> vec4u {
    let mask = vec4u(0x01010101u * ((1u << count) - 1u));
    return ((four_words_at(offset) >> vec4u(first)) & mask) << vec4u(to);
}

// Takes 16 bits, of which bit i is the fifth bit of weight i. The product spreads four bits over four bytes.
fn fifth_bits(bits: u32) -> vec4u {
    let nibbles = (vec4u(bits) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u);
    return (nibbles * 0x02040810u) & vec4u(0x10101010u);
}

fn scaled_quad(word: u32, scale: f32, minimum: f32) -> vec4f {
    let codes = (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
    return vec4f(codes) * scale + minimum;
}

// Returns scale * code + minimum, for 16 codes of a byte each.
fn scaled(codes: vec4u, scale: f32, minimum: f32) -> mat4x4f {
    return mat4x4f(scaled_quad(codes.x, scale, minimum), scaled_quad(codes.y, scale, minimum),
                   scaled_quad(codes.z, scale, minimum), scaled_quad(codes.w, scale, minimum));
}

fn centred(codes: vec4u, scale: f32, centre: f32) -> mat4x4f { return scaled(codes, scale, -centre * scale); }

// Replaces each byte of `indices` by that one of the 16 bytes of `levels`.
fn look_up(levels: vec4u, indices: vec4u) -> vec4u {
    var codes = vec4u(0u);
    for (var shift = 0u; shift < 32u; shift += 8u) {
        let index = (indices >> vec4u(shift)) & vec4u(15u);
        let is_odd_word = (index & vec4u(4u)) != vec4u(0u);
        let low_word = select(vec4u(levels.x), vec4u(levels.y), is_odd_word);
        let high_word = select(vec4u(levels.z), vec4u(levels.w), is_odd_word);
        let word = select(low_word, high_word, index >= vec4u(8u));
        codes |= ((word >> (index % 4u * 8u)) & vec4u(255u)) << vec4u(shift);
    }
    return codes;
}

const IQ4_LEVELS = vec4u(0x3F2D1801u, 0x766A5D4Fu, 0xA6998D81u, 0xF1D9C5B5u); // Each level plus 128.
const FP4_LEVELS = vec4u(0x0F0E0D0Cu, 0x18141210u, 0x090A0B0Cu, 0x00040608u); // Each level doubled, plus 12.

// Q4_K and Q5_K pack eight 6-bit scales and minimums into 12 bytes. `which` is 0 for a scale, and 1 for a minimum.
fn six_bits(block: u32, sub_block: u32, which: u32) -> f32 {
    let offset = block + 4u + 4u * which + sub_block % 4u;
    let in_first_half = bits_at(offset, 0u, 6u);
    let in_second_half = bits_at(block + 12u + sub_block % 4u, 4u * which, 4u) | (bits_at(offset, 6u, 2u) << 4u);
    return f32(select(in_second_half, in_first_half, sub_block < 4u));
}

fn two_floats(word: u32) -> vec2f {
    if TYPE == F16 { return unpack2x16float(word); }
    return bitcast<vec2f>(vec2u(word << 16u, word & 0xFFFF0000u)); // BF16 is the top half of a float32.
}

// Past DEPTH, the weights are zero.
fn four_floats(column: u32, first: u32) -> vec4f {
    let offset = column + first * BLOCK_BYTES;
    var values = vec4f(two_floats(word_at(offset)), two_floats(word_at(offset + 4u)));
    if TYPE == F32 { values = bitcast<vec4f>(four_words_at(offset)); }
    if DEPTH % 16u == 0u { return values; }
    return select(vec4f(0.0), values, first + vec4u(0u, 1u, 2u, 3u) < vec4u(DEPTH));
}

// Returns a group of the column that starts at byte `column`, with four weights in each vector.
fn decode(column: u32, group_in_column: u32) -> mat4x4f {
    if BLOCK_WEIGHTS == 1u {
        let first = 16u * group_in_column;
        return mat4x4f(four_floats(column, first), four_floats(column, first + 4u), four_floats(column, first + 8u),
                       four_floats(column, first + 12u));
    }
    let groups_per_block = max(1u, BLOCK_WEIGHTS / 16u);
    let block = column + group_in_column / groups_per_block * BLOCK_BYTES;
    let group = group_in_column % groups_per_block;
    if IS_CODED { return decode_coded(block, group); }

    let sub_block = group / 2u;   // A sub-block is 32 weights.
    let side = group % 2u * 16u;  // The group's first byte, where 32 bytes hold one weight each.
    let nibble = group % 2u * 4u; // The group's first bit, where 16 bytes hold two weights each.
    switch TYPE {
        case Q4_0: { return centred(bit_plane(block + 2u, nibble, 4u, 0u), half_at(block), 8.0); }
        case Q4_1: { return scaled(bit_plane(block + 4u, nibble, 4u, 0u), half_at(block), half_at(block + 2u)); }
        case Q5_0: {
            let codes = bit_plane(block + 6u, nibble, 4u, 0u) | fifth_bits(word_at(block + 2u) >> side);
            return centred(codes, half_at(block), 16.0);
        }
        case Q5_1: {
            let codes = bit_plane(block + 8u, nibble, 4u, 0u) | fifth_bits(word_at(block + 4u) >> side);
            return scaled(codes, half_at(block), half_at(block + 2u));
        }
        case Q8_0: { return centred(four_words_at(block + 2u + side) ^ vec4u(0x80808080u), half_at(block), 128.0); }
        case Q2_K: {
            let codes = bit_plane(block + 16u + sub_block / 4u * 32u + side, sub_block % 4u * 2u, 2u, 0u);
            let scale = half_at(block + 80u) * f32(bits_at(block + group, 0u, 4u));
            let minimum = -half_at(block + 82u) * f32(bits_at(block + group, 4u, 4u));
            return scaled(codes, scale, minimum);
        }
        case Q3_K: {
            let low = bit_plane(block + 32u + sub_block / 4u * 32u + side, sub_block % 4u * 2u, 2u, 0u);
            let high = bit_plane(block + side, sub_block, 1u, 2u);
            let sub_scale = bits_at(block + 96u + group % 8u, group / 8u * 4u, 4u) |
                            (bits_at(block + 104u + group % 4u, group / 4u * 2u, 2u) << 4u);
            return centred(low | high, half_at(block + 108u) * (f32(sub_scale) - 32.0), 4.0);
        }
        case Q4_K, Q5_K: {
            let nibbles = block + BLOCK_BYTES - 128u;
            var codes = bit_plane(nibbles + sub_block / 2u * 32u + side, sub_block % 2u * 4u, 4u, 0u);
            if TYPE == Q5_K { codes |= bit_plane(block + 16u + side, sub_block, 1u, 4u); }
            let scale = half_at(block) * six_bits(block, sub_block, 0u);
            let minimum = -half_at(block + 2u) * six_bits(block, sub_block, 1u);
            return scaled(codes, scale, minimum);
        }
        case Q6_K: {
            let nibbles = block + sub_block / 4u * 64u + sub_block % 2u * 32u + side;
            let low = bit_plane(nibbles, sub_block / 2u % 2u * 4u, 4u, 0u);
            let high = bit_plane(block + 128u + sub_block / 4u * 32u + side, sub_block % 4u * 2u, 2u, 4u);
            let sub_scale = f32(bits_at(block + 192u + group, 0u, 8u) ^ 128u) - 128.0; // It is a signed byte.
            return centred(low | high, half_at(block + 208u) * sub_scale, 32.0);
        }
        case IQ4_NL: {
            let codes = look_up(IQ4_LEVELS, bit_plane(block + 2u, nibble, 4u, 0u));
            return centred(codes, half_at(block), 128.0);
        }
        case IQ4_XS: {
            let codes = look_up(IQ4_LEVELS, bit_plane(block + 8u + 16u * sub_block, nibble, 4u, 0u));
            let sub_scale = bits_at(block + 4u + sub_block / 2u, sub_block % 2u * 4u, 4u) |
                            (bits_at(block + 2u + sub_block / 4u, sub_block % 4u * 2u, 2u) << 4u);
            return centred(codes, half_at(block) * (f32(sub_scale) - 32.0), 128.0);
        }
        case FP4_H: {
            let codes = look_up(FP4_LEVELS, bit_plane(block + 4u, nibble, 4u, 0u));
            return centred(codes, half_at(block + 2u * group), 12.0);
        }
        case Q2_H: {
            let words = vec2u(word_at(block + 2u), word_at(block + 6u)) >> vec2u(nibble);
            return centred(vec4u(words, words >> vec2u(2u)) & vec4u(0x03030303u), half_at(block), 1.0);
        }
        default: { // MXFP4, whose scale is a bare exponent.
            let codes = look_up(FP4_LEVELS, bit_plane(block + 1u, nibble, 4u, 0u));
            let scale = bitcast<f32>(bits_at(block, 0u, 8u) << 23u) * 0.5;
            return centred(codes, scale, 12.0);
        }
    }
}
