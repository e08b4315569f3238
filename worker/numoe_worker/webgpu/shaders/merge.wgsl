// Joins the parts of attend.wgsl's state into the output. It has that shader's constants.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> state: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let quad = id.x / PADDED;
    let i = id.x % PADDED;
    if quad >= HEADS * QUADS || i >= SIZE { return; }
    let parts = step[PARTS_AT];
    let apart = HEADS * QUADS * (PADDED + 2u);
    let first = id.y * parts * apart + quad * (PADDED + 2u);
    var peak = state[first + PADDED];
    for (var part = 1u; part < parts; part++) { peak = max(peak, state[first + part * apart + PADDED]); }
    var sum = vec4f(0.0);
    var total = vec4f(0.0);
    for (var at = first; at < first + parts * apart; at += apart) {
        let weight = exp(max(state[at + PADDED] - peak, vec4f(-100.0)));
        sum += weight * state[at + i];
        total += weight * state[at + PADDED + 1u];
    }
    let mixed = sum / total;
    for (var head = quad % QUADS * 4u; head < min(GROUP, quad % QUADS * 4u + 4u); head++) {
        out[id.y * STRIDE + ((FIRST_HEAD + quad / QUADS) * GROUP + head) * SIZE + i] = mixed[head % 4u];
    }
}
