// Sorts the slots by their expert's place, and cuts them into tiles of up to 32, so that nothing is read back:
//
//   order: slots ... | at TILES_AT: how many tiles | place, first and end of each
//
// Constants: COUNT_AT, EXPERTS, TOP_K, ROUTES_STRIDE, TILES_AT.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> routes: array<u32>;
@group(0) @binding(2) var<storage> places: array<u32>;
@group(0) @binding(3) var<storage, read_write> order: array<u32>;
@group(0) @binding(4) var<storage, read_write> visits: array<u32>;

var<workgroup> next: array<atomic<u32>, EXPERTS>;

fn place_of(slot: u32) -> u32 { return places[routes[slot / TOP_K * ROUTES_STRIDE + slot % TOP_K * 2u]]; }

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32) {
    let slots = step[COUNT_AT] * TOP_K;
    // WGSL promises zeros here, but Mesa 22 does not keep that promise.
    for (var place = thread; place < EXPERTS; place += 256u) { atomicStore(&next[place], 0u); }
    workgroupBarrier();
    for (var slot = thread; slot < slots; slot += 256u) {
        let place = place_of(slot);
        if place < EXPERTS { atomicAdd(&next[place], 1u); }
    }
    workgroupBarrier();
    if thread == 0u {
        var first = 0u;
        var tile = TILES_AT + 1u;
        for (var place = 0u; place < EXPERTS; place++) {
            let end = first + atomicExchange(&next[place], first);
            visits[1] += u32(end > first);
            for (; first < end; first = min(first + 32u, end)) {
                order[tile] = place;
                order[tile + 1u] = first;
                order[tile + 2u] = min(first + 32u, end);
                tile += 3u;
            }
        }
        order[TILES_AT] = (tile - TILES_AT) / 3u;
    }
    workgroupBarrier();
    for (var slot = thread; slot < slots; slot += 256u) {
        let place = place_of(slot);
        if place < EXPERTS { order[atomicAdd(&next[place], 1u)] = slot; }
    }
}
