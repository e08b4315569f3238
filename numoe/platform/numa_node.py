"""What each system says of a NUMA node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NumaNode:
    number: int
    cpus: frozenset[int]
    memory: int  # All of its bytes, except those that others hold and the system cannot drop.
    distances: dict[int, int]  # The key is another node's number.
