"""Finds the nearest setting that fits, for a model that does not. A setting has been planned before it is offered."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from numoe.limits import PAGE_TOKENS
from numoe_orchestrator.planner.budgets import Shortfall
from numoe_orchestrator.planner.problem import USEFUL_CONTEXT, Problem
from numoe_orchestrator.planner.search import does_fit

_SHORT_STEP_ROWS = 256


def nearest_setting(problem: Problem, shortfall: Shortfall) -> str:
    on_gpu = shortfall.budget.is_gpu
    setting = next(_fitting_settings(problem, on_gpu), None)
    advice = f"{setting} fits." if setting else "No one setting makes it fit. Use a smaller quantisation."
    if problem.workers.hardware.is_wsl and not on_gpu:
        advice += " WSL gets half the RAM unless .wslconfig says more."
    return advice


def _fitting_settings(problem: Problem, on_gpu: bool) -> Iterator[str]:
    """Yields the settings that make the model fit. Those that give up the least come first."""
    blocks = problem.model.layers
    if on_gpu and problem.placement.cpu_moe is not True:
        cpu_moe = _first_that_fits(range(1, blocks + 1), lambda count: _placed(problem, cpu_moe=count))
        if cpu_moe:
            yield f"{'--n-cpu-moe-draft' if problem.is_draft else '--n-cpu-moe'} {cpu_moe}"

    wanted_context = problem.pages * PAGE_TOKENS
    context = None
    if problem.settings.context:
        context = _first_that_fits(range(wanted_context, 0, -PAGE_TOKENS), lambda size: _sized(problem, context=size))
    if context and context >= min(USEFUL_CONTEXT, wanted_context // 2):
        yield f"-c {context}"
    if on_gpu:
        gpu_layers = _first_that_fits(range(blocks + 1, -1, -1), lambda count: _placed(problem, gpu_layers=count))
        if gpu_layers is not None:
            yield f"{'-ngld' if problem.is_draft else '-ngl'} {gpu_layers}"
    if context:
        yield f"-c {context}"

    for setting, other in _other_settings(problem).items():
        is_new = (other.settings, other.placement) != (problem.settings, problem.placement)
        if is_new and does_fit(other):
            yield setting


def _other_settings(problem: Problem) -> dict[str, Problem]:
    return {
        "Leaving the GPUs to `auto`": _placed(problem, gpu_layers="auto", cpu_moe="auto", tensor_split=None),
        "--no-host": _placed(problem, no_host=True),
        "`split: auto`": _placed(problem, split="auto"),
        f"-ub {_SHORT_STEP_ROWS}": _sized(problem, step_rows=min(_SHORT_STEP_ROWS, problem.settings.step_rows)),
        "Leaving out -ot and the rules": _placed(problem, override_tensor=(), rules=()),
        "--no-repack, which reads from disk what memory cannot keep,": _placed(problem, repack=False),
    }


def _placed(problem: Problem, **changes: Any) -> Problem:
    return replace(problem, placement=problem.placement.changed(**changes))


def _sized(problem: Problem, **changes: Any) -> Problem:
    return replace(problem, settings=problem.settings.changed(**changes))


def _first_that_fits(values: Sequence[int], vary: Callable[[int], Problem]) -> int | None:
    """Returns the first value with which the problem fits. Later values must need less memory."""
    if not values or not does_fit(vary(values[-1])):
        return None
    return values[bisect_left(values, True, hi=len(values) - 1, key=lambda value: does_fit(vary(value)))]
