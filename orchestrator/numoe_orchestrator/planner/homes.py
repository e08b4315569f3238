"""Decides what goes to GPUs: attention first, and then as many experts as there is room for."""

from collections import Counter
from dataclasses import dataclass

from numoe.errors import InputError
from numoe_orchestrator.config.deployment import Placement, Rule
from numoe_orchestrator.planner import memory
from numoe_orchestrator.planner.context import page_bytes, slot_bytes
from numoe_orchestrator.planner.dealing import runs_by_proportion, runs_within
from numoe_orchestrator.planner.pins import Home, Pins
from numoe_orchestrator.planner.problem import Problem


@dataclass(frozen=True)
class Homes:
    blocks: tuple[Home, ...]  # of their attention, norms and routers; the output layer is the last
    experts: tuple[tuple[Home, ...], ...]  # by block and expert
    pages: int  # as many as the GPUs have room for
    placement: Placement  # that says just this


class GpuFiller:
    def __init__(self, problem: Problem, pins: Pins, streams: bool) -> None:
        self._problem, self._pins, self._streams = problem, pins, streams
        self._placement, self._gpus, c = problem.placement, problem.crew.gpus, problem.config
        groups, self._last = problem.subject.groups, c.layers
        self._block_bytes = [
            problem.subject.unrouted_bytes(n) + problem.slots * slot_bytes(problem, n) for n in range(c.layers + 1)
        ]
        self._page_bytes = [page_bytes(problem, layer, on_gpu=True) for layer in range(c.layers + 1)]
        self._expert_bytes = [-(-groups["experts", layer].bytes // max(1, c.experts)) for layer in range(c.layers)]
        self._compute = {gpu: memory.gpu_compute(problem, gpu, streams) for gpu in self._gpus}
        self._pinned: Counter[int] = Counter()
        for layer, homes in pins.experts.items():
            for home, count in Counter(homes.values()).items():
                for worker in home:
                    self._pinned[worker] += self._expert_bytes[layer] * count // len(home)

    def fill(self, wanted: int, least: int) -> Homes:
        """The context shrinks to `least` pages before a block leaves the GPUs. The result may not fit."""
        given, cpu_moe, blocks = self._placement.gpu_layers, self._placement.cpu_moe, self._last + 1
        is_auto = cpu_moe == "auto" and given == "auto"
        first = self._last if cpu_moe is True or is_auto else 0 if isinstance(cpu_moe, str) else int(cpu_moe)
        count = 0 if not self._gpus else min(given, blocks) if isinstance(given, int) else blocks
        trials = [(count, 0, wanted)] * is_auto + [(count, first, wanted), (count, first, least)]
        trials += [(fewer, first, least) for fewer in reversed(range(count)) if given == "auto"]
        for count, first, pages in trials:
            owners = self._owners(count, first, pages)
            room, page = self._room(owners, first)
            if all(room[gpu] >= pages * page[gpu] for gpu in room):
                break
        pages = min([wanted, *(max(least, room[gpu] // page[gpu]) for gpu in room if page[gpu])])
        chosen = {layer: self._free_experts(layer) for layer in owners if first <= layer < self._last}
        if is_auto and first:
            chosen = self._best_experts(owners, {gpu: room[gpu] - pages * page[gpu] for gpu in room})
        return self._homes(count, owners, chosen, pages)

    def _owners(self, count: int, first: int, pages: int) -> dict[int, int]:
        """The GPU of each block that `gpu_layers` gives one, pins aside. Blocks from `first` on bring their experts."""
        layers, gpus, proportions = (
            range(self._last + 1 - count, self._last + 1),
            list(self._gpus),
            self._placement.tensor_split,
        )
        if proportions and any(proportions[len(gpus) :]) and gpus:
            raise InputError(f"-ts has {len(proportions)} proportions, for {len(gpus)} GPU workers.")
        if not count:
            takers = []
        elif proportions:
            takers = runs_by_proportion(count, proportions)
        else:
            costs = [
                self._experts_bytes(n, first)
                + (n not in self._pins.blocks) * (self._block_bytes[n] + pages * self._page_bytes[n])
                for n in layers
            ]
            takers = runs_within(
                costs, [self._capacity(gpu) - pages * self._problem.taken_on(gpu).page for gpu in gpus]
            )
        return dict(zip(layers, (gpus[taker] for taker in takers), strict=True))

    def _blocks(self, owners: dict[int, int]) -> dict[int, Home]:
        return {layer: (gpu,) for layer, gpu in owners.items()} | self._pins.blocks

    def _capacity(self, gpu: int) -> int:
        return self._gpus[gpu].memory - self._compute[gpu] - self._pinned[gpu] - self._problem.taken_on(gpu).need(0)

    def _experts_bytes(self, layer: int, first: int) -> int:
        free = self._problem.config.experts - len(self._pins.experts.get(layer, ()))
        return free * self._expert_bytes[layer] if first <= layer < self._last else 0

    def _room(self, owners: dict[int, int], first: int) -> tuple[dict[int, int], dict[int, int]]:
        """For each GPU that is given a block: the bytes that weights leave, and those that a page takes."""
        blocks = {layer: home[0] for layer, home in self._blocks(owners).items() if home[0] in self._gpus}
        room = {gpu: self._capacity(gpu) for gpu in (*owners.values(), *blocks.values())}
        page = {gpu: self._problem.taken_on(gpu).page for gpu in room}
        for layer, gpu in owners.items():
            room[gpu] -= self._experts_bytes(layer, first)
        for layer, gpu in blocks.items():
            room[gpu] -= self._block_bytes[layer]
            page[gpu] += self._page_bytes[layer]
        return room, page

    def _free_experts(self, layer: int) -> list[int]:
        pinned = self._pins.experts.get(layer, {})
        return [expert for expert in range(self._problem.config.experts) if expert not in pinned]

    def _best_experts(self, owners: dict[int, int], room: dict[int, int]) -> dict[int, list[int]]:
        """The most used ones. Without a profile, whole blocks' from the last on: those then need no hand-off."""
        layers, subject = sorted(owners.keys() - {self._last}, reverse=True), self._problem.subject
        lots = [(layer, self._free_experts(layer)) for layer in layers]
        if subject.profile:
            singles = [(layer, [expert]) for layer, experts in lots for expert in experts]
            lots = sorted(singles, key=lambda lot: -subject.chances[lot[0]][lot[1][0]])
        chosen: dict[int, list[int]] = {}
        for layer, experts in lots:
            room[owners[layer]] -= len(experts) * self._expert_bytes[layer]
            if room[owners[layer]] >= 0:
                chosen.setdefault(layer, []).extend(experts)
        return chosen

    def _homes(self, count: int, owners: dict[int, int], chosen: dict[int, list[int]], pages: int) -> Homes:
        cpus, pins, every = self._problem.crew.cpus, self._pins, range(self._problem.config.experts)
        blocks, experts = (dict.fromkeys(range(self._last + 1), cpus) | self._blocks(owners)).values(), []
        for layer in range(self._last):
            placed: dict[int, Home] = dict.fromkeys(chosen[layer], (owners[layer],)) if layer in chosen else {}
            placed |= pins.experts.get(layer, {})
            experts.append(tuple(placed.get(expert, cpus) for expert in every) if placed else (cpus,) * len(every))
        return Homes(tuple(blocks), tuple(experts), pages, self._as_placement(count, owners, chosen))

    def _as_placement(self, count: int, owners: dict[int, int], chosen: dict[int, list[int]]) -> Placement:
        if not self._gpus:
            return self._placement
        first = self._last
        while first and (
            first - 1 not in owners or len(chosen.get(first - 1, ())) == len(self._free_experts(first - 1))
        ):
            first -= 1
        rules = [
            Rule(layers=(layer,), experts=tuple(experts), workers=(self._problem.crew.workers[owners[layer]].name,))
            for layer, experts in sorted(chosen.items())
            if layer < first and experts
        ]
        counts = tuple(list(owners.values()).count(gpu) for gpu in self._gpus)
        return self._placement.changed(
            gpu_layers=count,
            cpu_moe=first == self._last or first or False,
            tensor_split=self._placement.tensor_split or (counts if count and len(counts) > 1 else None),
            rules=(*self._placement.rules, *rules),
        )
