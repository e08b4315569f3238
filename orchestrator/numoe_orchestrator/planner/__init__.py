"""A pure function from a deployment, its checkpoints' headers and the hardware to a plan."""

from dataclasses import dataclass, replace

from numoe.checkpoint.stamps import Stamp
from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS, Plan
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.machine import Hardware
from numoe_orchestrator.planner import advice, search
from numoe_orchestrator.planner.memory import Shortfall
from numoe_orchestrator.planner.problem import Problem, Subject
from numoe_orchestrator.planner.search import Fit
from numoe_orchestrator.planner.speed import Estimate
from numoe_orchestrator.planner.usage import Usage
from numoe_orchestrator.planner.workers import Crew, gather_crew

__all__ = ["Estimate", "Planned", "Subject", "make_plan"]


@dataclass(frozen=True)
class Planned:
    plan: Plan
    usage: tuple[Usage, ...]  # for each worker
    settings: Deployment  # with nothing left to `auto`
    notices: tuple[str, ...]
    problem: Problem  # of the model that is served
    stamps: tuple[Stamp, ...]  # of the files that the plan was made for


def make_plan(deployment: Deployment, subject: Subject, hardware: Hardware, draft: Subject | None = None) -> Planned:
    """What cannot fit is an InputError that gives the shortfall, and the nearest setting that does fit."""
    crew = gather_crew(deployment, hardware)
    problem = Problem(deployment.model, deployment.placement, subject, crew)
    fits = [_best(problem, "")]
    if deployment.draft and draft:
        fits = _with_draft(problem, Problem(deployment.draft.model, deployment.draft.placement, draft, crew), fits[0])
    usage = tuple(sum(usages, Usage()) for usages in zip(*(fit.usage for fit in fits), strict=True))
    plan = Plan(1, crew.bound_for(usage, fits[0].model.pages), tuple(fit.model for fit in fits))
    notices = tuple(notice for fit in fits for notice in fit.notices)
    stamps = subject.checkpoint.stamps + (draft.checkpoint.stamps if draft else ())
    return Planned(plan, usage, _settings(deployment, crew, fits), notices, problem, stamps)


def _best(problem: Problem, role: str) -> Fit:
    try:
        return search.best_fit(problem)
    except Shortfall as shortfall:
        raise InputError(f"The {role}model {shortfall} {advice.nearest_setting(problem, shortfall)}") from None


def _with_draft(problem: Problem, draft: Problem, alone: Fit) -> list[Fit]:
    """The draft is placed first, as it runs most often. Both have the same pages."""
    if (size := draft.config.vocabulary) != problem.config.vocabulary:
        raise InputError(
            f"The draft has {size} tokens, and the model {problem.config.vocabulary}. They must share a vocabulary."
        )
    if problem.crew.workers[0].address:
        raise InputError("A draft runs on the orchestrator's host. List a worker without an address for it.")
    draft = replace(draft, is_draft=True)
    sized = replace(draft, model=draft.model.changed(context=problem.model.context, states=problem.model.states))
    first = _best(replace(sized, most_pages=alone.model.pages), "draft ")
    fit = _best(replace(problem, taken=first.usage, most_pages=first.model.pages), "")
    return [fit, replace(first, model=replace(first.model, pages=fit.model.pages))]


def _settings(deployment: Deployment, crew: Crew, fits: list[Fit]) -> Deployment:
    model = deployment.model.changed(context=deployment.model.context or fits[0].model.pages * PAGE_TOKENS)
    draft = deployment.draft and deployment.draft.changed(placement=fits[-1].placement)
    return deployment.changed(model=model, workers=crew.listed, placement=fits[0].placement, draft=draft)
