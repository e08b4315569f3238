"""Private memory, shared memory, and how much of it this process holds."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import memory as _system
else:
    from numoe.platform.linux import memory as _system

HUGE_PAGE_BYTES = _system.HUGE_PAGE_BYTES
close_shared = _system.close_shared
expect_random_reads = _system.expect_random_reads
give_back = _system.give_back
map_shared = _system.map_shared
reserve_private = _system.reserve_private
resident_by_node = _system.resident_by_node
resident_bytes = _system.resident_bytes
shared_memory = _system.shared_memory
