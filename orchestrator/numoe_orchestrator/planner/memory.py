"""What a model's plan takes on each worker, and the budgets that it must stay within."""

from collections.abc import Sequence
from dataclasses import dataclass

from numoe.checkpoint import Config
from numoe.plan import MAX_OUTPUTS, ModelPlan, Shard, table_room
from numoe_orchestrator.hardware.units import size_text
from numoe_orchestrator.planner.context import page_bytes, slot_bytes
from numoe_orchestrator.planner.problem import Group, Problem
from numoe_orchestrator.planner.usage import Usage

MIB = 1 << 20
FLOAT = 4
_ORCHESTRATOR, _CPU_PROCESS = 150 * MIB, 47 * MIB  # Python, its libraries and the tokenizer
_GPU_PROCESS = {"cuda": 1024 * MIB, "webgpu": 256 * MIB}  # in the host's memory
_GPU_DRIVER = {"cuda": 256 * MIB, "webgpu": 64 * MIB}  # in the GPU's
_INT8_ROW = 1.7  # bytes for each activation, with its scales and the scratch's room to grow


class Shortfall(Exception):
    def __init__(self, budget: "Budget", need: int) -> None:
        short, has = size_text(need - budget.size), size_text(max(0, budget.size))
        super().__init__(f"needs {size_text(need)} on {budget.place}, which has {has}: {short} too little.")
        self.budget = budget


@dataclass(frozen=True)
class Budget:
    place: str
    size: int
    workers: tuple[int, ...]
    is_gpu: bool = False

    def need(self, usage: Sequence[Usage], pages: int) -> int:
        return sum(usage[worker].need(pages) for worker in self.workers)

    def pages(self, usage: Sequence[Usage], most: int) -> int:
        room, page = self.size - self.need(usage, 0), sum(usage[worker].page for worker in self.workers)
        return 0 if room < 0 else min(most, room // page) if page else most


def budgets_of(problem: Problem, may_spill: bool) -> list[Budget]:
    crew, hardware = problem.crew, problem.crew.hardware
    names = [worker.name for worker in crew.workers]
    budgets = [Budget(f"GPU worker {names[w]!r}", gpu.memory, (w,), is_gpu=True) for w, gpu in crew.gpus.items()]
    sharing = tuple(
        w for w in (*crew.cpus, *crew.gpus) if w not in crew.hosts and (w in crew.cpus or crew.gpus[w].shares_memory)
    )
    budgets += [Budget("this machine", _own_room(problem), sharing)] if sharing else []
    budgets += [Budget(f"the host of {names[w]!r}", host.memory, (w,)) for w, host in crew.hosts.items()]
    budgets += [
        Budget(f"NUMA node {node.number}", node.memory + may_spill * node.spill_memory, crew.on_node(node.number))
        for node in hardware.nodes
        if node.memory
    ]
    return budgets + [
        Budget(f"worker {names[w]!r}", size, (w,)) for w in (*crew.cpus, *crew.far) if (size := crew.listed[w].memory)
    ]


def _own_room(problem: Problem) -> int:
    return (
        problem.crew.hardware.memory - _ORCHESTRATOR - sum(_GPU_PROCESS[gpu.kind] for gpu in problem.crew.gpus.values())
    )


def room_of(problem: Problem, team: Sequence[int]) -> int:
    """About what one host's workers have for weights and the KV cache."""
    crew, c, cpus = problem.crew, problem.config, [worker for worker in team if worker not in problem.crew.gpus]
    free = crew.hosts[team[0]].memory if team[0] in crew.hosts else _own_room(problem)
    room = min(free, sum(crew.listed[worker].memory or free for worker in cpus))
    row = FLOAT * (7 * c.hidden + 2 * _mixing_row(c)) + _INT8_ROW * max(c.top_k * c.expert_width, c.dense_width)
    compute = len(cpus) * (_CPU_PROCESS + problem.step_rows * row) + FLOAT * MAX_OUTPUTS * c.vocabulary
    cards = sum(max(0, crew.gpus[w].memory - gpu_compute(problem, w, False)) for w in team if w in crew.gpus)
    return int(room - compute + cards)


def _mixing_row(c: Config, part: float = 1) -> float:
    """Floats between the operations of so much of a block's attention. Each kind of block has buffers of its own."""
    attention = 2 * (c.heads + c.kv_heads) * c.head_size + 3 * c.heads * c.head_size * c.gates_attention
    if c.latent:
        attention = c.heads * (c.head_size + 2 * c.cached_size + c.latent.value_size + 128) + 3 * c.cached_size
    return part * (attention + 4 * c.recurrent_width) + 2 * (c.latent.query_rank if c.latent else 0)


def usage_of(problem: Problem, model: ModelPlan) -> tuple[Usage, ...]:
    crew, subject = problem.crew, problem.subject
    usage, shards = [Usage() for _ in crew.workers], [list[Shard]() for _ in crew.workers]

    def hold(worker: int, group: Group, part: int = 1, whole: int = 1) -> None:
        buffer = (
            "device"
            if worker in crew.gpus
            else "packed"
            if worker in crew.far and model.buffer == "host"
            else model.buffer
        )
        kept = group.mappable_bytes if buffer == "mapped" else group.bytes
        usage[worker].buffers[buffer] += kept * part // whole + group.repeated_bytes * (whole - part) // whole
        usage[worker].buffers["packed"] += (group.bytes - kept) * part // whole

    for stage in model.stages:
        for layer in range(stage.first, stage.end):
            hold(stage.worker, subject.groups["stage", layer])
    for shard in model.shards:
        shards[shard.worker].append(shard)
        if not shard.streamed and not (shard.kind == "output" and subject.is_tied and shard.worker in crew.cpus):
            hold(
                shard.worker,
                subject.groups[shard.kind, shard.layer],
                shard.size,
                subject.units(shard.kind, shard.layer),
            )
        if shard.kind == "attention":
            usage[shard.worker].page += page_bytes(problem, shard.layer, shard.size, shard.worker in crew.gpus)
            usage[shard.worker].states += model.slots * slot_bytes(problem, shard.layer, shard.size)
    for worker, own in enumerate(shards):
        if worker not in crew.gpus:
            usage[worker].compute = _cpu_compute(problem, model, worker, own)
        elif own:
            usage[worker].compute = gpu_compute(problem, worker, any(shard.streamed for shard in own))
    return tuple(usage)


def gpu_compute(problem: Problem, worker: int, streams: bool) -> int:
    """The rows between operations, and two blocks' experts if they are streamed."""
    c, rows, kind = problem.config, problem.step_rows, problem.crew.workers[worker].kind
    row = 6 * c.hidden + int(1.5 * _mixing_row(c)) + c.experts + c.top_k * (c.hidden + c.expert_width)
    row += sum(width + 2 * c.hidden for width in (c.dense_width, c.shared_width) if width)
    groups = [problem.subject.groups["experts", layer] for layer in c.routed if streams]
    biases = (t.held_bytes for group in groups for name, t in group.tensors.items() if name.endswith(".bias"))
    slots = 2 * max((group.bytes for group in groups), default=0) + sum(biases)
    driver = 0 if problem.is_draft else _GPU_DRIVER[kind]
    return driver + FLOAT * (rows * row + min(rows, MAX_OUTPUTS) * c.vocabulary + table_room(problem.pages)) + slots


def _cpu_compute(problem: Problem, model: ModelPlan, worker: int, shards: Sequence[Shard]) -> int:
    """It follows how a worker's recording lays out its rows: a buffer is used again only at the same width."""
    c, stages = problem.config, [stage for stage in model.stages if stage.worker == worker]
    parts = {shard.size / c.head_groups(shard.layer) for shard in shards if shard.kind == "attention"}
    widths = [c.top_k * shard.size / c.experts for shard in shards if shard.kind == "experts"]
    widths += [shard.size for shard in shards if shard.kind == "dense"]
    row: float = (3 * c.hidden + c.experts if stages else c.hidden) + 2 * c.head_size * bool(parts)
    row += c.hidden * bool(c.shared_width) + sum(_mixing_row(c, part) for part in parts)
    row += (3 if worker == model.stages[0].worker else 1) * c.hidden * (len(problem.crew.workers) > 1)  # shared memory
    scratch = _INT8_ROW * (c.hidden + max(widths, default=0))
    logits = sum(shard.size for shard in shards if shard.kind == "output")
    if 0 < logits < c.vocabulary:
        logits += c.vocabulary if stages and stages[-1].end > c.layers else logits
    rows = model.step_rows * (FLOAT * row + scratch) + min(model.step_rows, MAX_OUTPUTS) * FLOAT * logits
    return int(rows) + (0 if problem.is_draft else _CPU_PROCESS)
