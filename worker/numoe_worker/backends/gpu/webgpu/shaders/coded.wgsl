// The IQ1, IQ2 and IQ3 types. Each eight weights have signs, and one entry of a codebook, or two entries in IQ3.
// Within a quantisation block of 256 weights, a quad is 4 weights, an octet 8, a group 16 and a sub-block 32.

@group(0) @binding(4) var<storage> codebook: array<vec4f>;

fn byte_at(offset: u32) -> u32 { return bits_at(offset, 0u, 8u); }

// Returns `count` bits from bit `first` on, of the array at byte `offset`. They must lie within two bytes.
fn bit_field(offset: u32, first: u32, count: u32) -> u32 {
    let two_bytes = byte_at(offset + first / 8u) | (byte_at(offset + (first + count - 1u) / 8u) << 8u);
    return (two_bytes >> (first % 8u)) & ((1u << count) - 1u);
}

// Adds the eighth sign, which makes the number of minus signs even.
fn with_parity(seven_bits: u32) -> u32 { return seven_bits | ((countOneBits(seven_bits) & 1u) << 7u); }

// Returns a quad's weights, without their scale.
fn coded_quad(block: u32, quad: u32) -> vec4f {
    let octet = quad / 2u;
    let sub_block = quad / 8u;
    let octet_in_sub_block = octet % 4u;
    var entry = 0u;
    var signs = 0u;
    switch TYPE {
        case IQ1_S: {
            let high_bits = bit_field(block + 34u, 16u * sub_block + 3u * octet_in_sub_block, 3u);
            entry = byte_at(block + 2u + octet) | (high_bits << 8u);
            signs = bit_field(block + 34u, 16u * sub_block + 15u, 1u);
        }
        case IQ1_M: {
            entry = byte_at(block + octet) | (bit_field(block + 32u, 4u * octet, 3u) << 8u);
            signs = bit_field(block + 32u, 4u * octet + 3u, 1u);
        }
        case IQ2_XXS: {
            entry = byte_at(block + 2u + 8u * sub_block + octet_in_sub_block);
            signs = with_parity(bit_field(block + 6u + 8u * sub_block, 7u * octet_in_sub_block, 7u));
        }
        case IQ2_XS: {
            entry = bit_field(block + 2u, 16u * octet, 9u);
            signs = with_parity(bit_field(block + 2u, 16u * octet + 9u, 7u));
        }
        case IQ2_S: {
            entry = byte_at(block + 2u + octet) | (bit_field(block + 66u, 2u * octet, 2u) << 8u);
            signs = byte_at(block + 34u + octet);
        }
        case IQ3_XXS: {
            entry = byte_at(block + 2u + quad);
            signs = with_parity(bit_field(block + 66u + 4u * sub_block, 7u * octet_in_sub_block, 7u));
        }
        default: { // IQ3_S
            entry = byte_at(block + 2u + quad) | (bit_field(block + 66u, quad, 1u) << 8u);
            signs = byte_at(block + 74u + octet);
        }
    }
    let entry_is_one_quad = TYPE == IQ3_XXS || TYPE == IQ3_S;
    let values = codebook[select(2u * entry + quad % 2u, entry, entry_is_one_quad)];
    if TYPE == IQ1_S || TYPE == IQ1_M { // The one sign is that of a small shift.
        return values + select(0.125, -0.125, signs == 1u);
    }
    let is_negative = (vec4u(signs >> (quad % 2u * 4u)) & vec4u(1u, 2u, 4u, 8u)) != vec4u(0u);
    return select(values, -values, is_negative);
}

fn odd_number(sub_scale: u32) -> f32 { return f32(2u * sub_scale + 1u); }

fn coded_scale(block: u32, group: u32) -> f32 {
    let sub_block = group / 2u;
    switch TYPE {
        case IQ1_S: { return half_at(block) * odd_number(bit_field(block + 34u, 16u * sub_block + 12u, 3u)); }
        case IQ1_M: { // Its float16 scale is spread over the top four bits of its last four 16-bit words.
            let bits = bits_at(block + 49u, 4u, 4u) | (bits_at(block + 51u, 4u, 4u) << 4u) |
                       (bits_at(block + 53u, 4u, 4u) << 8u) | (bits_at(block + 55u, 4u, 4u) << 12u);
            let sub_scale = bit_field(block + 48u, group / 4u * 16u + group % 4u * 3u, 3u);
            return unpack2x16float(bits).x * odd_number(sub_scale);
        }
        case IQ2_XXS: { return half_at(block) * odd_number(bits_at(block + 9u + 8u * sub_block, 4u, 4u)) * 0.125; }
        case IQ2_XS: { return half_at(block) * odd_number(bit_field(block + 66u, 4u * group, 4u)) * 0.125; }
        case IQ2_S: { return half_at(block) * odd_number(bit_field(block + 74u, 4u * group, 4u)) * 0.125; }
        case IQ3_XXS: { return half_at(block) * odd_number(bits_at(block + 69u + 4u * sub_block, 4u, 4u)) * 0.25; }
        default: { // IQ3_S
            return half_at(block) * odd_number(bit_field(block + 106u, 4u * sub_block, 4u));
        }
    }
}

fn decode_coded(block: u32, group: u32) -> mat4x4f {
    let quad = 4u * group;
    return coded_scale(block, group) * mat4x4f(coded_quad(block, quad), coded_quad(block, quad + 1u),
                                               coded_quad(block, quad + 2u), coded_quad(block, quad + 3u));
}
