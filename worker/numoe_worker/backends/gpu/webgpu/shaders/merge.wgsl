// Joins the partial results of attend.wgsl into the output. It has that shader's constants.
// A thread takes one dimension of one quad of heads.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> partials: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<storage> sinks: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let quad = id.x / SUMS;
    let dim = id.x % SUMS;
    let row = id.y;
    if quad >= KV_HEADS * QUADS || dim >= VALUE_SIZE { return; }
    let partitions = step[PARTITIONS_AT];
    let partition_stride = KV_HEADS * QUADS * (SUMS + 2u);
    let first = row * partitions * partition_stride + quad * (SUMS + 2u);

    var highest = partials[first + SUMS];
    for (var i = 1u; i < partitions; i++) { highest = max(highest, partials[first + i * partition_stride + SUMS]); }
    var sums = vec4f(0.0);
    var totals = vec4f(0.0);
    for (var i = 0u; i < partitions; i++) {
        let partial = first + i * partition_stride;
        let weight = exp(max(partials[partial + SUMS] - highest, vec4f(-100.0)));
        sums += weight * partials[partial + dim];
        totals += weight * partials[partial + SUMS + 1u];
    }

    let first_in_group = quad % QUADS * 4u;
    let first_head = (FIRST_HEAD + quad / QUADS) * GROUP + first_in_group;
    for (var lane = 0u; lane < min(4u, GROUP - first_in_group); lane++) {
        let head = first_head + lane;
        var total = totals[lane];
        if HAS_SINKS { total += exp(min(sinks[head] - highest[lane], 80.0)); }
        out[row * OUT_STRIDE + head * VALUE_SIZE + dim] = sums[lane] / total;
    }
}
