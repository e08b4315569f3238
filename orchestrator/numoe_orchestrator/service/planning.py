"""Gathers what the planner needs, which is the machine, its GPUs and the models, and runs the planner."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from numoe.checkpoint.changes import Changes
from numoe.errors import InputError
from numoe.models.model import LanguageModel
from numoe.models.reading import open_model
from numoe.models.vision.encoder import Encoder
from numoe.models.vision.reading import has_own_encoder, open_encoder
from numoe.platform.machine import current_cpu
from numoe.platform.processes import allow_cpus
from numoe_orchestrator.cluster.gpus import best_of, find_gpus, gpus_by_default, likely_kinds, with_stated_memory
from numoe_orchestrator.config import hub
from numoe_orchestrator.config.deployment import Deployment, Model, Placement
from numoe_orchestrator.config.expert_profile import Profile, load_profile
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Host
from numoe_orchestrator.hardware.number_lists import LARGEST
from numoe_orchestrator.hardware.this_machine import read_hardware
from numoe_orchestrator.planner import Planned, make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.planner.workers import default_gpu_workers
from numoe_orchestrator.service import notices
from numoe_orchestrator.service.predictors import find_predictor

_LEAST_CONTEXT_KEPT = 0.75


@dataclass(frozen=True)
class PlanningOptions:
    """What the user has asked for that a deployment does not hold."""

    gpu: str | None = None  # This is a GPU backend or "none". Without it, the machine's cards are used.
    hardware_file: Path | None = None  # If the hardware is from this file, no real GPU is looked for.
    asked_to_quantize: bool = False


class Planning:
    """A `Placer` that fetches and reads each checkpoint once."""

    def __init__(
        self, options: PlanningOptions, hardware: Hardware, locate: Callable[[str], Path] = hub.locate
    ) -> None:
        self._options = options
        self._hardware = hardware
        self._locate = locate
        self._models: dict[tuple[str, str, Changes], LanguageModel] = {}

    def __call__(self, deployment: Deployment, hosts: tuple[Host, ...] = (), counts: Profile | None = None) -> Planned:
        if deployment.model.lora and any(worker.is_remote for worker in deployment.workers):
            raise InputError(
                "Remote workers take no adapters. Merge the adapter into the model with llama-export-lora."
            )
        deployment, hardware = _with_gpus(self._options, deployment, replace(self._hardware, hosts=hosts))
        served = self._profiled(deployment.model, deployment.placement, counts)
        if served.model.is_predictor:
            raise InputError(f"{served.model.checkpoint.path} only drafts for a model. Give it with -md.")
        if served.model.diffusion and deployment.draft:
            raise InputError("A diffusion model takes no draft model, since it writes many tokens at once itself.")
        planned = self._plan_with_own_encoder(deployment, served, hardware)
        notices.log_plan(deployment, planned, self._options.asked_to_quantize)
        return planned

    def model(self, settings: Model) -> LanguageModel:
        key = (settings.source, settings.quantize, settings.changes)
        if key not in self._models:
            self._models[key] = open_model(self._locate(settings.source), settings.quantize, settings.changes)
            notices.log_checkpoint(self._models[key].checkpoint)
        return self._models[key]

    def _plan_with_own_encoder(self, deployment: Deployment, served: ProfiledModel, hardware: Hardware) -> Planned:
        """An encoder that was only found gives way if it cannot run, or if the model needs the memory."""
        settings = deployment.model
        path = encoder_path(settings, served.model)
        if path is None:
            return self._plan(deployment, served, hardware, None)
        try:
            if served.model.diffusion:
                raise InputError("numoe has no encoder for a diffusion model.")
            encoder = open_encoder(path, served.model, settings.quantize, settings.image_max_tokens)
            planned = self._plan(deployment, served, hardware, encoder)
            if settings.mmproj or planned.plan.models[0].resident_fraction == 1:
                return planned
            obstacle = "The model needs all the memory. --mmproj insists on its encoder."
        except InputError as error:
            if settings.mmproj:
                raise
            obstacle = str(error)
        planned = self._plan(deployment, served, hardware, None)
        return replace(planned, notices=(*planned.notices, f"Images are not read. {obstacle}"))

    def _plan(
        self, deployment: Deployment, served: ProfiledModel, hardware: Hardware, encoder: Encoder | None
    ) -> Planned:
        if deployment.draft is None:
            return self._plan_with_own_predictor(deployment, served, hardware, encoder)
        draft = self._profiled(deployment.draft.model, deployment.draft.placement)
        return _plan_with_draft(deployment, served, hardware, draft, encoder)

    def _plan_with_own_predictor(
        self, deployment: Deployment, served: ProfiledModel, hardware: Hardware, encoder: Encoder | None
    ) -> Planned:
        """By default, a predictor gives way if it does not fit, or if it would leave a much shorter context."""
        settings = deployment.model
        predictor = None
        if settings.mtp is not False:
            predictor = find_predictor(served.model, lambda file: self.model(settings.changed(source=str(file))))
        if settings.mtp:
            if predictor is None:
                cause = served.model.predictor_obstacle or "it has no block for that, and no mtp file is beside it."
                raise InputError(f"The model cannot draft by multi-token prediction: {cause}")
            return _plan_with_draft(deployment, served, hardware, ProfiledModel(predictor), encoder)

        alone = make_plan(deployment, served, hardware, encoder=encoder)
        obstacle = "" if settings.mtp is False else served.model.predictor_obstacle
        if predictor:
            try:
                planned = _plan_with_draft(deployment, served, hardware, ProfiledModel(predictor), encoder)
                served_plan = planned.plan.models[0]
                if served_plan.resident_fraction < 1:
                    obstacle = "The model needs all the memory. --mtp insists on it."
                elif served_plan.pages >= _LEAST_CONTEXT_KEPT * alone.plan.models[0].pages:
                    return planned
                else:
                    obstacle = "It would shorten the context. --mtp insists on it."
            except InputError as error:
                obstacle = str(error)
        if not obstacle:
            return alone
        return replace(alone, notices=(*alone.notices, f"Multi-token prediction is off. {obstacle}"))

    def _profiled(self, settings: Model, placement: Placement, counts: Profile | None = None) -> ProfiledModel:
        model = self.model(settings)
        if not counts and placement.profile:
            counts = load_profile(Path(placement.profile), model)
        return ProfiledModel(model, counts or None)


def _plan_with_draft(
    deployment: Deployment, served: ProfiledModel, hardware: Hardware, draft: ProfiledModel, encoder: Encoder | None
) -> Planned:
    if draft.model.diffusion:
        raise InputError("A diffusion model cannot draft for another model.")
    if not draft.model.is_predictor:
        return make_plan(deployment, served, hardware, draft, encoder)
    if not served.model.is_predicted_by(draft.model):
        raise InputError(f"{draft.model.checkpoint.path} was made to draft for another model.")
    if any(worker.is_remote for worker in deployment.workers):
        raise InputError("A predictor needs all of its model on one host.")
    return make_plan(deployment, replace(served, model=served.model.keeping_states()), hardware, draft, encoder)


def encoder_path(settings: Model, model: LanguageModel) -> Path | None:
    if settings.mmproj is not None:
        return Path(settings.mmproj).expanduser().absolute() if isinstance(settings.mmproj, str) else None
    return model.checkpoint.path if has_own_encoder(model) else hub.downloaded_mmproj(settings.source)


def this_machine(numa: str | None = None) -> Hardware:
    """Returns all nodes for "distribute", the current node for "isolate", and otherwise the inherited nodes."""
    if numa == "distribute":
        allow_cpus(range(LARGEST + 1))
        return read_hardware(obey_policy=False)
    hardware = read_hardware(obey_policy=True)
    if numa != "isolate":
        return hardware
    cpu = current_cpu()
    nodes = [node for node in hardware.nodes if any(cpu in core for core in node.cores)]
    return replace(hardware, nodes=tuple(nodes))


def _with_gpus(options: PlanningOptions, deployment: Deployment, hardware: Hardware) -> tuple[Deployment, Hardware]:
    """Gives the hardware the GPUs that may be used, and the deployment workers for them unless it lists its own."""
    workers = deployment.workers
    listed_kinds = {worker.kind for worker in workers if worker.kind != "cpu"}
    gpus = _usable_gpus(options, deployment, hardware, listed_kinds)
    if not listed_kinds:
        gpus = best_of(gpus)
        workers = (*workers, *default_gpu_workers(replace(hardware, gpus=gpus)))
    gpus = tuple(with_stated_memory(gpu, workers) for gpu in gpus)
    return deployment.changed(workers=workers), replace(hardware, gpus=gpus)


def _usable_gpus(
    options: PlanningOptions, deployment: Deployment, hardware: Hardware, listed_kinds: set[str]
) -> tuple[Gpu, ...]:
    """A file's list of workers is all there is, unless `options.gpu` asks for more."""
    asked_kinds = sorted(listed_kinds)
    if not asked_kinds and options.gpu and options.gpu != "none":
        asked_kinds = [options.gpu]
    may_choose = not options.gpu and not any(worker.model_fields_set for worker in deployment.workers)

    if options.hardware_file:
        described = tuple(gpu for gpu in hardware.gpus if may_choose or gpu.kind in asked_kinds)
        if asked_kinds and not described:
            raise InputError(f"{options.hardware_file} has no {' or '.join(asked_kinds)} GPU.")
        return described
    if not asked_kinds and may_choose and _could_use_a_gpu(deployment):
        return gpus_by_default(likely_kinds(), hardware.memory)
    found: list[Gpu] = []
    for kind in asked_kinds:
        found += find_gpus(kind, hardware.memory)
    return tuple(found)


def _could_use_a_gpu(deployment: Deployment) -> bool:
    placement = deployment.placement
    streams_weights = placement.no_host is False
    has_rules = bool(placement.rules or placement.override_tensor)
    return placement.gpu_layers != 0 or streams_weights or has_rules or deployment.draft is not None
