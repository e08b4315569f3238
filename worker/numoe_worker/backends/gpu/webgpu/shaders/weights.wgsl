// What is particular to each weight type: how 16 weights come out of the file's layout. Offsets are in bytes.
// Constants: TYPE and a number for each type's name, BLOCK_WEIGHTS, BLOCK_BYTES, DEPTH, IS_ALIGNED.

fn word_at(at: u32) -> u32 {
    let shift = at % 4u * 8u;
    if IS_ALIGNED { return weights[at / 4u]; }
    return (weights[at / 4u] >> shift) | (weights[at / 4u + 1u] << (31u - shift) << 1u);
}

fn words_at(at: u32) -> vec4u {
    let i = at / 4u;
    let words = vec4u(weights[i], weights[i + 1u], weights[i + 2u], weights[i + 3u]);
    if IS_ALIGNED { return words; }
    let shift = vec4u(at % 4u * 8u);
    return (words >> shift) | (vec4u(words.yzw, weights[i + 4u]) << (31u - shift) << vec4u(1u));
}

// `count` bits of a byte, from bit `first` on.
fn bits_at(at: u32, first: u32, count: u32) -> u32 {
    return (weights[at / 4u] >> (at % 4u * 8u + first)) & ((1u << count) - 1u);
}

fn half_at(at: u32) -> f32 { return unpack2x16float(weights[at / 4u] >> (at % 4u * 8u)).x; }

// From each of 16 bytes, `count` bits moved from bit `first` to bit `to`.
fn plane(at: u32, first: u32, count: u32, to: u32) -> vec4u {
    return ((words_at(at) >> vec4u(first)) & vec4u(0x01010101u * ((1u << count) - 1u))) << vec4u(to);
}

// From 16 bits, of which bit i is the fifth bit of weight i. The product spreads four bits over four bytes.
fn fifth_bits(bits: u32) -> vec4u {
    return (((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u)) * 0x02040810u) & vec4u(0x10101010u);
}

fn spread(word: u32) -> vec4u { return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u); }

// scale * code + minimum, for 16 codes of a byte each.
fn scaled(codes: vec4u, scale: f32, minimum: f32) -> mat4x4f {
    let a = vec4f(spread(codes.x));
    let b = vec4f(spread(codes.y));
    let c = vec4f(spread(codes.z));
    let d = vec4f(spread(codes.w));
    return mat4x4f(a * scale + minimum, b * scale + minimum, c * scale + minimum, d * scale + minimum);
}

fn centred(codes: vec4u, scale: f32, centre: f32) -> mat4x4f { return scaled(codes, scale, -centre * scale); }

// Each byte is an index into 16 bytes.
fn look_up(levels: vec4u, indices: vec4u) -> vec4u {
    var codes = vec4u(0u);
    for (var shift = 0u; shift < 32u; shift += 8u) {
        let i = (indices >> vec4u(shift)) & vec4u(15u);
        let odd = (i & vec4u(4u)) != vec4u(0u);
        let early = select(vec4u(levels.x), vec4u(levels.y), odd);
        let words = select(early, select(vec4u(levels.z), vec4u(levels.w), odd), i >= vec4u(8u));
        codes |= ((words >> (i % 4u * 8u)) & vec4u(255u)) << vec4u(shift);
    }
    return codes;
}

const IQ4_LEVELS = vec4u(0x3F2D1801u, 0x766A5D4Fu, 0xA6998D81u, 0xF1D9C5B5u); // plus 128
const FP4_LEVELS = vec4u(0x0F0E0D0Cu, 0x18141210u, 0x090A0B0Cu, 0x00040608u); // doubled, plus 12

// Q4_K and Q5_K: eight 6-bit scales and eight 6-bit minimums in 12 bytes. `which` is 0 or 1.
fn six_bits(block: u32, part: u32, which: u32) -> f32 {
    let own = block + 4u + 4u * which + part % 4u;
    let late = bits_at(block + 12u + part % 4u, 4u * which, 4u) | (bits_at(own, 6u, 2u) << 4u);
    return f32(select(late, bits_at(own, 0u, 6u), part < 4u));
}

fn two_floats(word: u32) -> vec2f {
    if TYPE == F16 { return unpack2x16float(word); }
    return bitcast<vec2f>(vec2u(word << 16u, word & 0xFFFF0000u));
}

fn four_floats(column: u32, first: u32) -> vec4f {
    let at = column + first * BLOCK_BYTES;
    var values = vec4f(two_floats(word_at(at)), two_floats(word_at(at + 4u)));
    if TYPE == F32 { values = bitcast<vec4f>(words_at(at)); }
    if DEPTH % 16u == 0u { return values; }
    return select(vec4f(0.0), values, first + vec4u(0u, 1u, 2u, 3u) < vec4u(DEPTH));
}

// Weights 16 * `group` to 16 * `group` + 15 of the column that starts at byte `column`, four in each vector.
fn decode(column: u32, group: u32) -> mat4x4f {
    if BLOCK_WEIGHTS == 1u {
        let i = 16u * group;
        return mat4x4f(four_floats(column, i), four_floats(column, i + 4u), four_floats(column, i + 8u),
                       four_floats(column, i + 12u));
    }
    let groups = max(1u, BLOCK_WEIGHTS / 16u);
    let block = column + group / groups * BLOCK_BYTES;
    let g = group % groups;
    if IS_CODED { return decode_coded(block, g); }
    let part = g / 2u;         // of 32 weights
    let side = g % 2u * 16u;   // in 32 bytes that hold one weight each
    let nibble = g % 2u * 4u;  // in 16 bytes that hold two
    switch TYPE {
        case Q4_0: { return centred(plane(block + 2u, nibble, 4u, 0u), half_at(block), 8.0); }
        case Q4_1: { return scaled(plane(block + 4u, nibble, 4u, 0u), half_at(block), half_at(block + 2u)); }
        case Q5_0: {
            let codes = plane(block + 6u, nibble, 4u, 0u) | fifth_bits(word_at(block + 2u) >> side);
            return centred(codes, half_at(block), 16.0);
        }
        case Q5_1: {
            let codes = plane(block + 8u, nibble, 4u, 0u) | fifth_bits(word_at(block + 4u) >> side);
            return scaled(codes, half_at(block), half_at(block + 2u));
        }
        case Q8_0: { return centred(words_at(block + 2u + side) ^ vec4u(0x80808080u), half_at(block), 128.0); }
        case Q2_K: {
            return scaled(plane(block + 16u + part / 4u * 32u + side, part % 4u * 2u, 2u, 0u),
                          half_at(block + 80u) * f32(bits_at(block + g, 0u, 4u)),
                          -half_at(block + 82u) * f32(bits_at(block + g, 4u, 4u)));
        }
        case Q3_K: {
            let low = plane(block + 32u + part / 4u * 32u + side, part % 4u * 2u, 2u, 0u);
            let scale = bits_at(block + 96u + g % 8u, g / 8u * 4u, 4u) |
                        (bits_at(block + 104u + g % 4u, g / 4u * 2u, 2u) << 4u);
            return centred(low | plane(block + side, part, 1u, 2u), half_at(block + 108u) * (f32(scale) - 32.0), 4.0);
        }
        case Q4_K, Q5_K: {
            var codes = plane(block + BLOCK_BYTES - 128u + part / 2u * 32u + side, part % 2u * 4u, 4u, 0u);
            if TYPE == Q5_K { codes |= plane(block + 16u + side, part, 1u, 4u); }
            let scale = half_at(block) * six_bits(block, part, 0u);
            return scaled(codes, scale, -half_at(block + 2u) * six_bits(block, part, 1u));
        }
        case Q6_K: {
            let low = plane(block + part / 4u * 64u + part % 2u * 32u + side, part / 2u % 2u * 4u, 4u, 0u);
            let high = plane(block + 128u + part / 4u * 32u + side, part % 4u * 2u, 2u, 4u);
            let scale = f32(bits_at(block + 192u + g, 0u, 8u) ^ 128u) - 128.0;
            return centred(low | high, half_at(block + 208u) * scale, 32.0);
        }
        case IQ4_NL: { return centred(look_up(IQ4_LEVELS, plane(block + 2u, nibble, 4u, 0u)), half_at(block), 128.0); }
        case IQ4_XS: {
            let codes = look_up(IQ4_LEVELS, plane(block + 8u + 16u * part, nibble, 4u, 0u));
            let scale = bits_at(block + 4u + part / 2u, part % 2u * 4u, 4u) |
                        (bits_at(block + 2u + part / 4u, part % 4u * 2u, 2u) << 4u);
            return centred(codes, half_at(block) * (f32(scale) - 32.0), 128.0);
        }
        default: { // MXFP4, whose scale is a bare exponent
            let scale = bitcast<f32>(bits_at(block, 0u, 8u) << 23u) * 0.5;
            return centred(look_up(FP4_LEVELS, plane(block + 1u, nibble, 4u, 0u)), scale, 12.0);
        }
    }
}
