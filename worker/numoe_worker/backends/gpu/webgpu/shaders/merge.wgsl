// Joins the parts of attend.wgsl's state into the output. It has that shader's constants.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> state: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<storage> sinks: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let quad = id.x / SUMS;
    let i = id.x % SUMS;
    if quad >= HEADS * QUADS || i >= VALUE_SIZE { return; }
    let parts = step[PARTS_AT];
    let apart = HEADS * QUADS * (SUMS + 2u);
    let first = id.y * parts * apart + quad * (SUMS + 2u);
    var peak = state[first + SUMS];
    for (var part = 1u; part < parts; part++) { peak = max(peak, state[first + part * apart + SUMS]); }
    var sum = vec4f(0.0);
    var total = vec4f(0.0);
    for (var at = first; at < first + parts * apart; at += apart) {
        let weight = exp(max(state[at + SUMS] - peak, vec4f(-100.0)));
        sum += weight * state[at + i];
        total += weight * state[at + SUMS + 1u];
    }
    for (var head = quad % QUADS * 4u; head < min(GROUP, quad % QUADS * 4u + 4u); head++) {
        let own = (FIRST_HEAD + quad / QUADS) * GROUP + head;
        var whole = total[head % 4u];
        if HAS_SINKS { whole += exp(min(sinks[own] - peak[head % 4u], 80.0)); }
        out[id.y * OUT_STRIDE + own * VALUE_SIZE + i] = sum[head % 4u] / whole;
    }
}
