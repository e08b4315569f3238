// Changes x in place. `Rescale` in gpu/ops.py has the constants, and says what each KIND does.

@group(0) @binding(0) var<storage> factors: array<f32>;
@group(0) @binding(1) var<storage, read_write> x: array<u32>; // A route's expert is no float, and must keep its bits.
@group(0) @binding(2) var<storage> step: array<u32>;

const ROUTES = 1u;
const SOFT_CAP = 2u;
const BY_ROW = 3u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= WIDTH || (KIND == ROUTES && id.x % 2u == 0u) { return; }
    let offset = id.y * STRIDE + id.x;
    var value = bitcast<f32>(x[offset]);
    if KIND == SOFT_CAP {
        value = LIMIT * tanh(clamp(value / LIMIT, -15.0, 15.0));
    } else if KIND == ROUTES {
        value *= factors[x[offset - 1u]];
    } else if KIND == BY_ROW && step[PLACES_AT] > 0u {
        value *= factors[step[step[PLACES_AT] + PLACE_INTS * id.y + IS_GIVEN_AT]];
    } else {
        value *= factors[0];
    }
    x[offset] = bitcast<u32>(value);
}
