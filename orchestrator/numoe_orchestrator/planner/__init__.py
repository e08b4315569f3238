"""A pure function from a deployment, its models and the hardware to a plan."""

from dataclasses import dataclass, replace

from numoe.checkpoint.stamps import Stamp
from numoe.errors import InputError
from numoe.limits import PAGE_TOKENS
from numoe.models.vision.encoder import Encoder
from numoe.models.vision.seeing import with_pictures
from numoe.plan import Plan
from numoe_orchestrator.config.deployment import Deployment, Draft, Placement
from numoe_orchestrator.hardware.machine import Hardware
from numoe_orchestrator.planner import advice, search
from numoe_orchestrator.planner.balancing import Fit
from numoe_orchestrator.planner.budgets import Shortfall
from numoe_orchestrator.planner.encoders import plan_of_encoder, usage_of_encoder
from numoe_orchestrator.planner.problem import Problem
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.planner.usage import Usage
from numoe_orchestrator.planner.workers import WorkerSet, gather_workers


@dataclass(frozen=True)
class Planned:
    plan: Plan
    usage: tuple[Usage, ...]  # There is one for each worker.
    settings: Deployment  # Nothing in it is left to `auto`.
    notices: tuple[str, ...]
    problem: Problem  # This is the problem of the model that is served.
    stamps: tuple[Stamp, ...]  # These describe the files that the plan was made for.
    encoder: Encoder | None = None


def make_plan(
    deployment: Deployment,
    served: ProfiledModel,
    hardware: Hardware,
    draft: ProfiledModel | None = None,
    encoder: Encoder | None = None,
) -> Planned:
    """What cannot fit is an InputError that gives the shortfall, and the nearest setting that does fit.

    `draft` is the deployment's draft model, or else the served model's own predictor.
    """
    workers = gather_workers(deployment, hardware)
    problem = Problem(deployment.model, deployment.placement, served, workers)
    stamps = served.model.checkpoint.stamps
    if encoder:
        problem = _beside_encoder(problem, encoder)
        stamps += encoder.checkpoint.stamps
    fits = [_best_fit(problem)]
    if draft:
        settings = deployment.draft or _predictor_settings(deployment)
        draft_problem = Problem(settings.model, settings.placement, draft, workers, is_draft=True)
        fits = _fit_both(problem, draft_problem, fits[0].plan.pages)
        stamps += draft.model.checkpoint.stamps

    usage = _total(problem.taken, *(fit.usage for fit in fits))
    plan = Plan(1, workers.with_spill_nodes(usage, fits[0].plan.pages), tuple(fit.plan for fit in fits))
    if encoder:
        plan = replace(plan, encoder=plan_of_encoder(encoder, deployment.model))
    notices = tuple(notice for fit in fits for notice in fit.notices)
    return Planned(plan, usage, _settled(deployment, workers, fits), notices, problem, stamps, encoder)


def _beside_encoder(problem: Problem, encoder: Encoder) -> Problem:
    """The encoder runs on the first CPU worker, which has the first stage."""
    workers = problem.workers
    if workers.plans[workers.cpus[0]].address:
        raise InputError("An image encoder runs on the orchestrator's host. List a worker without an address for it.")
    taken = [Usage() for _ in workers.plans]
    taken[workers.cpus[0]] = usage_of_encoder(encoder, problem.settings)
    model = with_pictures(problem.model, plan_of_encoder(encoder, problem.settings))
    return replace(problem, profiled=replace(problem.profiled, model=model), taken=tuple(taken))


def _total(*usages: tuple[Usage, ...]) -> tuple[Usage, ...]:
    """Adds the usages worker by worker. Each has an entry for every worker, or is empty."""
    nonempty = [usage for usage in usages if usage]
    return tuple(sum(of_worker, Usage()) for of_worker in zip(*nonempty, strict=True))


def _best_fit(problem: Problem) -> Fit:
    try:
        return search.best_fit(problem)
    except Shortfall as shortfall:
        subject = "The draft model" if problem.is_draft else "The model"
        raise InputError(f"{subject} {shortfall} {advice.nearest_setting(problem, shortfall)}") from None


def _fit_both(problem: Problem, draft: Problem, pages_alone: int) -> list[Fit]:
    """The draft model is placed first, as it runs most often. Both models have the same pages."""
    if draft.model.vocabulary != problem.model.vocabulary:
        raise InputError(
            f"The draft has {draft.model.vocabulary} tokens, and the model {problem.model.vocabulary}. "
            "They must share a vocabulary."
        )
    if problem.workers.plans[0].address:
        raise InputError("A draft runs on the orchestrator's host. List a worker without an address for it.")
    draft_settings = draft.settings.changed(context=problem.settings.context, states=problem.settings.states)
    draft_fit = _best_fit(replace(draft, settings=draft_settings, taken=problem.taken, max_pages=pages_alone))
    fit = _best_fit(replace(problem, taken=_total(problem.taken, draft_fit.usage), max_pages=draft_fit.plan.pages))
    draft_plan = replace(draft_fit.plan, pages=fit.plan.pages, is_predictor=draft.model.is_predictor)
    return [fit, replace(draft_fit, plan=draft_plan)]


def _predictor_settings(deployment: Deployment) -> Draft:
    """A predictor that came with the model takes those of the model's settings that name no layer."""
    served = deployment.placement
    placement = Placement().changed(
        gpu_layers=0 if served.gpu_layers == 0 else "auto",
        cpu_moe=served.cpu_moe if served.cpu_moe in ("auto", False) else True,
        no_host=True,
        repack=served.repack,
        split=served.split,
    )
    return Draft(model=deployment.model, placement=placement)


def _settled(deployment: Deployment, workers: WorkerSet, fits: list[Fit]) -> Deployment:
    model = deployment.model.changed(context=deployment.model.context or fits[0].plan.pages * PAGE_TOKENS)
    draft = deployment.draft.changed(placement=fits[-1].placement) if deployment.draft else None
    return deployment.changed(model=model, workers=workers.listed, placement=fits[0].placement, draft=draft)
