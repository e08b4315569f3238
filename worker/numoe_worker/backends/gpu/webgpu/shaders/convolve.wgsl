// A workgroup takes one head of one token through the convolution. One more workgroup turns the token's alphas into
// the factors by which the states decay, and its betas into the fractions of an error that are corrected.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> taps: array<f32>;
@group(0) @binding(4) var<storage> rates: array<f32>;
@group(0) @binding(5) var<storage> offsets: array<f32>;
@group(0) @binding(6) var<storage, read_write> tokens: array<f32>;

var<workgroup> squares: array<f32, HEAD_SIZE>;

fn input_at(sequence: Sequence, position: u32, column: u32) -> f32 {
    if position < sequence.position { return slots[ring_row(sequence.source, position) + column]; }
    return x[(sequence.first_row + position - sequence.position) * STRIDE + column];
}

fn sigmoid(value: f32) -> f32 { return 1.0 / (1.0 + exp(min(-value, 80.0))); }

fn softplus(value: f32) -> f32 {
    if value < -8.0 { return exp(value); }
    if value > 20.0 { return value; }
    return log(1.0 + exp(value));
}

fn sequence_index_of(token: u32) -> u32 {
    if token >= step[ROWS_AT] { return (token - step[ROWS_AT]) / RING_ROWS; }
    var index = 0u;
    while index + 1u < step[SEQUENCES_AT] && sequence_at(index + 1u).first_row <= token { index++; }
    return index;
}

@compute @workgroup_size(HEAD_SIZE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = id.x;
    let token = id.y;
    let rows = step[ROWS_AT];
    let index = sequence_index_of(token);
    let sequence = sequence_at(index);
    var position = sequence.position + token - sequence.first_row;
    if token >= rows {
        position = sequence.settled + (token - rows) % RING_ROWS;
        if position >= sequence.position { return; }
    }
    let out = token_index(index, sequence, position) * STRIDE;

    if head * HEAD_SIZE == CONVOLVED {
        for (var value_head = thread; value_head < VALUE_HEADS; value_head += HEAD_SIZE) {
            let alpha_column = CONVOLVED + value_head;
            let beta_column = CONVOLVED + VALUE_HEADS + value_head;
            let alpha = input_at(sequence, position, alpha_column) + offsets[value_head];
            tokens[out + alpha_column] = exp(rates[value_head] * softplus(alpha));
            tokens[out + beta_column] = sigmoid(input_at(sequence, position, beta_column));
        }
        return;
    }

    let column = head * HEAD_SIZE + thread;
    var value = 0.0;
    for (var age = 0u; age < min(TAPS, position + 1u); age++) {
        value += input_at(sequence, position - age, column) * taps[(TAPS - 1u - age) * CONVOLVED + column];
    }
    value *= sigmoid(value);

    // The heads are queries, keys and then values. Keys get the length 1, and queries 1 / sqrt(HEAD_SIZE).
    squares[thread] = value * value;
    workgroupBarrier();
    var sum = 1e-6;
    for (var i = 0u; i < HEAD_SIZE; i++) { sum += squares[i]; }
    if head < KEY_HEADS { sum *= f32(HEAD_SIZE); }
    tokens[out + column] = select(value, value * inverseSqrt(sum), head < 2u * KEY_HEADS);
}
