// A workgroup takes one head of one token through the convolution. The last one turns the alphas into the factors by
// which the states decay, and the betas into the parts of an error that are corrected.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> taps: array<f32>;
@group(0) @binding(4) var<storage> rates: array<f32>;
@group(0) @binding(5) var<storage> offsets: array<f32>;
@group(0) @binding(6) var<storage, read_write> tokens: array<f32>;

var<workgroup> squares: array<f32, SIZE>;

fn input_at(own: Segment, position: u32, i: u32) -> f32 {
    if position < own.position { return slots[in_ring(own.source, position) + i]; }
    return x[(own.first_row + position - own.position) * STRIDE + i];
}

fn sigmoid(value: f32) -> f32 { return 1.0 / (1.0 + exp(min(-value, 80.0))); }

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var index = 0u;
    while index + 1u < step[SEGMENTS_AT] && segment_at(index + 1u).first_row <= id.y { index++; }
    if id.y >= step[0] { index = (id.y - step[0]) / RING; }
    let own = segment_at(index);
    let position = select(own.settled + (id.y - step[0]) % RING, own.position + id.y - own.first_row, id.y < step[0]);
    if id.y >= step[0] && position >= own.position { return; }
    let out = token_at(index, own, position) * STRIDE;

    if id.x * SIZE == CONVOLVED {
        for (var head = thread; head < VALUE_HEADS; head += SIZE) {
            let alpha = input_at(own, position, CONVOLVED + head) + offsets[head];
            let softplus = select(select(log(1.0 + exp(alpha)), alpha, alpha > 20.0), exp(alpha), alpha < -8.0);
            tokens[out + CONVOLVED + head] = exp(rates[head] * softplus);
            tokens[out + CONVOLVED + VALUE_HEADS + head] = sigmoid(input_at(own, position, CONVOLVED + VALUE_HEADS + head));
        }
        return;
    }
    let i = id.x * SIZE + thread;
    var value = 0.0;
    for (var back = 0u; back < min(TAPS, position + 1u); back++) {
        value += input_at(own, position - back, i) * taps[(TAPS - 1u - back) * CONVOLVED + i];
    }
    value *= sigmoid(value);
    squares[thread] = value * value;
    workgroupBarrier();
    var sum = 1e-6;
    for (var other = 0u; other < SIZE; other++) { sum += squares[other]; }
    if id.x < KEY_HEADS { sum *= f32(SIZE); }
    tokens[out + i] = select(value, value * inverseSqrt(sum), id.x < 2u * KEY_HEADS);
}
