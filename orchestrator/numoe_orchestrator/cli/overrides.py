"""Makes one deployment from a deployment file and the flags that override it."""

import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from numoe.errors import InputError, UnknownModelError
from numoe.limits import MAX_STEP_ROWS
from numoe_orchestrator.config.deployment import (
    ROPE_OVERRIDES,
    Deployment,
    Draft,
    ListedModel,
    Model,
    Placement,
    Worker,
    load_deployment,
)
from numoe_orchestrator.config.deployment_values import read_overrides
from numoe_orchestrator.config.file_values import CACHE_SIZE, PROPORTIONS
from numoe_orchestrator.config.model_changes import read_adapters, read_metadata_overrides
from numoe_orchestrator.config.model_list import one_model

_MEASURING_COMMANDS = ("bench", "perplexity")  # These load no image encoder and no predictor.
# A draft model that a flag names takes these settings from the model that it drafts for.
_KEYS_FOR_DRAFT = ("quantize", "step_rows", "cache_type_k", "cache_type_v", "states")


def deployment_from(args: Namespace) -> Deployment:
    return with_flags(deployment_with_source(args), args)


def with_flags(deployment: Deployment, args: Namespace) -> Deployment:
    model = _model(deployment.model, args)
    return deployment.changed(
        model=model,
        workers=_workers(deployment.workers, args),
        placement=_placement(deployment.placement, args),
        draft=_draft(deployment.draft, model, args),
    )


def deployment_with_source(args: Namespace) -> Deployment:
    """Applies only the flags that name the model. Where there are several, -m may give the name of one."""
    whole = whole_deployment(args)
    try:
        return one_model(whole, args.model or "")
    except UnknownModelError as error:
        raise InputError(f"{error} Give its name with -m.") from None


def whole_deployment(args: Namespace) -> Deployment:
    """Applies only the flags that name models."""
    if args.hf_file and not args.hf_repo:
        raise InputError("-hff names a file in a repository. Name that with -hf.")
    source = _hub_source(args.hf_repo, args.hf_file) or args.model
    folder = getattr(args, "models_dir", None)
    if folder == "":
        raise InputError("--models-dir is empty, perhaps because a variable is not set.")
    listed = (ListedModel(folder=folder),) if folder else ()
    if args.file:
        deployment = deployment_in_file(args)
    elif source and source.strip():
        deployment = Deployment(model=Model(source=source))
    elif listed:
        deployment = Deployment(models=listed)
    else:
        raise InputError("Name a model with -m MODEL, or a deployment file with -f FILE.")
    if listed:
        deployment = deployment.changed(models=listed)
    return deployment.changed(model=deployment.model.changed(**_given(source=source)))


def _hub_source(repository: str | None, file: str | None = None) -> str | None:
    """A colon asks for a GGUF."""
    if not repository:
        return None
    name, _, gguf_type = repository.partition(":")
    return f"{name}:{file or gguf_type}"


def deployment_in_file(args: Namespace) -> Deployment:
    """The file of -f is read only once, since it may be a pipe. `args.in_file` keeps what it holds."""
    if "in_file" not in args:
        args.in_file = _load_file(args)
    deployment: Deployment = args.in_file
    return deployment


def _load_file(args: Namespace) -> Deployment:
    try:
        return load_deployment(args.file)
    except InputError as error:
        if args.command != "run" or args.file.suffix.lower() in (".yaml", ".yml"):
            raise
        raise InputError(f"{error} -f names a deployment file. For a prompt, use --prompt-file.") from None


def positive(number: int | None) -> int | None:
    """Several flags take 0 or -1 for their default, as llama.cpp's do."""
    if number is None or number <= 0:
        return None
    return number


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _model(model: Model, args: Namespace) -> Model:
    if args.ubatch_size and args.ubatch_size > MAX_STEP_ROWS:
        raise InputError(f"-ub is {args.ubatch_size}, but a step has at most {MAX_STEP_ROWS} rows.")
    changes = _given(
        quantize=args.quantize,
        context=positive(args.ctx_size),
        step_rows=min(args.ubatch_size or model.step_rows, args.batch_size or MAX_STEP_ROWS),
        cache_type_k=args.cache_type_k,
        cache_type_v=args.cache_type_v,
        swa_full=args.swa_full,
        mmproj=args.mmproj,
        image_max_tokens=args.image_max_tokens,
        pooling=getattr(args, "pooling", None),
        mtp=args.mtp,
        **{key: getattr(args, key) or None for key in ROPE_OVERRIDES},
    )
    if args.command in _MEASURING_COMMANDS:
        changes.update(mmproj=False, mtp=False)
    if args.draft_max == 0:
        changes["mtp"] = False
    if args.rope_freq_scale:
        changes["rope_scale"] = 1 / args.rope_freq_scale
    if args.lora:
        changes["lora"] = read_flag("--lora", read_adapters, _adapter_entries(args.lora))
    if args.override_kv:
        from_flags = read_flag("--override-kv", read_metadata_overrides, args.override_kv)
        changes["override_kv"] = model.override_kv + from_flags
    # `serve` and `bench` each have a flag for the number of sequences that run together.
    running = positive(getattr(args, "parallel", None) or getattr(args, "sequences", None))
    states = model.states
    if not states and running:
        states = 2 * running  # Each sequence has its own state, and may leave a snapshot.
    return model.changed(**changes, states=states or None)


def _adapter_entries(words: list[str]) -> list[str]:
    """Commas separate adapters, unless the whole word is the name of a file."""
    entries = []
    for word in words:
        entries += [word] if os.path.exists(word) else word.split(",")
    return entries


def _workers(workers: tuple[Worker, ...], args: Namespace) -> tuple[Worker, ...]:
    if args.gpu == "none":
        workers = tuple(worker for worker in workers if worker.kind == "cpu")
    elif args.gpu:
        workers = tuple(worker if worker.kind == "cpu" else worker.changed(kind=args.gpu) for worker in workers)
    if args.cpu_workers:
        others = tuple(worker for worker in workers if worker.kind != "cpu" or worker.is_remote)
        workers = (Worker(),) * args.cpu_workers + others
    return workers


def _placement(placement: Placement, args: Namespace) -> Placement:
    changes = _given(
        no_host=args.no_host,
        repack=args.repack,
        offload_rows=args.offload_rows,
        split=args.split,
        threads=positive(args.threads),
        threads_batch=positive(args.threads_batch),
        cpus=tuple(sorted({*args.cpu_range, *args.cpu_mask})) or None,
        isa=args.isa,
        profile=args.expert_profile,
    )
    changes.update(_gpu_layer_changes(args.n_gpu_layers, args.cpu_moe, args.n_cpu_moe))
    if args.expert_cache is not None:
        changes["expert_cache"] = read_flag("--expert-cache", CACHE_SIZE.read, args.expert_cache)
    if args.tensor_split:
        changes["tensor_split"] = read_flag("-ts", PROPORTIONS.read, args.tensor_split)
    entries = [word.replace(";", ",") for word in args.override_tensor or ()]  # llama-bench has semicolons there.
    overrides = read_flag("-ot", read_overrides, entries) if entries else ()
    return placement.changed(**changes, override_tensor=(*overrides, *placement.override_tensor))


def _draft(draft: Draft | None, model: Model, args: Namespace) -> Draft | None:
    changes = _gpu_layer_changes(args.gpu_layers_draft, args.cpu_moe_draft, args.n_cpu_moe_draft)
    source = _hub_source(args.hf_repo_draft) or args.model_draft
    if source:
        inherited = {key: getattr(model, key) for key in _KEYS_FOR_DRAFT}
        placement = draft.placement if draft else Placement()
        draft = Draft(model=Model(source=source).changed(**inherited), placement=placement)
    if draft is not None:
        return draft.changed(placement=draft.placement.changed(**changes))
    if changes:
        raise InputError("A draft's placement needs a draft model. Name one with -md.")
    return None


def _gpu_layer_changes(gpu_layers: int | str | None, cpu_moe: bool, n_cpu_moe: int | None) -> dict[str, Any]:
    if gpu_layers == -1:
        gpu_layers = "auto"
    return _given(gpu_layers=gpu_layers, cpu_moe=cpu_moe or n_cpu_moe)


def read_flag(flag: str, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
