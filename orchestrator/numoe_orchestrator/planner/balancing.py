"""Sizes the CPU workers' shards, so that they follow the workers' bandwidth and stay within the memory budgets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from numoe.limits import LEAST_PARTITION_TOKENS, PAGE_TOKENS, pages_for
from numoe.plan import Buffer, ModelPlan
from numoe_orchestrator.config.deployment import Placement
from numoe_orchestrator.planner.budgets import MemoryBudget, Shortfall
from numoe_orchestrator.planner.layer_placement import LayerPlacement
from numoe_orchestrator.planner.memory import usage_of
from numoe_orchestrator.planner.problem import Problem
from numoe_orchestrator.planner.shards import Sharder
from numoe_orchestrator.planner.usage import Usage

_REBALANCINGS = 6


@dataclass(frozen=True)
class Fit:
    plan: ModelPlan
    usage: tuple[Usage, ...]
    placement: Placement
    notices: tuple[str, ...] = ()


def can_shed(problem: Problem, budget: MemoryBudget) -> bool:
    """Says whether there are other CPU workers to take weights from those of this budget."""
    return not budget.is_gpu and set(budget.workers) < set(problem.workers.cpus)


def balance(
    problem: Problem, layers: LayerPlacement, buffer: Buffer, split: str, budgets: list[MemoryBudget], least_pages: int
) -> Fit:
    """Workers get shards that follow their bandwidth, and smaller ones where their memory is too small for that."""
    proportions = [rates.bandwidth for rates in problem.workers.rates]
    shortfalls = []
    for attempt in range(_REBALANCINGS):
        sharder = Sharder(problem, layers, split, proportions)
        plan = sharder.make_plan(buffer)
        own_usage = usage_of(problem, plan)
        usage = _with_taken(problem, own_usage)
        exceeded = [budget for budget in budgets if budget.pages(usage, least_pages) < least_pages]
        if not exceeded:
            pages = min(budget.pages(usage, layers.pages) for budget in budgets)
            plan = replace(plan, pages=pages, step_rows=min(plan.step_rows, pages * PAGE_TOKENS))
            if problem.frees_windows:
                plan = replace(plan, window_pages=problem.window_pages(pages), window=problem.model.longest_window)
            no_host = (buffer != "host") if problem.workers.gpus else problem.placement.no_host
            fit = Fit(plan, own_usage, layers.settings.changed(split=split, no_host=no_host))
            return _with_divided_contexts(problem, fit, sharder, budgets)

        shortfalls.append(Shortfall(exceeded[0], exceeded[0].need(usage, least_pages)))
        if not all(can_shed(problem, budget) for budget in exceeded):
            raise shortfalls[-1]
        for budget in exceeded:
            fixed = sum(usage[worker].compute for worker in budget.workers)
            fitting = (budget.size - fixed) / max(1, budget.need(usage, least_pages) - fixed)
            margin = 0.002 * 2**attempt  # Shards come in whole units, so the exact fraction may not be enough.
            _shed(proportions, budget, max(0.01, fitting - margin), problem.workers.cpus)
    raise shortfalls[0]


def _with_taken(problem: Problem, own_usage: Sequence[Usage]) -> list[Usage]:
    """Adds to each worker's usage what other models take on that worker."""
    return [own + problem.taken_on(worker) for worker, own in enumerate(own_usage)]


def _with_divided_contexts(problem: Problem, fit: Fit, sharder: Sharder, budgets: list[MemoryBudget]) -> Fit:
    """Each worker that divides a context holds its heads' whole KV cache. So this is done only if no page is lost."""
    plan = sharder.divide_contexts(fit.plan)
    if plan == fit.plan or plan.pages <= pages_for(LEAST_PARTITION_TOKENS):
        return fit
    own_usage = usage_of(problem, plan)
    usage = _with_taken(problem, own_usage)
    if any(budget.pages(usage, plan.pages) < plan.pages for budget in budgets):
        return fit
    return replace(fit, plan=plan, usage=own_usage)


def _shed(proportions: list[float], budget: MemoryBudget, kept: float, cpus: tuple[int, ...]) -> None:
    """Lowers the proportions of the budget's workers, so that they keep the fraction `kept` of their weights."""
    fraction = sum(proportions[worker] for worker in budget.workers) / sum(proportions[worker] for worker in cpus)
    for worker in budget.workers:
        proportions[worker] *= max(1e-6, kept * (1 - fraction) / (1 - kept * fraction))
