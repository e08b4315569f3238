// The IQ1, IQ2 and IQ3 types. Each eight weights have an entry of a codebook, or IQ3's two, and signs.

@group(0) @binding(4) var<storage> codebook: array<vec4f>;

// `count` bits from bit `first` on, of the array at byte `at`. They lie within two bytes.
fn bit_field(at: u32, first: u32, count: u32) -> u32 {
    let two = bits_at(at + first / 8u, 0u, 8u) | (bits_at(at + (first + count - 1u) / 8u, 0u, 8u) << 8u);
    return (two >> (first % 8u)) & ((1u << count) - 1u);
}

fn with_parity(seven: u32) -> u32 { return seven | ((countOneBits(seven) & 1u) << 7u); }

// Weights 4 * `quad` to 4 * `quad` + 3 of a block, without their scale.
fn coded_quad(block: u32, quad: u32) -> vec4f {
    let eight = quad / 2u;
    let part = quad / 8u;
    let e = eight % 4u;
    var entry = 0u;
    var signs = 0u;
    switch TYPE {
        case IQ1_S: {
            entry = bits_at(block + 2u + eight, 0u, 8u) | (bit_field(block + 34u, 16u * part + 3u * e, 3u) << 8u);
            signs = bit_field(block + 34u, 16u * part + 15u, 1u);
        }
        case IQ1_M: {
            entry = bits_at(block + eight, 0u, 8u) | (bit_field(block + 32u, 4u * eight, 3u) << 8u);
            signs = bit_field(block + 32u, 4u * eight + 3u, 1u);
        }
        case IQ2_XXS: {
            entry = bits_at(block + 2u + 8u * part + e, 0u, 8u);
            signs = with_parity(bit_field(block + 6u + 8u * part, 7u * e, 7u));
        }
        case IQ2_XS: {
            entry = bit_field(block + 2u, 16u * eight, 9u);
            signs = with_parity(bit_field(block + 2u, 16u * eight + 9u, 7u));
        }
        case IQ2_S: {
            entry = bits_at(block + 2u + eight, 0u, 8u) | (bit_field(block + 66u, 2u * eight, 2u) << 8u);
            signs = bits_at(block + 34u + eight, 0u, 8u);
        }
        case IQ3_XXS: {
            entry = bits_at(block + 2u + quad, 0u, 8u);
            signs = with_parity(bit_field(block + 66u + 4u * part, 7u * e, 7u));
        }
        default: { // IQ3_S
            entry = bits_at(block + 2u + quad, 0u, 8u) | (bit_field(block + 66u, quad, 1u) << 8u);
            signs = bits_at(block + 74u + eight, 0u, 8u);
        }
    }
    let values = codebook[select(2u * entry + quad % 2u, entry, TYPE == IQ3_XXS || TYPE == IQ3_S)];
    if TYPE == IQ1_S || TYPE == IQ1_M { return values + select(0.125, -0.125, signs == 1u); }
    return select(values, -values, (vec4u(signs >> (quad % 2u * 4u)) & vec4u(1u, 2u, 4u, 8u)) != vec4u(0u));
}

fn odd(steps: u32) -> f32 { return f32(2u * steps + 1u); }

// Of group `g` of 16 weights. IQ1_M keeps its half in the top four bits of each of its last four shorts.
fn coded_scale(block: u32, g: u32) -> f32 {
    let part = g / 2u;
    switch TYPE {
        case IQ1_S: { return half_at(block) * odd(bit_field(block + 34u, 16u * part + 12u, 3u)); }
        case IQ1_M: {
            let bits = bits_at(block + 49u, 4u, 4u) | (bits_at(block + 51u, 4u, 4u) << 4u) |
                       (bits_at(block + 53u, 4u, 4u) << 8u) | (bits_at(block + 55u, 4u, 4u) << 12u);
            return unpack2x16float(bits).x * odd(bit_field(block + 48u, g / 4u * 16u + g % 4u * 3u, 3u));
        }
        case IQ2_XXS: { return half_at(block) * odd(bits_at(block + 9u + 8u * part, 4u, 4u)) * 0.125; }
        case IQ2_XS: { return half_at(block) * odd(bit_field(block + 66u, 4u * g, 4u)) * 0.125; }
        case IQ2_S: { return half_at(block) * odd(bit_field(block + 74u, 4u * g, 4u)) * 0.125; }
        case IQ3_XXS: { return half_at(block) * odd(bits_at(block + 69u + 4u * part, 4u, 4u)) * 0.25; }
        default: { return half_at(block) * odd(bit_field(block + 106u, 4u * part, 4u)); }
    }
}

fn decode_coded(block: u32, g: u32) -> mat4x4f {
    return coded_scale(block, g) * mat4x4f(coded_quad(block, 4u * g), coded_quad(block, 4u * g + 1u),
                                           coded_quad(block, 4u * g + 2u), coded_quad(block, 4u * g + 3u));
}
