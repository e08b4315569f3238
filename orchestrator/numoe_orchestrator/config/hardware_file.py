"""The file that `--hardware` names: a machine that need not be this one."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from numoe.errors import InputError
from numoe_orchestrator.config import yaml_file
from numoe_orchestrator.config.choices import GPU_KINDS, ISAS
from numoe_orchestrator.config.file_values import RATE, SIZE, Section, one_of
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Node


class _Node(Section):
    cores: int = Field(ge=0, le=1024)
    memory: Annotated[int, SIZE]
    bandwidth: Annotated[int | None, RATE] = None
    isa: Annotated[str, one_of(*ISAS)] = "avx2"


class _Gpu(Section):
    kind: Annotated[str, one_of(*GPU_KINDS)] = "cuda"
    memory: Annotated[int, SIZE]
    bandwidth: Annotated[int | None, RATE] = None
    link: Annotated[int | None, RATE] = None


class _Machine(Section):
    nodes: tuple[_Node, ...] = Field(max_length=64)
    gpus: tuple[_Gpu, ...] = Field(default=(), max_length=32)


def load_hardware(path: Path) -> Hardware:
    """CPUs are numbered from node to node. A node without cores takes the overflow of the one before it."""
    machine = yaml_file.load(path, _Machine)
    if not machine.nodes or not machine.nodes[0].cores:
        raise InputError(f"{path}: `nodes` must begin with one that has cores.")
    nodes, first = [], 0
    for number, node in enumerate(machine.nodes):
        end = next((n for n in range(number + 1, len(machine.nodes)) if machine.nodes[n].cores), len(machine.nodes))
        spill = tuple(range(number + 1, end))
        cores = tuple((cpu,) for cpu in range(first, first + node.cores))
        first += node.cores
        spill_memory = sum(machine.nodes[n].memory for n in spill)
        nodes += [Node(number, cores, node.memory, node.isa, node.bandwidth, spill, spill_memory)] if cores else []
    gpus = tuple(
        Gpu(gpu.kind, [g.kind for g in machine.gpus[:index]].count(gpu.kind), gpu.memory, "", gpu.bandwidth, gpu.link)
        for index, gpu in enumerate(machine.gpus)
    )
    return Hardware(tuple(nodes), sum(node.memory for node in machine.nodes), gpus=gpus)
