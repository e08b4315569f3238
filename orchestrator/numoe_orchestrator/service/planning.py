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
from numoe_orchestrator.config import hub
from numoe_orchestrator.config.deployment import Deployment, Model, Placement
from numoe_orchestrator.config.expert_profile import Profile, load_profile
from numoe_orchestrator.hardware.machine import Hardware, Host
from numoe_orchestrator.hardware.number_lists import LARGEST
from numoe_orchestrator.hardware.this_machine import read_hardware
from numoe_orchestrator.planner import Planned, make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.service import notices
from numoe_orchestrator.service.gpu_selection import with_gpus
from numoe_orchestrator.service.predictors import find_predictor

_LEAST_CONTEXT_KEPT = 0.75  # A predictor that was not asked for must leave this fraction of the context.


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
        hardware = replace(self._hardware, hosts=hosts)
        deployment, hardware = with_gpus(deployment, hardware, self._options.gpu, self._options.hardware_file)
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
        """An encoder that was not asked for is left out if it cannot run, or if the model needs the memory."""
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
        return _with_notice(planned, f"Images are not read. {obstacle}")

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
        """A predictor that was not asked for is left out if it does not fit, or if it takes too much memory."""
        settings = deployment.model
        if settings.mtp is False:
            return make_plan(deployment, served, hardware, encoder=encoder)
        predictor = find_predictor(served.model, lambda file: self.model(settings.changed(source=str(file))))
        if settings.mtp:
            if predictor is None:
                cause = served.model.predictor_obstacle or "it has no block for that, and no mtp file is beside it."
                raise InputError(f"The model cannot draft by multi-token prediction: {cause}")
            return _plan_with_draft(deployment, served, hardware, ProfiledModel(predictor), encoder)

        alone = make_plan(deployment, served, hardware, encoder=encoder)
        obstacle = served.model.predictor_obstacle
        if predictor:
            try:
                planned = _plan_with_draft(deployment, served, hardware, ProfiledModel(predictor), encoder)
                _check_predictor_leaves_room(planned, alone)
                return planned
            except InputError as error:
                obstacle = str(error)
        if not obstacle:
            return alone
        return _with_notice(alone, f"Multi-token prediction is off. {obstacle}")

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


def _check_predictor_leaves_room(with_predictor: Planned, alone: Planned) -> None:
    served_plan = with_predictor.plan.models[0]
    if served_plan.resident_fraction < 1:
        raise InputError("The model needs all the memory. --mtp insists on it.")
    if served_plan.pages < _LEAST_CONTEXT_KEPT * alone.plan.models[0].pages:
        raise InputError("It would shorten the context. --mtp insists on it.")


def _with_notice(planned: Planned, notice: str) -> Planned:
    return replace(planned, notices=(*planned.notices, notice))


def encoder_path(settings: Model, model: LanguageModel) -> Path | None:
    """Returns the checkpoint of the model's image encoder, or None if there is none or `mmproj` is off."""
    if isinstance(settings.mmproj, str):
        return Path(settings.mmproj).expanduser().absolute()
    if settings.mmproj is not None:
        return None
    if has_own_encoder(model):
        return model.checkpoint.path
    return hub.downloaded_mmproj(settings.source)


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
