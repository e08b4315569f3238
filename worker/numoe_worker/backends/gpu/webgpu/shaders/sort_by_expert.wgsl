// Sorts the assignments by their expert's place, and cuts them into tiles of up to 32, so that nothing is read back.
// One workgroup does a counting sort. gpu/products.py has the constants and the layout of `order`.

@group(0) @binding(0) var<storage> step: array<u32>;
@group(0) @binding(1) var<storage> routes: array<u32>;
@group(0) @binding(2) var<storage> places: array<u32>;
@group(0) @binding(3) var<storage, read_write> order: array<u32>;
@group(0) @binding(4) var<storage, read_write> counters: array<u32>;

// For each place, first how many assignments it has, and then where in `order` its next assignment goes.
var<workgroup> cursors: array<atomic<u32>, EXPERTS>;

// An expert that is not here has the place -1, which as a u32 is past EXPERTS.
fn place_of(assignment: u32) -> u32 {
    let expert = routes[assignment / TOP_K * ROUTES_STRIDE + assignment % TOP_K * 2u];
    return places[expert];
}

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32) {
    let count = step[COUNT_AT] * TOP_K;
    // WGSL promises zeros here, but Mesa 22 does not keep that promise.
    for (var place = thread; place < EXPERTS; place += 256u) { atomicStore(&cursors[place], 0u); }
    workgroupBarrier();

    for (var assignment = thread; assignment < count; assignment += 256u) {
        let place = place_of(assignment);
        if place < EXPERTS { atomicAdd(&cursors[place], 1u); }
    }
    workgroupBarrier();

    if thread == 0u {
        var start = 0u;
        var tile = TILES_AT + 1u;
        for (var place = 0u; place < EXPERTS; place++) {
            let end = start + atomicExchange(&cursors[place], start);
            counters[1] += u32(end > start);
            while start < end {
                let tile_end = min(start + 32u, end);
                order[tile] = place;
                order[tile + 1u] = start;
                order[tile + 2u] = tile_end;
                tile += 3u;
                start = tile_end;
            }
        }
        order[TILES_AT] = (tile - TILES_AT) / 3u;
    }
    workgroupBarrier();

    for (var assignment = thread; assignment < count; assignment += 256u) {
        let place = place_of(assignment);
        if place < EXPERTS { order[atomicAdd(&cursors[place], 1u)] = assignment; }
    }
}
