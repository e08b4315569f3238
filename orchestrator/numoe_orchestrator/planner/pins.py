"""What `-ot` and the rules place by name. Everything else is left to `gpu_layers` and `cpu_moe`."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field

from numoe.errors import InputError
from numoe.plan import even_part
from numoe_orchestrator.config.deployment import Rule
from numoe_orchestrator.planner.hosts import far_blocks
from numoe_orchestrator.planner.problem import Group, Problem

Home = tuple[int, ...]  # the workers that hold something between them

_MATCHING_SECONDS = 3
_GPU_TARGET = re.compile(r"(?:cuda|vulkan|webgpu|rocm|sycl|gpu)([0-9]{1,4})", re.ASCII | re.IGNORECASE)


@dataclass
class Pins:
    blocks: dict[int, Home] = field(default_factory=dict)  # all but their experts; the output layer is the last
    experts: dict[int, dict[int, Home]] = field(default_factory=dict)  # by block and expert
    notices: list[str] = field(default_factory=list)

    def pin_experts(self, layer: int, experts: range | tuple[int, ...], home: Home) -> None:
        self.experts[layer] = dict.fromkeys(experts, home) | self.experts.get(layer, {})


def read_pins(problem: Problem) -> Pins:
    pins = Pins()
    if problem.placement.override_tensor:
        _Overrides(problem, pins).apply()
    for number, rule in enumerate(problem.placement.rules, 1):
        _apply_rule(problem, pins, rule, f"Rule {number}")
    for layer, worker in far_blocks(problem).items():
        pins.blocks[layer] = (worker,)
        if layer < problem.config.layers:
            pins.experts[layer] = dict.fromkeys(range(problem.config.experts), (worker,))
    return pins


def _home(problem: Problem, target: str, where: str) -> Home:
    crew, names = problem.crew, [worker.name for worker in problem.crew.workers]
    if target in names and names.index(target) in crew.far:
        raise InputError(f"{where} names {target!r}, which is on another host. Give that worker `blocks` instead.")
    if target in names:
        return (names.index(target),)
    if target.lower() == "cpu":
        return crew.cpus
    if (match := _GPU_TARGET.fullmatch(target)) and int(match[1]) < len(crew.gpus):
        return (list(crew.gpus)[int(match[1])],)
    choices = ", ".join(["CPU", *(f"CUDA{number}" for number in range(len(crew.gpus))), *names])
    raise InputError(f"{where} names {target!r:.70}, which this deployment does not have. It has {choices}.")


def _apply_rule(problem: Problem, pins: Pins, rule: Rule, where: str) -> None:
    def chosen(numbers: tuple[int, ...] | str | None, count: int, what: str) -> tuple[int, ...]:
        if not isinstance(numbers, tuple):
            return () if numbers == "none" else tuple(range(count))
        if numbers[-1] >= count:
            raise InputError(f"{where} names {what} {numbers[-1]}, but the model has {count}, counted from 0.")
        return numbers

    layers = chosen(rule.layers, problem.config.layers, "layer")
    experts = chosen(rule.experts, problem.config.experts, "expert")
    home = tuple(sorted({worker for name in rule.workers for worker in _home(problem, name, where)}))
    takes_blocks = rule.experts in (None, "none")
    # Only CPU workers divide one block's attention. With a GPU among the workers, each takes a run of the blocks.
    turns = [(worker,) for worker in home] if takes_blocks and problem.crew.gpus.keys() & home else [home]
    for index, turn in enumerate(turns):
        for layer in (layers[i] for i in even_part(len(layers), len(turns), index)):
            pins.pin_experts(layer, experts, turn)
            if takes_blocks:
                pins.blocks.setdefault(layer, turn)


def _matches(patterns: list[str], names: list[str]) -> dict[str, set[str]]:
    import regex  # Unlike `re`, it can give up on a pattern that backtracks without end.

    deadline, matched = time.monotonic() + _MATCHING_SECONDS, {}
    for pattern in patterns:
        try:
            search = regex.compile(pattern).search
            matched[pattern] = {name for name in names if search(name, timeout=max(1e-6, deadline - time.monotonic()))}
        except (TimeoutError, regex.error):
            raise InputError(f"-ot: {pattern!r:.70} cannot be matched in {_MATCHING_SECONDS} s. Simplify it.") from None
    return matched


class _Overrides:
    """Patterns name tensors, but a sublayer's tensors work together. Each is honoured as nearly as that allows."""

    def __init__(self, problem: Problem, pins: Pins) -> None:
        self._problem, self._pins, self._groups = problem, pins, problem.subject.groups
        overrides = problem.placement.override_tensor
        names = [name for group in self._groups.values() for name in group.tensors]
        matched = _matches([pattern for pattern, _ in overrides], names)
        homes = [(matched[pattern], _home(problem, target, "-ot")) for pattern, target in overrides]
        self._homes = {name: next((home for own, home in homes if name in own), None) for name in names}
        unused = [pattern for pattern, own in matched.items() if not own]
        pins.notices += [f"-ot: no tensor's name matches {pattern!r:.70}." for pattern in unused]

    def apply(self) -> None:
        last, moved = self._problem.config.layers, []
        for layer in range(last + 1):
            group = self._groups["attention" if layer < last else "output", layer]
            home = self._bytes_by_home(group).most_common(1)[0][0]
            if home:
                self._pins.blocks[layer] = home
            together = (*group.tensors, *self._groups["stage", layer].tensors, *self._groups["dense", layer].tensors)
            moved += [name for name in together if self._homes[name] not in (None, home)]
            if layer < last:
                self._pin_experts(layer)
        if moved:
            self._pins.notices.append(f"-ot: {moved[0]} and the like stay with the rest of their block's attention.")
        if self._homes["token_embd.weight"] not in (None, self._problem.crew.cpus):
            self._pins.notices.append("-ot: the embeddings stay with the CPU workers.")

    def _pin_experts(self, layer: int) -> None:
        """Gate, up and down are one operation. A target that is given some of them takes as many bytes in experts."""
        group, count, done = self._groups["experts", layer], self._problem.config.experts, 0
        for home, size in self._bytes_by_home(group).items():
            if home:
                experts = range(round(count * done / group.bytes), round(count * (done + size) / group.bytes))
                self._pins.pin_experts(layer, experts, home)
            done += size

    def _bytes_by_home(self, group: Group) -> Counter[Home | None]:
        sizes: Counter[Home | None] = Counter()
        for name, tensor in group.tensors.items():
            sizes[self._homes[name]] += tensor.held_bytes
        return sizes
