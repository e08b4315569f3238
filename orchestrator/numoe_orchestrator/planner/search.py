"""Tries each choice that is left to `auto`, fits it to the memory, and keeps the fastest."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from numoe.limits import MAX_STEP_ROWS, PAGE_TOKENS, pages_for
from numoe.plan import Buffer, ModelPlan
from numoe_orchestrator.config.choices import SPLITS
from numoe_orchestrator.planner.balancing import Fit, balance, can_shed
from numoe_orchestrator.planner.budgets import Shortfall, budgets_of
from numoe_orchestrator.planner.gpu_choices import other_uses_of_gpus
from numoe_orchestrator.planner.layer_placement import GpuFiller
from numoe_orchestrator.planner.pins import Pins, read_pins
from numoe_orchestrator.planner.problem import USEFUL_CONTEXT, Problem
from numoe_orchestrator.planner.speed import PROMPT, CostModel

_CLEARLY_FASTER = 0.97  # A later choice must take less than this fraction of the time. The cost model is no finer.
_SHORTEST_STREAMED_STEP = 32
_AMPLE_CONTEXT = 32768  # A faster use of the GPUs may shorten a default context to this.
_RESIDENT_STEPS = 128  # The fraction of the experts that stays in memory is a multiple of one over this.


class _Concession(NamedTuple):
    """How far a plan may give way in order to fit."""

    most_pages: int
    least_pages: int
    may_spill: bool


def best_fit(problem: Problem) -> Fit:
    pins = read_pins(problem)
    fits = _fits_in_memory_or_not(problem, pins)
    least_pages = min(fits[0].plan.pages, pages_for(_AMPLE_CONTEXT))
    for placement in other_uses_of_gpus(problem):
        with suppress(Shortfall):
            other = replace(problem, placement=placement)
            fits += [fit for fit in _fits_in_memory_or_not(other, read_pins(other)) if fit.plan.pages >= least_pages]
    fits = [_with_offload_rows(problem, fit) for fit in fits]
    if len(fits) > 1:
        seconds = [CostModel(problem, fit.plan).request_seconds() for fit in fits]
        fits = [fit for fit, taken in zip(fits, seconds, strict=True) if _CLEARLY_FASTER * taken <= min(seconds)]
    return replace(fits[0], notices=tuple(pins.notices))


def _fits_in_memory_or_not(problem: Problem, pins: Pins) -> list[Fit]:
    """Returns the choices that fit in memory, or else a plan that leaves some experts on the disk."""
    try:
        return list(_fits_with_either_pool(problem, pins))
    except Shortfall as shortfall:
        fit = None if shortfall.budget.is_gpu else _fit_with_experts_on_disk(problem, pins)
        if fit is None:
            raise
        return [fit]


def _fit_with_experts_on_disk(problem: Problem, pins: Pins) -> Fit | None:
    """This is for weights that are too large. Where a shorter context or another setting would do, the user is told."""
    placement = problem.placement
    can_read = problem.model.can_read_experts and not problem.is_draft and not problem.workers.hosts
    if not can_read or placement.no_host is False or not placement.repack:
        return None
    useful_context = min(USEFUL_CONTEXT, problem.pages * PAGE_TOKENS)
    plainest = placement.changed(split="auto", rules=(), override_tensor=())
    if does_fit(replace(problem, settings=problem.settings.changed(context=useful_context), placement=plainest)):
        return None

    # A worker that had a slice of every expert would read most of each.
    split = "experts" if placement.split == "auto" else placement.split
    settings = problem.settings.changed(context=problem.settings.context or useful_context)
    problem = replace(problem, settings=settings, placement=placement.changed(split=split, no_host=True))

    def fit_at(step: int) -> Fit | None:
        try:
            return next(_fits_with_either_pool(replace(problem, resident_fraction=step / _RESIDENT_STEPS), pins))
        except Shortfall:
            return None

    # Every expert of one block must fit, even of the largest.
    sizes = [problem.profiled.routed_bytes(layer) for layer in problem.model.routed_layers]
    steps = range(math.ceil(_RESIDENT_STEPS * max(sizes) / sum(sizes)), _RESIDENT_STEPS)
    fitting = bisect_left(steps, True, key=lambda step: fit_at(step) is None)
    # The last step is left to the system, which needs some memory for its cache of files.
    return fit_at(steps[max(0, fitting - 2)]) if fitting else None


def does_fit(problem: Problem) -> bool:
    try:
        next(_fits_with_either_pool(problem, read_pins(problem)))
    except Shortfall:
        return False
    return True


def _fits_with_either_pool(problem: Problem, pins: Pins) -> Iterator[Fit]:
    """A pool for the windows makes a long context cheap, but a short one dear. The longer contexts come first."""
    if not problem.can_free_windows:
        yield from _fits(problem, pins)
        return
    fits: list[Fit] = []
    shortfalls = []
    for frees_windows in (True, False):
        try:
            fits += _fits(replace(problem, frees_windows=frees_windows), pins)
        except Shortfall as shortfall:
            shortfalls.append(shortfall)
    if not fits:
        raise min(shortfalls, key=lambda shortfall: shortfall.need)
    useful_pages = min(pages_for(USEFUL_CONTEXT), max(fit.plan.pages for fit in fits))
    useful_fits = [fit for fit in fits if fit.plan.pages >= useful_pages]
    yield from sorted(useful_fits, key=lambda fit: -fit.plan.pages)


def _fits(problem: Problem, pins: Pins) -> Iterator[Fit]:
    """Yields the choices that fit with the least concession. If none fits at all, it raises a `Shortfall`."""
    for concession in _concessions(problem):
        budgets = budgets_of(problem, concession.may_spill)
        shortfalls = []
        has_found = False
        for buffer in _buffers(problem):
            filler = GpuFiller(problem, pins, streams=buffer == "host")
            layers = filler.fill(concession.most_pages, concession.least_pages)
            for split in _splits(problem):
                try:
                    yield balance(problem, layers, buffer, split, budgets, concession.least_pages)
                    has_found = True
                except Shortfall as shortfall:
                    shortfalls.append(shortfall)
                    if not can_shed(problem, shortfall.budget):
                        break  # No other split would help.
        if has_found:
            return
    raise shortfalls[0]


def _concessions(problem: Problem) -> Iterator[_Concession]:
    """A context that the user has stated never shrinks."""
    wanted = problem.pages
    useful = min(wanted, pages_for(USEFUL_CONTEXT))
    ranges = [(wanted, wanted)] if problem.settings.context else [(wanted, useful), (useful, useful), (useful, 1)]
    can_spill = any(node.spill_memory for node in problem.workers.hardware.nodes)
    for most, least in dict.fromkeys(ranges):
        yield _Concession(most, least, may_spill=False)
        if can_spill:
            yield _Concession(most, least, may_spill=True)


def _buffers(problem: Problem) -> list[Buffer]:
    placement = problem.placement
    if not placement.repack:
        return ["mapped"]
    if not problem.workers.gpus or placement.no_host is True:
        return ["packed"]
    return ["packed", "host"] if placement.no_host == "auto" else ["host"]


def _splits(problem: Problem) -> Sequence[str]:
    if problem.placement.split != "auto":
        return [problem.placement.split]
    return SPLITS if len(problem.workers.cpus) > 1 else SPLITS[:1]


def _with_offload_rows(problem: Problem, fit: Fit) -> Fit:
    if not any(shard.streamed for shard in fit.plan.shards):
        return fit
    rows = problem.placement.offload_rows
    if isinstance(rows, str):
        rows = _fewest_rows_to_stream(problem, fit.plan)
    plan = replace(fit.plan, offload_rows=min(max(1, rows), MAX_STEP_ROWS + 1))
    return replace(fit, plan=plan, placement=fit.placement.changed(offload_rows=rows))


def _fewest_rows_to_stream(problem: Problem, plan: ModelPlan) -> int:
    """If streaming never wins, whoever asks for it anyway gets it for a benchmark's prompt."""
    costs = CostModel(problem, plan)
    rows = _SHORTEST_STREAMED_STEP
    while rows <= plan.step_rows:
        if costs.step_seconds(rows, rows, streams=True) < costs.step_seconds(rows, rows, streams=False):
            return rows
        rows *= 2
    return min(plan.step_rows, PROMPT)
