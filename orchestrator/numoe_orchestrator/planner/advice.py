"""For a model that does not fit: the nearest settings that do. Each has been planned before it is offered."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from numoe.plan import PAGE_TOKENS
from numoe_orchestrator.planner.memory import Shortfall
from numoe_orchestrator.planner.problem import USEFUL_CONTEXT, Problem
from numoe_orchestrator.planner.search import does_fit

_SHORT_STEP_ROWS = 256


def nearest_setting(problem: Problem, shortfall: Shortfall) -> str:
    on_gpu = shortfall.budget.is_gpu
    setting = next(_settings(problem, on_gpu), None)
    advice = f"{setting} fits." if setting else "No one setting makes it fit. Use a smaller quantisation."
    is_halved = problem.crew.hardware.is_wsl and not on_gpu
    return advice + " WSL gets half the RAM unless .wslconfig says more." * is_halved


def _settings(problem: Problem, on_gpu: bool) -> Iterator[str]:
    """Those that give up the least come first."""
    placement, layers = problem.placement, problem.config.layers
    cpu_moe, ngl = ("--n-cpu-moe-draft", "-ngld") if problem.is_draft else ("--n-cpu-moe", "-ngl")

    def placed(**changes: Any) -> Problem:
        return replace(problem, placement=placement.changed(**changes))

    def sized(**changes: Any) -> Problem:
        return replace(problem, model=problem.model.changed(**changes))

    if on_gpu and placement.cpu_moe is not True and (n := _first(range(1, layers + 1), lambda n: placed(cpu_moe=n))):
        yield f"{cpu_moe} {n}"
    contexts = range(problem.pages * PAGE_TOKENS, 0, -PAGE_TOKENS) if problem.model.context else range(0)
    context = _first(contexts, lambda n: sized(context=n))
    if context and context >= min(USEFUL_CONTEXT, contexts[0] // 2):
        yield f"-c {context}"
    if on_gpu and (n := _first(range(layers + 1, -1, -1), lambda n: placed(gpu_layers=n))) is not None:
        yield f"{ngl} {n}"
    if context:
        yield f"-c {context}"
    others = {
        "Leaving the GPUs to `auto`": placed(gpu_layers="auto", cpu_moe="auto", tensor_split=None),
        "--no-host": placed(no_host=True),
        "`split: auto`": placed(split="auto"),
        f"-ub {_SHORT_STEP_ROWS}": sized(step_rows=min(_SHORT_STEP_ROWS, problem.model.step_rows)),
        "Leaving out -ot and the rules": placed(override_tensor=(), rules=()),
        "--no-repack, which reads from disk what memory cannot keep,": placed(repack=False),
    }
    for setting, other in others.items():
        if (other.model, other.placement) != (problem.model, placement) and does_fit(other):
            yield setting


def _first(values: Sequence[int], vary: Callable[[int], Problem]) -> int | None:
    """The first value that fits, where later ones need less memory."""
    if not values or not does_fit(vary(values[-1])):
        return None
    return values[bisect_left(values, True, hi=len(values) - 1, key=lambda value: does_fit(vary(value)))]
