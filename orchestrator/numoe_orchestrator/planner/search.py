"""Tries each choice that is left to `auto`, fits it to the memory, and keeps the fastest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from numoe.plan import MAX_STEP_ROWS, PAGE_TOKENS, Buffer, ModelPlan, pages_for
from numoe_orchestrator.config.choices import SPLITS
from numoe_orchestrator.config.deployment import Placement
from numoe_orchestrator.planner.homes import GpuFiller, Homes
from numoe_orchestrator.planner.memory import Budget, Shortfall, budgets_of, usage_of
from numoe_orchestrator.planner.pins import Pins, read_pins
from numoe_orchestrator.planner.problem import USEFUL_CONTEXT, Problem
from numoe_orchestrator.planner.shares import Cutter
from numoe_orchestrator.planner.speed import PROMPT, CostModel
from numoe_orchestrator.planner.usage import Usage

_REBALANCINGS = 6
_CLEARLY = 0.97  # A later choice must be this much faster. The model is no finer than that.


@dataclass(frozen=True)
class Fit:
    model: ModelPlan
    usage: tuple[Usage, ...]
    placement: Placement
    notices: tuple[str, ...] = ()


def best_fit(problem: Problem) -> Fit:
    pins = read_pins(problem)
    fits = list(_fits(problem, pins))
    if len(fits) > 1 or fits[0].model.buffer == "host":
        fits = [_with_offload_rows(problem, fit) for fit in fits]
        seconds = [CostModel(problem, fit.model).request_seconds() for fit in fits]
        fits = [fit for fit, taken in zip(fits, seconds, strict=True) if _CLEARLY * taken <= min(seconds)]
    return replace(fits[0], notices=tuple(pins.notices))


def does_fit(problem: Problem) -> bool:
    try:
        return bool(next(_fits(problem, read_pins(problem))))
    except Shortfall:
        return False


def _fits(problem: Problem, pins: Pins) -> Iterator[Fit]:
    """The choices that fit with the least giving way. If none fits at all, this raises the first one's shortfall."""
    placement, crew, wanted = problem.placement, problem.crew, problem.pages
    useful = min(wanted, pages_for(USEFUL_CONTEXT))
    contexts = [(wanted, wanted)] if problem.model.context else [(wanted, useful), (useful, useful), (useful, 1)]
    spills = (False, True) if any(node.spill_memory for node in crew.hardware.nodes) else (False,)
    splits = [placement.split] if placement.split != "auto" else SPLITS[: 1 if len(crew.cpus) == 1 else None]
    for most, least, may_spill in ((*context, spill) for context in dict.fromkeys(contexts) for spill in spills):
        budgets, shortfalls, found = budgets_of(problem, may_spill), [], False
        for buffer in _buffers(problem):
            homes = GpuFiller(problem, pins, buffer == "host").fill(most, least)
            for split in splits:
                try:
                    yield _balance(problem, homes, buffer, split, budgets, least)
                    found = True
                except Shortfall as shortfall:
                    shortfalls.append(shortfall)
                    if not _can_shed(problem, shortfall.budget):
                        break
        if found:
            return
    raise shortfalls[0]


def _buffers(problem: Problem) -> list[Buffer]:
    placement = problem.placement
    if not placement.repack:
        return ["mapped"]
    if not problem.crew.gpus or placement.no_host is True:
        return ["packed"]
    return ["packed", "host"] if placement.no_host == "auto" else ["host"]


def _can_shed(problem: Problem, budget: Budget) -> bool:
    return not budget.is_gpu and set(budget.workers) < set(problem.crew.cpus)


def _balance(problem: Problem, homes: Homes, buffer: Buffer, split: str, budgets: list[Budget], least: int) -> Fit:
    """Workers get parts that follow their bandwidth, and less where their memory is too small for that."""
    weights, shortfalls = [rates.bandwidth for rates in problem.crew.rates], []
    for attempt in range(_REBALANCINGS):
        model = Cutter(problem, homes, split, weights).cut(buffer)
        own = usage_of(problem, model)
        usage = [mine + problem.taken_on(worker) for worker, mine in enumerate(own)]
        over = [budget for budget in budgets if budget.pages(usage, least) < least]
        if not over:
            pages = min(budget.pages(usage, homes.pages) for budget in budgets)
            no_host = buffer != "host" if problem.crew.gpus else problem.placement.no_host
            model = replace(model, pages=pages, step_rows=min(model.step_rows, pages * PAGE_TOKENS))
            return Fit(model, own, homes.placement.changed(split=split, no_host=no_host))
        shortfalls.append(Shortfall(over[0], over[0].need(usage, least)))
        if not all(_can_shed(problem, budget) for budget in over):
            raise shortfalls[-1]
        for budget in over:
            fixed = sum(usage[worker].compute for worker in budget.workers)
            kept = max(0.01, (budget.size - fixed) / max(1, budget.need(usage, least) - fixed) - 0.002 * 2**attempt)
            _shed(weights, budget, kept, problem.crew.cpus)
    raise shortfalls[0]


def _shed(weights: list[float], budget: Budget, kept: float, cpus: tuple[int, ...]) -> None:
    """Lowers the budget's workers' part of the whole to `kept` of what it is."""
    part = sum(weights[worker] for worker in budget.workers) / sum(weights[worker] for worker in cpus)
    for worker in budget.workers:
        weights[worker] *= max(1e-6, kept * (1 - part) / (1 - kept * part))


def _with_offload_rows(problem: Problem, fit: Fit) -> Fit:
    """If streaming never wins, whoever asks for it anyway gets it for a benchmark's prompt."""
    if not any(shard.streamed for shard in fit.model.shards):
        return fit
    rows = problem.placement.offload_rows
    if isinstance(rows, str):
        costs, most = CostModel(problem, fit.model), fit.model.step_rows
        lengths = (1 << power for power in range(5, most.bit_length()))
        wins = (n for n in lengths if costs.step_seconds(n, n, streams=True) < costs.step_seconds(n, n, streams=False))
        rows = next(wins, min(most, PROMPT))
    model = replace(fit.model, offload_rows=min(max(1, rows), MAX_STEP_ROWS + 1))
    return replace(fit, model=model, placement=fit.placement.changed(offload_rows=rows))
