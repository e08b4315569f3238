"""Reads what GetLogicalProcessorInformationEx has written. This calls nothing, so it runs on any system."""

import struct
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

GROUP_CPUS = 64  # A CPU's number is this many times its processor group's, plus its place in the group.

_CORE = 0
_NODE = 1
_CACHE = 2
_MASK = struct.Struct("<QH6x")


class Core(NamedTuple):
    cpus: frozenset[int]
    performance_class: int  # The fastest cores have the highest.


class Cache(NamedTuple):
    cpus: frozenset[int]
    level: int
    size: int


@dataclass
class Processors:
    cores: list[Core] = field(default_factory=list)
    caches: list[Cache] = field(default_factory=list)
    nodes: dict[int, frozenset[int]] = field(default_factory=dict)

    @property
    def cpus(self) -> set[int]:
        return {cpu for core in self.cores for cpu in core.cpus}


def read_records(data: bytes) -> Processors:
    processors = Processors()
    while data:
        relation, size = struct.unpack_from("<II", data)
        if relation == _CORE:
            processors.cores.append(Core(_cpus_at(data, 30), performance_class=data[9]))
        elif relation == _NODE:
            (number,) = struct.unpack_from("<I", data, 8)
            processors.nodes[number] = processors.nodes.get(number, frozenset()) | _cpus_at(data, 30)
        elif relation == _CACHE:
            processors.caches.append(Cache(_cpus_at(data, 38), *struct.unpack_from("<B3xI", data, 8)))
        data = data[size:]
    return processors


def cpus_in(mask: int, group: int) -> list[int]:
    return [GROUP_CPUS * group + place for place in range(GROUP_CPUS) if mask >> place & 1]


def masks_of(cpus: Iterable[int]) -> dict[int, int]:
    """Returns the mask for each group."""
    masks: dict[int, int] = defaultdict(int)
    for cpu in cpus:
        masks[cpu // GROUP_CPUS] |= 1 << cpu % GROUP_CPUS
    return masks


def _cpus_at(record: bytes, offset: int) -> frozenset[int]:
    """A count comes before the masks. Older versions of Windows leave it 0, and give one mask."""
    (count,) = struct.unpack_from("<H", record, offset)
    masks = record[offset + 2 :][: _MASK.size * max(1, count)]
    return frozenset(cpu for mask, group in _MASK.iter_unpack(masks) for cpu in cpus_in(mask, group))
