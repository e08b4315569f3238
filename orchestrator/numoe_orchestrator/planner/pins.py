"""What `-ot` and the rules place by name. Everything else is left to `gpu_layers` and `cpu_moe`."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from numoe.errors import InputError
from numoe.plan import EMBEDDINGS, EXPERTS, OUTPUT, even_slice
from numoe_orchestrator.config.deployment import Rule
from numoe_orchestrator.hardware.number_lists import format_list
from numoe_orchestrator.planner.hosts import layers_on_later_hosts
from numoe_orchestrator.planner.problem import Problem

WorkerGroup = tuple[int, ...]  # These workers hold something between them.

_MATCHING_SECONDS = 3
_GPU_TARGET = re.compile(r"(?:cuda|vulkan|webgpu|rocm|sycl|gpu)([0-9]{1,4})", re.ASCII | re.IGNORECASE)


@dataclass
class Pins:
    layers: dict[int, WorkerGroup] = field(default_factory=dict)  # These hold all of a layer but its routed experts.
    experts: dict[int, dict[int, WorkerGroup]] = field(default_factory=dict)  # These are by block and expert.
    notices: list[str] = field(default_factory=list)

    def pin_experts(self, layer: int, experts: Iterable[int], group: WorkerGroup) -> None:
        """An expert that is pinned already stays where it is."""
        self.experts[layer] = dict.fromkeys(experts, group) | self.experts.get(layer, {})


def read_pins(problem: Problem) -> Pins:
    pins = Pins()
    if problem.placement.override_tensor:
        _Overrides(problem, pins).apply()
    for number, rule in enumerate(problem.placement.rules, 1):
        _apply_rule(problem, pins, rule, f"Rule {number}")
    _keep_off_lacking_gpus(problem, pins)
    for layer, worker in layers_on_later_hosts(problem).items():
        pins.layers[layer] = (worker,)
        if layer < problem.model.layers:
            pins.experts[layer] = dict.fromkeys(range(problem.model.experts), (worker,))
    return pins


def _keep_off_lacking_gpus(problem: Problem, pins: Pins) -> None:
    """A layer stays on the CPU if a GPU that it may go to lacks one of its operations. Its experts need not."""
    workers = problem.workers
    if not workers.gpus:
        return
    kept: dict[str, list[int]] = {}  # This has the layers that stay, by the backend that lacks something.
    for layer in range(problem.model.layers + 1):
        kinds = {workers.plans[worker].kind for worker in pins.layers.get(layer, workers.gpus)}
        for costs in problem.profiled.unrouted_costs(layer):
            for kind in kinds & costs.lacked_by:
                pins.layers[layer] = workers.cpus
                kept.setdefault(kind, []).append(layer)
    for kind, layers in kept.items():
        pins.notices.append(
            f"The {kind} backend lacks a part of layers {format_list(sorted(set(layers)))}, so those stay on the CPU. "
            "Their experts can still go to the GPU."
        )


def _group_named(problem: Problem, target: str, where: str) -> WorkerGroup:
    workers = problem.workers
    names = [plan.name for plan in workers.plans]
    if target in names:
        if names.index(target) in workers.on_later_hosts:
            raise InputError(f"{where} names {target!r}, which is on another host. Give that worker `blocks` instead.")
        return (names.index(target),)
    if target.lower() == "cpu":
        return workers.cpus
    gpu = _GPU_TARGET.fullmatch(target)
    if gpu and int(gpu[1]) < len(workers.gpus):
        return (list(workers.gpus)[int(gpu[1])],)
    choices = ", ".join(["CPU", *(f"CUDA{number}" for number in range(len(workers.gpus))), *names])
    raise InputError(f"{where} names {target!r:.70}, which this deployment does not have. It has {choices}.")


def _apply_rule(problem: Problem, pins: Pins, rule: Rule, where: str) -> None:
    layers = _numbers(rule.layers, problem.model.layers, "layer", where)
    experts = _numbers(rule.experts, problem.model.experts, "expert", where)
    named: set[int] = set()
    for name in rule.workers:
        named.update(_group_named(problem, name, where))
    takes_layers = rule.experts in (None, "none")

    # Only CPU workers divide one block's attention. With a GPU among the workers, each takes a run of the blocks.
    groups = [tuple(sorted(named))]
    if takes_layers and not named.isdisjoint(problem.workers.gpus):
        groups = [(worker,) for worker in sorted(named)]
    for index, group in enumerate(groups):
        for position in even_slice(len(layers), len(groups), index):
            pins.pin_experts(layers[position], experts, group)
            if takes_layers:
                pins.layers.setdefault(layers[position], group)


def _numbers(stated: tuple[int, ...] | str | None, count: int, what: str, where: str) -> tuple[int, ...]:
    if stated == "none":
        return ()
    if not isinstance(stated, tuple):
        return tuple(range(count))
    if stated[-1] >= count:
        raise InputError(f"{where} names {what} {stated[-1]}, but the model has {count}, counted from 0.")
    return stated


def _matches(patterns: list[str], names: list[str]) -> dict[str, set[str]]:
    import regex  # Unlike `re`, it can give up on a pattern that backtracks without end.

    deadline = time.monotonic() + _MATCHING_SECONDS
    matched = {}
    for pattern in patterns:
        try:
            search = regex.compile(pattern).search
            matched[pattern] = {name for name in names if search(name, timeout=max(1e-6, deadline - time.monotonic()))}
        except (TimeoutError, regex.error):
            raise InputError(f"-ot: {pattern!r:.70} cannot be matched in {_MATCHING_SECONDS} s. Simplify it.") from None
    return matched


class _Overrides:
    """Patterns name tensors, but a module's tensors work together. Each is honoured as nearly as that allows."""

    def __init__(self, problem: Problem, pins: Pins) -> None:
        self._problem = problem
        self._model = problem.model
        self._pins = pins
        overrides = problem.placement.override_tensor
        names = list(dict.fromkeys(["output.weight", *self._model.shapes()]))
        matched = _matches([pattern for pattern, _ in overrides], names)
        self._targets: dict[str, WorkerGroup] = {}  # The first pattern that matches a tensor decides.
        for pattern, target in overrides:
            group = _group_named(problem, target, "-ot")
            for name in matched[pattern]:
                self._targets.setdefault(name, group)
        for pattern, own_names in matched.items():
            if not own_names:
                pins.notices.append(f"-ot: no tensor's name matches {pattern!r:.70}.")

    def apply(self) -> None:
        overruled = []
        for layer in range(self._model.layers + 1):
            overruled += self._pin_layer(layer)
        for layer in self._model.routed_layers:
            self._pin_experts(layer)
        if overruled:
            self._pins.notices.append(
                f"-ot: {overruled[0]} and the like stay with the rest of their block's attention."
            )
        cpus = self._problem.workers.cpus
        if any(self._targets.get(name, cpus) != cpus for name in self._tensor_bytes(EMBEDDINGS, 0)):
            self._pins.notices.append("-ot: the embeddings stay with the CPU workers.")

    def _pin_layer(self, layer: int) -> list[str]:
        """The layer goes where most bytes of its first module are sent. Returns the tensors sent elsewhere."""
        kinds = [module.kind for module in self._model.modules_of(layer) if module.kind != EXPERTS]
        group = None
        if kinds:
            group, _ = self._bytes_by_target(kinds[0], layer).most_common(1)[0]
        if group:
            self._pins.layers[layer] = group
        names = [name for kind in kinds for name in self._tensor_bytes(kind, layer)]
        names += self._model.stage_shapes(layer)
        return [name for name in names if self._targets.get(name, group) != group]

    def _pin_experts(self, layer: int) -> None:
        """Gate, up and down are one operation. A target that is given some of them takes as many bytes in experts."""
        sizes = self._bytes_by_target(EXPERTS, layer)
        count = self._model.experts
        done = 0
        for group, size in sizes.items():
            first = round(count * done / sizes.total())
            done += size
            if group:
                self._pins.pin_experts(layer, range(first, round(count * done / sizes.total())), group)

    def _bytes_by_target(self, kind: str, layer: int) -> Counter[WorkerGroup | None]:
        sizes: Counter[WorkerGroup | None] = Counter()
        for name, size in self._tensor_bytes(kind, layer).items():
            sizes[self._targets.get(name)] += size
        return sizes

    def _tensor_bytes(self, kind: str, layer: int) -> dict[str, int]:
        """The output layer goes by its own name even where it is tied to the embeddings."""
        tensors = self._model.checkpoint.tensors
        sizes = {name: tensors[name].held_bytes for name in self._model.module_shapes(kind, layer)}
        return {"output.weight": sum(sizes.values())} if kind == OUTPUT else sizes
