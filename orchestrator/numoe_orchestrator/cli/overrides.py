"""From a deployment file and the flags that override it to one deployment."""

from argparse import Namespace
from typing import Any

from numoe.errors import InputError
from numoe.plan import MAX_STEP_ROWS
from numoe_orchestrator.config.deployment import (
    Deployment,
    Draft,
    Model,
    Placement,
    Worker,
    load_deployment,
    read_overrides,
)
from numoe_orchestrator.config.file_values import PROPORTIONS


def deployment_from(args: Namespace) -> Deployment:
    flags = vars(args)
    source = (flags.get("hf_repo") and f"{args.hf_repo}{'' if ':' in args.hf_repo else ':'}") or args.model
    if not args.file and not (source or "").strip():
        raise InputError("Name a model with -m MODEL, or a deployment file with -f FILE.")
    deployment = load_deployment(args.file) if args.file else Deployment(model=Model(source=source))
    deployment = deployment.changed(model=deployment.model.changed(**_given(source=source)))
    if "threads" not in flags:
        return deployment
    model = _model(deployment.model, args)
    return deployment.changed(
        model=model,
        workers=_workers(deployment.workers, args),
        placement=_placement(deployment.placement, args),
        draft=_draft(deployment.draft, model, args),
    )


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _model(model: Model, args: Namespace) -> Model:
    if (args.ubatch_size or 0) > MAX_STEP_ROWS:
        raise InputError(f"-ub is {args.ubatch_size}, but a step has at most {MAX_STEP_ROWS} rows.")
    step_rows = min(args.ubatch_size or model.step_rows, args.batch_size or MAX_STEP_ROWS)
    running = max(0, vars(args).get("parallel") or vars(args).get("sequences") or 0)
    return model.changed(
        **_given(quantize=args.quantize, context=args.ctx_size or None, step_rows=step_rows),
        **_given(cache_type_k=args.cache_type_k, cache_type_v=args.cache_type_v),
        states=model.states or 2 * running or None,
    )


def _workers(workers: tuple[Worker, ...], args: Namespace) -> tuple[Worker, ...]:
    if args.gpu:
        kept = [w for w in workers if w.kind == "cpu" or args.gpu != "none"]
        workers = tuple(w if w.kind == "cpu" else w.changed(kind=args.gpu) for w in kept)
    if args.cpu_workers:
        workers = (Worker(),) * args.cpu_workers + tuple(
            worker for worker in workers if worker.kind != "cpu" or worker.is_remote
        )
    return workers


def _gpu_share(gpu_layers: int | str | None, cpu_moe: bool, n_cpu_moe: int | None) -> dict[str, Any]:
    return _given(gpu_layers="auto" if gpu_layers == -1 else gpu_layers, cpu_moe=cpu_moe or n_cpu_moe)


def _placement(placement: Placement, args: Namespace) -> Placement:
    def read(flag: str, reader: Any, value: Any) -> Any:
        try:
            return reader(value) if value else None
        except ValueError as error:
            raise InputError(f"{flag}: {error}") from None

    return placement.changed(
        **_gpu_share(args.n_gpu_layers, args.cpu_moe, args.n_cpu_moe),
        **_given(no_host=args.no_host, repack=args.repack, offload_rows=args.offload_rows, split=args.split),
        **_given(threads=args.threads if (args.threads or 0) > 0 else None, isa=args.isa, profile=args.expert_profile),
        **_given(tensor_split=read("-ts", PROPORTIONS.read, args.tensor_split)),
        override_tensor=(*(read("-ot", read_overrides, args.override_tensor) or ()), *placement.override_tensor),
    )


def _draft(draft: Draft | None, model: Model, args: Namespace) -> Draft | None:
    changes = _gpu_share(args.gpu_layers_draft, args.cpu_moe_draft, args.n_cpu_moe_draft)
    if args.model_draft:
        draft = Draft(
            model=model.changed(source=args.model_draft, context=None),
            placement=draft.placement if draft else Placement(),
        )
    if changes and not draft:
        raise InputError("A draft's placement needs a draft model. Name one with -md.")
    return draft and draft.changed(placement=draft.placement.changed(**changes))
