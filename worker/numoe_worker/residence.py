"""How much memory this process really holds, and where."""

import os
import re
from collections import Counter
from pathlib import Path


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def resident_by_node(maps: Path = Path("/proc/self/numa_maps")) -> Counter[int]:
    """Empty on a kernel without NUMA."""
    sizes: Counter[int] = Counter()
    for line in maps.read_text(errors="replace").splitlines() if maps.exists() else ():
        if page := re.search(r" kernelpagesize_kB=(\d+)$", line):
            sizes.update(
                {int(node): int(pages) * int(page[1]) << 10 for node, pages in re.findall(r" N(\d+)=(\d+)", line)}
            )
    return sizes
