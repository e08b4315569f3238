"""Decides what goes to GPUs: layers without their experts first, and then as many experts as there is room for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numoe.errors import InputError
from numoe.limits import divide_up
from numoe_orchestrator.config.deployment import Placement, Rule
from numoe_orchestrator.planner.dealing import runs_by_proportion, runs_within
from numoe_orchestrator.planner.expert_cache import first_cached_experts
from numoe_orchestrator.planner.memory import gpu_compute_bytes
from numoe_orchestrator.planner.pins import Pins, WorkerGroup
from numoe_orchestrator.planner.problem import Problem

_Owners = dict[int, int]  # This has the GPU worker of each layer that `gpu_layers` gives one, whatever is pinned.
_Experts = dict[int, list[int]]  # This has, by layer, the experts that go to the layer's owner.


@dataclass(frozen=True)
class LayerPlacement:
    layers: tuple[WorkerGroup, ...]  # These hold everything in each layer but its routed experts.
    experts: tuple[tuple[WorkerGroup, ...], ...]  # These are by block and expert.
    pages: int  # The GPUs have room for this many.
    settings: Placement  # These settings say just this, with nothing left to `auto`.
    cached_experts: tuple[tuple[int, ...], ...] = ()  # `ModelPlan` explains these.


class _Trial(NamedTuple):
    gpu_layers: int  # This many of the last layers go to GPUs.
    cpu_moe: int  # The blocks before this one keep their experts on the CPU.
    pages: int


class _Space(NamedTuple):
    """What a GPU has left for its KV cache."""

    free_bytes: int
    page_bytes: int


class GpuFiller:
    def __init__(self, problem: Problem, pins: Pins, streams: bool) -> None:
        self._problem = problem
        self._pins = pins
        self._placement = problem.placement
        self._gpus = problem.workers.gpus
        self._blocks = problem.model.layers
        self._is_auto = self._placement.cpu_moe == "auto" and self._placement.gpu_layers == "auto"

        self._layer_bytes = []
        self._page_bytes = []
        self._expert_bytes = []
        for layer in range(self._blocks + 1):
            graphs = problem.profiled.unrouted_costs(layer)
            self._layer_bytes.append(
                sum(costs.weight_bytes for costs in graphs) + problem.state_bytes(graphs, on_gpu=True)
            )
            self._page_bytes.append(problem.page_bytes(graphs, on_gpu=True))
            self._expert_bytes.append(divide_up(problem.profiled.routed_bytes(layer), max(1, problem.model.experts)))

        pinned = self._pinned_expert_bytes()
        self._capacities = {}
        for worker, gpu in self._gpus.items():
            set_aside = gpu_compute_bytes(problem, worker, streams) + pinned[worker] + problem.taken_on(worker).need(0)
            self._capacities[worker] = gpu.memory - set_aside

    def fill(self, wanted_pages: int, least_pages: int) -> LayerPlacement:
        """The context shrinks to `least_pages` before a layer leaves the GPUs. The result may not fit."""
        for trial in self._trials(wanted_pages, least_pages):
            owners = self._owners(trial)
            spaces = self._spaces(owners, trial)
            if all(space.free_bytes >= trial.pages * space.page_bytes for space in spaces.values()):
                break

        # What the layers leave goes to the KV cache, then to the cache of experts, and then to more experts.
        pages = self._pages_that_fit(spaces, trial, wanted_pages, least_pages)
        spare_bytes = {gpu: space.free_bytes - pages * space.page_bytes for gpu, space in spaces.items()}
        cache_bytes = {gpu: self._expert_cache_bytes(spare) for gpu, spare in spare_bytes.items()}
        if self._is_auto and trial.cpu_moe:
            experts = self._best_experts(owners, {gpu: spare_bytes[gpu] - cache_bytes[gpu] for gpu in spaces})
        else:
            experts = {layer: self._free_experts(layer) for layer in owners if trial.cpu_moe <= layer < self._blocks}

        layer_groups = self._layer_groups(owners)
        expert_groups = tuple(self._expert_groups(layer, owners, experts) for layer in range(self._blocks))
        settings = self._as_settings(trial.gpu_layers, owners, experts)
        if not self._placement.expert_cache:
            return LayerPlacement(layer_groups, expert_groups, pages, settings)
        cached_experts = first_cached_experts(self._problem, layer_groups, expert_groups, cache_bytes)
        return LayerPlacement(layer_groups, expert_groups, pages, settings, cached_experts)

    def _pages_that_fit(self, spaces: dict[int, _Space], trial: _Trial, wanted_pages: int, least_pages: int) -> int:
        """The context leaves room for a cache of experts whose size is stated, if any experts are on the CPU."""
        cache = self._placement.expert_cache
        stated_cache_bytes = cache if isinstance(cache, int) and trial.cpu_moe else 0
        pages = wanted_pages
        for space in spaces.values():
            if space.page_bytes:
                fitting = (space.free_bytes - stated_cache_bytes) // space.page_bytes
                pages = min(pages, max(least_pages, fitting))
        return pages

    def _expert_cache_bytes(self, spare_bytes: int) -> int:
        """With `auto`, the cache takes all that a GPU has to spare."""
        cache = self._placement.expert_cache or 0
        return spare_bytes if isinstance(cache, str) else min(spare_bytes, cache)

    def _trials(self, wanted_pages: int, least_pages: int) -> Iterator[_Trial]:
        """Yields what to try, with the most on the GPUs first."""
        gpu_layers = self._blocks + 1 if self._gpus else 0
        if isinstance(self._placement.gpu_layers, int):
            gpu_layers = min(gpu_layers, self._placement.gpu_layers)
        cpu_moe = self._blocks_with_cpu_experts()
        if self._is_auto:
            yield _Trial(gpu_layers, 0, wanted_pages)
        yield _Trial(gpu_layers, cpu_moe, wanted_pages)
        yield _Trial(gpu_layers, cpu_moe, least_pages)
        if self._placement.gpu_layers == "auto":
            for fewer in reversed(range(gpu_layers)):
                yield _Trial(fewer, cpu_moe, least_pages)

    def _blocks_with_cpu_experts(self) -> int:
        cpu_moe = self._placement.cpu_moe
        if cpu_moe is True or self._is_auto:
            return self._blocks
        return 0 if isinstance(cpu_moe, str) else int(cpu_moe)

    def _pinned_expert_bytes(self) -> Counter[int]:
        sizes: Counter[int] = Counter()
        for layer, groups in self._pins.experts.items():
            for group, count in Counter(groups.values()).items():
                for worker in group:
                    sizes[worker] += self._expert_bytes[layer] * count // len(group)
        return sizes

    def _owners(self, trial: _Trial) -> _Owners:
        gpus = list(self._gpus)
        proportions = self._placement.tensor_split
        if proportions and gpus and any(proportions[len(gpus) :]):
            raise InputError(f"-ts has {len(proportions)} proportions, for {len(gpus)} GPU workers.")
        if not trial.gpu_layers:
            return {}

        layers = range(self._blocks + 1 - trial.gpu_layers, self._blocks + 1)
        if proportions:
            takers = runs_by_proportion(len(layers), proportions)
        else:
            sizes = [self._movable_bytes(layer, trial) for layer in layers]
            capacities = [self._capacities[gpu] - trial.pages * self._problem.taken_on(gpu).page for gpu in gpus]
            takers = runs_within(sizes, capacities)
        return {layer: gpus[taker] for layer, taker in zip(layers, takers, strict=True)}

    def _movable_bytes(self, layer: int, trial: _Trial) -> int:
        """Returns the bytes of what is not pinned in a layer."""
        size = self._free_experts_bytes(layer, trial)
        if layer not in self._pins.layers:
            size += self._layer_bytes[layer] + trial.pages * self._page_bytes[layer]
        return size

    def _free_experts_bytes(self, layer: int, trial: _Trial) -> int:
        if layer < trial.cpu_moe:
            return 0
        count = self._problem.model.experts - len(self._pins.experts.get(layer, ()))
        return count * self._expert_bytes[layer]

    def _spaces(self, owners: _Owners, trial: _Trial) -> dict[int, _Space]:
        """Returns the space of each GPU that is given something."""
        holders = {layer: group[0] for layer, group in enumerate(self._layer_groups(owners)) if group[0] in self._gpus}
        used_gpus = (*owners.values(), *holders.values())
        free_bytes = {gpu: self._capacities[gpu] for gpu in used_gpus}
        page_bytes = {gpu: self._problem.taken_on(gpu).page for gpu in free_bytes}
        for layer, gpu in owners.items():
            free_bytes[gpu] -= self._free_experts_bytes(layer, trial)
        for layer, gpu in holders.items():
            free_bytes[gpu] -= self._layer_bytes[layer]
            page_bytes[gpu] += self._page_bytes[layer]
        return {gpu: _Space(free_bytes[gpu], page_bytes[gpu]) for gpu in free_bytes}

    def _free_experts(self, layer: int) -> list[int]:
        pinned = self._pins.experts.get(layer, {})
        return [expert for expert in range(self._problem.model.experts) if expert not in pinned]

    def _best_experts(self, owners: _Owners, free_bytes: dict[int, int]) -> _Experts:
        """Takes the most used experts. Without a profile it takes all of a block's, so the block needs no hand-off."""
        profiled = self._problem.profiled
        blocks = sorted(owners.keys() - {self._blocks}, reverse=True)
        candidates = [(layer, self._free_experts(layer)) for layer in blocks]
        if profiled.profile:
            singles = [(layer, expert) for layer, experts in candidates for expert in experts]
            singles.sort(key=lambda single: -profiled.chance(*single))
            candidates = [(layer, [expert]) for layer, expert in singles]

        chosen: _Experts = {}
        for layer, experts in candidates:
            free_bytes[owners[layer]] -= len(experts) * self._expert_bytes[layer]
            if free_bytes[owners[layer]] >= 0:
                chosen.setdefault(layer, []).extend(experts)
        return chosen

    def _layer_groups(self, owners: _Owners) -> tuple[WorkerGroup, ...]:
        groups = [self._problem.workers.cpus] * (self._blocks + 1)
        for layer, gpu in owners.items():
            groups[layer] = (gpu,)
        for layer, group in self._pins.layers.items():
            groups[layer] = group
        return tuple(groups)

    def _expert_groups(self, layer: int, owners: _Owners, experts: _Experts) -> tuple[WorkerGroup, ...]:
        groups = [self._problem.workers.cpus] * self._problem.model.experts
        for expert in experts.get(layer, ()):
            groups[expert] = (owners[layer],)
        for expert, group in self._pins.experts.get(layer, {}).items():
            groups[expert] = group
        return tuple(groups)

    def _as_settings(self, gpu_layers: int, owners: _Owners, experts: _Experts) -> Placement:
        """`cpu_moe` covers the blocks up to the last that leaves experts on the CPU. Rules place the others."""
        if not self._gpus:
            return self._placement
        blocks = owners.keys() - {self._blocks}
        incomplete = [layer for layer in blocks if len(experts.get(layer, ())) != len(self._free_experts(layer))]
        cpu_blocks = max(incomplete, default=-1) + 1
        cpu_moe: bool | int = cpu_blocks
        if cpu_blocks == self._blocks:
            cpu_moe = True
        elif not cpu_blocks:
            cpu_moe = False

        rules = list(self._placement.rules)
        for layer, chosen in sorted(experts.items()):
            if layer < cpu_blocks and chosen:
                name = self._problem.workers.plans[owners[layer]].name
                rules.append(Rule(layers=(layer,), experts=tuple(chosen), workers=(name,)))

        tensor_split = self._placement.tensor_split
        if not tensor_split and gpu_layers and len(self._gpus) > 1:
            layer_counts = Counter(owners.values())
            tensor_split = tuple(layer_counts[gpu] for gpu in self._gpus)
        return self._placement.changed(
            gpu_layers=gpu_layers, cpu_moe=cpu_moe, tensor_split=tensor_split, rules=tuple(rules)
        )
