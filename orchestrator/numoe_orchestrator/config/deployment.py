"""The deployment file. The classes' names and their fields' descriptions go into deploy/deployment.schema.json."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, create_model, field_validator, model_validator

from numoe.checkpoint.changes import Adapter, Changes
from numoe.limits import MAX_SLOTS, MAX_STEP_ROWS, MAX_WORKERS
from numoe_orchestrator.config import serve_keys, yaml_file
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.choices import (
    CACHE_TYPES,
    GPU_KINDS,
    ISAS,
    POOLINGS,
    QUANTISATIONS,
    ROPE_SCALINGS,
    SPLITS,
)
from numoe_orchestrator.config.deployment_values import (
    ADAPTERS,
    ADDRESS,
    METADATA_OVERRIDES,
    ORIGINS,
    OVERRIDES,
    PATH_OR_FALSE,
    WORKER_NAMES,
    WRITTEN_AS_ADAPTERS,
    WRITTEN_AS_OVERRIDES,
    WRITTEN_AS_PATH_OR_FALSE,
    WRITTEN_AS_TEXT,
    Override,
)
from numoe_orchestrator.config.file_values import (
    CACHE_SIZE,
    PROPORTIONS,
    SIZE,
    WRITTEN_AS_CACHE_SIZE,
    WRITTEN_AS_PATH,
    WRITTEN_AS_RANGES,
    WRITTEN_AS_SIZE,
    Section,
    numbers,
    one_of,
    read_scalar,
)
from numoe_orchestrator.config.model_changes import absolute

MAX_MODELS = 256
MAX_RULES = 2048

_Item = TypeVar("_Item")


# Each of the model's keys for its rope stands for an override of this key and type.
ROPE_OVERRIDES = {
    "rope_scaling": "rope.scaling.type=str",
    "rope_scale": "rope.scaling.factor=float",
    "rope_freq_base": "rope.freq_base=float",
    "yarn_orig_ctx": "rope.scaling.original_context_length=int",
    "yarn_attn_factor": "rope.scaling.attn_factor=float",
    "yarn_beta_slow": "rope.scaling.yarn_beta_slow=float",
    "yarn_beta_fast": "rope.scaling.yarn_beta_fast=float",
}

_Positive = Annotated[float, Field(gt=0, lt=1e18)]


class Model(Section):
    source: Annotated[str, WRITTEN_AS_PATH] = Field(
        default="", min_length=1, description="A GGUF file, a Hugging Face folder, or a hub name."
    )
    quantize: Annotated[str, one_of(*QUANTISATIONS)] = Field(
        default="q8_0", description="What safetensors become while loading."
    )
    context: int | None = Field(
        default=None,
        ge=1,
        le=1 << 24,
        description="Tokens of KV cache, shared by all sequences. The default is the model's length, or what fits.",
    )
    step_rows: int = Field(default=2048, ge=1, le=MAX_STEP_ROWS, description="The most rows in a step, as -ub.")
    cache_type_k: Annotated[str, one_of(*CACHE_TYPES)] = Field(
        default="f16", description="As -ctk: how the KV cache holds keys, or latents."
    )
    cache_type_v: Annotated[str, one_of(*CACHE_TYPES)] = Field(
        default="f16", description="As -ctv: how it holds values."
    )
    states: int | None = Field(
        default=None,
        ge=2,
        le=MAX_SLOTS,
        description="Of a model with recurrent blocks: one for each running request, and others for prefixes. "
        "The default is 8.",
    )
    swa_full: bool = Field(
        default=False, description="As --swa-full: layers that have a sliding window keep the whole context too."
    )
    mtp: bool | None = Field(
        default=None,
        description="Whether to draft by multi-token prediction. The default is to, if the model has it and it fits.",
    )
    mmproj: Annotated[str | bool | None, PATH_OR_FALSE, WRITTEN_AS_PATH_OR_FALSE] = Field(
        default=None,
        description="The image encoder's GGUF file, or false for none. The default is the model's own.",
    )
    image_max_tokens: int = Field(
        default=2048, ge=1, le=4096, description="The most tokens for an image, where the encoder takes any size."
    )
    pooling: Annotated[str | None, one_of(*POOLINGS)] = Field(
        default=None, description="How a text's hidden states become its embedding. The default is the model's own way."
    )
    lora: Annotated[tuple[Adapter, ...], ADAPTERS, WRITTEN_AS_ADAPTERS] = Field(
        default=(), description="LoRA adapters in GGUF, each as FILE or FILE:SCALE."
    )
    override_kv: Annotated[tuple[str, ...], METADATA_OVERRIDES] = Field(
        default=(), description="Replaces a GGUF file's metadata. Each entry is KEY=TYPE:VALUE."
    )
    rope_scaling: Annotated[str | None, one_of(*ROPE_SCALINGS)] = Field(
        default=None, description="How the rope is stretched. The default is the model's own way, or linear."
    )
    rope_scale: _Positive | None = Field(default=None, description="The factor by which the context grows.")
    rope_freq_base: _Positive | None = Field(default=None, description="The base of the rope's frequencies.")
    yarn_orig_ctx: int | None = Field(
        default=None, ge=1, le=1 << 24, description="The length that the model was first trained for."
    )
    yarn_attn_factor: _Positive | None = Field(default=None, description="A further factor on rotated values.")
    yarn_beta_slow: _Positive | None = Field(default=None, description="Pairs that turn less often are slowed fully.")
    yarn_beta_fast: _Positive | None = Field(default=None, description="Pairs that turn more often are left alone.")

    @property
    def changes(self) -> Changes:
        overrides = list(self.override_kv)
        for key, typed_key in ROPE_OVERRIDES.items():
            value = getattr(self, key)
            if value:
                overrides.append(f"{typed_key}:{value}")
        return Changes(tuple(overrides), tuple(map(absolute, self.lora)))


def _source_as_model(value: Any) -> Any:
    """`model: NAME` is short for `model: {source: NAME}`."""
    return {"source": value} if isinstance(value, str) else value


ModelOrSource = Annotated[Model, BeforeValidator(_source_as_model, json_schema_input_type=str | Model)]


class Worker(Section):
    name: str = Field(
        default="",
        min_length=1,
        max_length=64,
        description="For rules, messages and metrics. The default is cpu0, gpu0 and so on.",
    )
    kind: Annotated[str, one_of("cpu", *GPU_KINDS)] = Field(default="cpu", description="The CPU, or a GPU's backend.")
    numa_node: int | None = Field(default=None, ge=0, description="The node whose cores and memory a CPU worker takes.")
    cpus: Annotated[tuple[int, ...] | None, numbers("CPUs"), WRITTEN_AS_RANGES] = Field(
        default=None, description="Logical CPUs, like 0-7,16-23."
    )
    device: int | None = Field(
        default=None, ge=0, le=1024, description="Which of its backend's GPUs. The default is the next one."
    )
    memory: Annotated[int | None, SIZE, WRITTEN_AS_SIZE] = Field(
        default=None, description="The most that it may use, like 30GiB. The default is what is free."
    )
    address: Annotated[Address | None, ADDRESS, WRITTEN_AS_TEXT] = Field(
        default=None, description="HOST:PORT of a `numoe worker` on another host. It takes a run of whole blocks."
    )
    ray: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Starts such a worker on the Ray cluster of RAY_ADDRESS, with so many CPUs.",
    )
    blocks: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="How many blocks a remote worker takes. The default follows its speed and memory.",
    )

    @property
    def is_remote(self) -> bool:
        return bool(self.address or self.ray)

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        if self.is_remote and not self.model_fields_set <= self._remote_keys():
            raise ValueError("a remote worker has an address or ray, and may have a name, memory and blocks.")
        if self.blocks and not self.is_remote:
            raise ValueError("only a remote worker has blocks. Use rules for the others.")
        if self.kind == "cpu" and self.device is not None:
            raise ValueError(f"a worker with a device needs the kind {' or '.join(GPU_KINDS)}.")
        if self.kind != "cpu" and self.numa_node is not None:
            raise ValueError("only a CPU worker has a numa_node. Give a GPU worker cpus instead.")
        return self

    def _remote_keys(self) -> set[str]:
        """Returns the keys that this worker may state, given that it is remote."""
        keys = {"name", "memory", "blocks"}
        keys.add("ray" if self.ray else "address")
        if self.kind == "cpu":
            keys.add("kind")
        return keys


class Rule(Section):
    layers: Annotated[tuple[int, ...] | str, numbers("layers", "all"), WRITTEN_AS_RANGES] = Field(
        default="all", description="Blocks, counted from 0."
    )
    experts: Annotated[tuple[int, ...] | str | None, numbers("experts", "all", "none"), WRITTEN_AS_RANGES] = Field(
        default=None,
        description="Which of their routed experts. With none it places all but those, and without this key whole "
        "blocks.",
    )
    workers: Annotated[tuple[str, ...], WORKER_NAMES] = Field(description="Names. CPU stands for all CPU workers.")


class Placement(Section):
    removable = frozenset({"expert_cache", "tensor_split", "profile", "threads", "threads_batch", "cpus", "isa"})

    gpu_layers: Annotated[int | str, one_of(int, "all", "auto")] = Field(
        default="auto",
        description="As -ngl: the output layer and the last N-1 blocks go to GPUs. Giving it turns cpu_moe: auto off.",
    )
    cpu_moe: Annotated[bool | int | str, one_of(bool, int, "auto")] = Field(
        default="auto", description="Keeps routed experts on the CPU: all of them, or those of the first N blocks."
    )
    expert_cache: Annotated[int | str | None, CACHE_SIZE, WRITTEN_AS_CACHE_SIZE] = Field(
        default=None,
        description="Memory on each GPU for the CPU's most recently used experts: a size, auto for all that is spare, "
        "or 0. By default there is a cache if it pays, and if gpu_layers and cpu_moe are auto.",
    )
    no_host: Annotated[bool | str, one_of(bool, "auto")] = Field(
        default="auto",
        description="True packs the CPU's weights. False keeps the file's layout, and streams experts to the GPU for "
        "long steps.",
    )
    offload_rows: Annotated[int | str, one_of(int, "auto")] = Field(
        default="auto", description="With no_host false: the shortest step that streams."
    )
    repack: Annotated[bool, one_of(bool)] = Field(
        default=True, description="False maps the file, as --no-repack. The model may then be larger than memory."
    )
    split: Annotated[str, one_of("auto", *SPLITS)] = Field(
        default="auto", description="How CPU workers divide a layer."
    )
    tensor_split: Annotated[tuple[float, ...] | None, PROPORTIONS] = Field(
        default=None, description="As -ts: each GPU's proportion of the blocks. The default follows their memory."
    )
    override_tensor: Annotated[tuple[Override, ...], OVERRIDES, WRITTEN_AS_OVERRIDES] = Field(
        default=(), description="As -ot: REGEX=TARGET. These come before the rules."
    )
    rules: tuple[Rule, ...] = Field(
        default=(), max_length=MAX_RULES, description="The first match wins. They come before gpu_layers and cpu_moe."
    )
    profile: Annotated[str | None, Field(min_length=1), WRITTEN_AS_PATH] = Field(
        default=None, description="A file from --save-profile, which says which experts are used most."
    )
    threads: int | None = Field(
        default=None, ge=1, le=1 << 24, description="As -t: threads in all. The default is one for each core."
    )
    threads_batch: int | None = Field(
        default=None, ge=1, le=1 << 24, description="As -tb: threads in steps of several rows. The default is threads."
    )
    cpus: Annotated[tuple[int, ...] | None, numbers("CPUs"), WRITTEN_AS_RANGES] = Field(
        default=None, description="As --cpu-range and --cpu-mask: the only CPUs that this host's workers may use."
    )
    isa: Annotated[str | None, one_of(*ISAS)] = Field(
        default=None, description="The kernels' instruction set. The default is the best."
    )


class Draft(Section):
    model: ModelOrSource
    placement: Placement = Placement()

    @field_validator("model")
    @classmethod
    def _has_a_source(cls, model: Model) -> Model:
        if not model.source:
            raise ValueError("source needs a value.")
        return model


class ListedModel(Model):
    """One of several models, or a folder of them."""

    name: str = Field(
        default="", min_length=1, max_length=256, description="What requests call it. The default is its file's name."
    )
    folder: Annotated[str, WRITTEN_AS_PATH] = Field(
        default="", min_length=1, description="In place of source, as --models-dir: every model in this folder."
    )
    placement: Placement = Field(default=Placement(), description="These keys replace those at the top.")
    draft: Draft | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.source) == bool(self.folder) or (self.folder and self.name):
            raise ValueError("give a source, which may have a name, or else a folder.")
        return self


def _folder_as_list(value: Any) -> Any:
    """`models: DIR` is short for `models: [{folder: DIR}]`."""
    return [{"folder": value}] if isinstance(value, str) else value


_ListedOrSource = Annotated[ListedModel, BeforeValidator(_source_as_model, json_schema_input_type=str | ListedModel)]
_ListOrFolder = Annotated[
    tuple[_ListedOrSource, ...],
    Field(max_length=MAX_MODELS),
    BeforeValidator(_folder_as_list, json_schema_input_type=str | tuple[_ListedOrSource, ...]),
]


class _DeclaredServe(Section):
    grpc: Annotated[Address, ADDRESS, WRITTEN_AS_TEXT] = Field(
        default=Address("127.0.0.1", 50051), description="HOST:PORT"
    )
    http: Annotated[Address, ADDRESS, WRITTEN_AS_TEXT] = Field(
        default=Address("127.0.0.1", 8080), description="HOST:PORT"
    )
    metrics: Annotated[Address | None, ADDRESS, WRITTEN_AS_TEXT] = Field(
        default=None, description="HOST:PORT for /metrics and health checks alone, with no token."
    )
    cors_origins: Annotated[tuple[str, ...], ORIGINS] = Field(
        default=(),
        description="As --cors-origin: web pages that may call, beyond localhost. Their hosts are accepted in Host "
        "too.",
    )
    cache_dir: Annotated[str | None, Field(min_length=1), WRITTEN_AS_PATH] = Field(
        default=None, description="As --cache-dir: a folder that keeps the prefix cache across restarts."
    )
    cache_disk: Annotated[int | None, SIZE, WRITTEN_AS_SIZE] = Field(
        default=None, description="As --cache-disk: the most that this folder holds. The default is 32GiB."
    )


# The other keys of `serve` are made from the flags at run time, so a type checker sees only the declared keys.
if TYPE_CHECKING:
    Serve = _DeclaredServe
else:
    Serve = create_model("Serve", __base__=_DeclaredServe, **serve_keys.serve_fields())


class Deployment(Section):
    """A numoe deployment."""

    removable = frozenset({"draft"})

    version: Annotated[Literal[1], BeforeValidator(read_scalar)] = 1
    model: ModelOrSource = Field(
        default=Model(), description="The model that is loaded at start-up. With no source, settings for all of models."
    )
    workers: tuple[Worker, ...] = Field(
        default=(), max_length=MAX_WORKERS, description="The default is one for each NUMA node and one for each GPU."
    )
    placement: Placement = Placement()
    draft: Draft | None = Field(default=None, description="A second, smaller model on the same workers.")
    serve: Serve = Serve()
    models: _ListOrFolder = Field(default=(), description="Models that load when requests name them, or their folder.")

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if not self.model.source and not self.models:
            missing_key = "model.source" if "model" in self.model_fields_set else "model"
            raise ValueError(f"{missing_key} needs a value.")
        return self

    @field_validator("workers")
    @classmethod
    def _workers_differ(cls, workers: tuple[Worker, ...]) -> tuple[Worker, ...]:
        name = _first_repeated([worker.name for worker in workers if worker.name])
        if name is not None:
            raise ValueError(f"two workers are named {name!r}.")
        address = _first_repeated([worker.address for worker in workers if worker.address])
        if address is not None:
            raise ValueError(f"two workers have the address {address}.")
        return workers


def _first_repeated(items: list[_Item]) -> _Item | None:
    for item in items:
        if items.count(item) > 1:
            return item
    return None


_ModelSection = TypeVar("_ModelSection", Deployment, Draft)
_AnyModel = TypeVar("_AnyModel", bound=Model)


def load_deployment(path: Path) -> Deployment:
    """A model, an adapter or a profile that lies beside the file is found from any working directory."""
    folder = path.parent
    deployment = _with_paths_from(folder, yaml_file.load(path, Deployment))
    # A key that is changed counts as stated, so only the sections that the file has are changed.
    if "serve" in deployment.model_fields_set:
        deployment = deployment.changed(serve=with_absolute_paths(deployment.serve, folder))
    if deployment.models:
        deployment = deployment.changed(models=tuple(_listed_from(folder, each) for each in deployment.models))
    if deployment.draft:
        deployment = deployment.changed(draft=_with_paths_from(folder, deployment.draft))
    return deployment


def with_absolute_paths(serve: Serve, folder: Path) -> Serve:
    """A relative path starts at the folder."""
    file_keys = [key for key, action in serve_keys.ACTIONS.items() if serve_keys.is_path(action)]
    paths = {}
    for key in ("cache_dir", *file_keys):
        name = getattr(serve, key)
        if name:
            paths[key] = os.path.abspath(folder / os.path.expanduser(name))
    return serve.changed(**paths)


def _with_paths_from(folder: Path, section: _ModelSection) -> _ModelSection:
    return section.changed(
        model=_model_from(folder, section.model), placement=_placement_from(folder, section.placement)
    )


def _listed_from(folder: Path, listed: ListedModel) -> ListedModel:
    listed = _model_from(folder, listed)
    if listed.folder:
        listed = listed.changed(folder=_path_if_in(folder, listed.folder))
    if listed.draft:
        listed = listed.changed(draft=_with_paths_from(folder, listed.draft))
    return listed.changed(placement=_placement_from(folder, listed.placement))


def _model_from(folder: Path, model: _AnyModel) -> _AnyModel:
    if model.source:
        model = model.changed(source=_path_if_in(folder, model.source))
    if isinstance(model.mmproj, str):
        model = model.changed(mmproj=_path_if_in(folder, model.mmproj))
    if model.lora:
        model = model.changed(lora=tuple(each._replace(path=_path_if_in(folder, each.path)) for each in model.lora))
    return model


def _placement_from(folder: Path, placement: Placement) -> Placement:
    return placement.changed(profile=_path_if_in(folder, placement.profile)) if placement.profile else placement


def _path_if_in(folder: Path, name: str) -> str:
    return str(folder / name) if os.path.exists(folder / name) else name
