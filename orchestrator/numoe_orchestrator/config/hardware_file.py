"""The file that `--hardware` names. It describes a machine, which need not be this one."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from numoe.errors import InputError
from numoe_orchestrator.config import yaml_file
from numoe_orchestrator.config.choices import GPU_KINDS, ISAS
from numoe_orchestrator.config.file_values import RATE, SIZE, Section, one_of
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Node


class _NodeSection(Section):
    cores: int = Field(ge=0, le=1024)
    memory: Annotated[int, SIZE]
    bandwidth: Annotated[int | None, RATE] = None
    isa: Annotated[str, one_of(*ISAS)] = "avx2"


class _GpuSection(Section):
    kind: Annotated[str, one_of(*GPU_KINDS)] = "cuda"
    memory: Annotated[int, SIZE]
    bandwidth: Annotated[int | None, RATE] = None
    link: Annotated[int | None, RATE] = None


class _HardwareFile(Section):
    nodes: tuple[_NodeSection, ...] = Field(max_length=64)
    gpus: tuple[_GpuSection, ...] = Field(default=(), max_length=32)


def load_hardware(path: Path) -> Hardware:
    file = yaml_file.load(path, _HardwareFile)
    if not file.nodes or not file.nodes[0].cores:
        raise InputError(f"{path}: `nodes` must begin with one that has cores.")
    memory = sum(node.memory for node in file.nodes)
    return Hardware(_nodes(file.nodes), memory, gpus=_gpus(file.gpus))


def _nodes(sections: Sequence[_NodeSection]) -> tuple[Node, ...]:
    """CPUs are numbered from node to node. A node without cores takes the overflow of the node before it."""
    numbers_with_cores = [number for number, section in enumerate(sections) if section.cores]
    nodes = []
    first_cpu = 0
    for number, next_with_cores in itertools.pairwise([*numbers_with_cores, len(sections)]):
        section = sections[number]
        cpus = range(first_cpu, first_cpu + section.cores)
        spill_nodes = range(number + 1, next_with_cores)
        node = Node(
            number=number,
            cores=tuple((cpu,) for cpu in cpus),
            memory=section.memory,
            isa=section.isa,
            bandwidth=section.bandwidth,
            spill_nodes=tuple(spill_nodes),
            spill_memory=sum(sections[spill_node].memory for spill_node in spill_nodes),
        )
        nodes.append(node)
        first_cpu += section.cores
    return tuple(nodes)


def _gpus(sections: Sequence[_GpuSection]) -> tuple[Gpu, ...]:
    gpus = []
    count_of_kind: Counter[str] = Counter()
    for section in sections:
        device = count_of_kind[section.kind]
        count_of_kind[section.kind] += 1
        gpus.append(Gpu(section.kind, device, section.memory, bandwidth=section.bandwidth, link=section.link))
    return tuple(gpus)
