"""The deployment file. The strings under the keys are their descriptions in deploy/deployment.schema.json."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from numoe.plan import MAX_SLOTS, MAX_STEP_ROWS, MAX_WORKERS
from numoe_orchestrator.config import yaml_file
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.choices import CACHE_TYPES, GPU_KINDS, ISAS, QUANTISATIONS, SPLITS
from numoe_orchestrator.config.file_values import PROPORTIONS, SIZE, Kind, Section, numbers, one_of, plain
from numoe_orchestrator.config.origins import read_origins

MAX_RULES = 2048
MAX_OVERRIDES = 256
MAX_PATTERN_CHARACTERS = 4096

Override = tuple[str, str]  # a pattern for tensors' names, and their target


def read_overrides(value: Any) -> tuple[Override, ...]:
    """A comma ends an entry only after its target, so a pattern may say {1,2}."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    entries = re.findall(r"\s*([^=]*)(=?)([^,]*),?", text.strip().strip(","))[:-1]
    if len(entries) > MAX_OVERRIDES or any(len(pattern) > MAX_PATTERN_CHARACTERS for pattern, *_ in entries):
        raise ValueError(f"the limit is {MAX_OVERRIDES} patterns of {MAX_PATTERN_CHARACTERS} characters.")
    for pattern, equals, target in entries:
        if not pattern or not target.strip():
            raise ValueError(f"{pattern + equals + target!r:.60} is not REGEX=TARGET, like exps=CPU.")
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{pattern!r:.60} is not a regular expression: {error}.") from None
    return tuple((pattern, target.strip()) for pattern, _, target in entries)


def _read_names(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("give a list of workers' names.")
    return tuple(dict.fromkeys(name.strip() for name in names))


_TEXT: dict[str, Any] = {"type": "string"}
_TEXTS = (_TEXT, {"type": "array", "items": _TEXT})
_ADDRESS = Kind(lambda text: Address.parse(str(text)), _TEXT)


class Model(Section):
    source: str = Field(min_length=1)
    """A GGUF file, a Hugging Face folder, or a hub name."""
    quantize: Annotated[str, one_of(*QUANTISATIONS)] = "q8_0"
    """What safetensors become while loading."""
    context: int | None = Field(default=None, ge=1, le=1 << 24)
    """Tokens of KV cache, shared by all sequences. The default is the model's length, or what fits."""
    step_rows: int = Field(default=2048, ge=1, le=MAX_STEP_ROWS)
    """The most rows in a step, as -ub."""
    cache_type_k: Annotated[str, one_of(*CACHE_TYPES)] = "f16"
    """As -ctk: how the KV cache holds keys, or latents."""
    cache_type_v: Annotated[str, one_of(*CACHE_TYPES)] = "f16"
    """As -ctv: how it holds values."""
    states: int | None = Field(default=None, ge=2, le=MAX_SLOTS)
    """Of a model with recurrent blocks: one for each running request, and others for prefixes. The default is 8."""


ModelOrSource = Annotated[
    Model,
    BeforeValidator(lambda v: {"source": v} if isinstance(v, str) else v, json_schema_input_type=str | Model),
]


class Worker(Section):
    name: str = Field(default="", min_length=1, max_length=64)
    """For rules, messages and metrics. The default is cpu0, gpu0 and so on."""
    kind: Annotated[str, one_of("cpu", *GPU_KINDS)] = "cpu"
    """The CPU, or a GPU's backend."""
    numa_node: int | None = Field(default=None, ge=0)
    """The node whose cores and memory a CPU worker takes."""
    cpus: Annotated[tuple[int, ...] | None, numbers("CPUs")] = None
    """Logical CPUs, like 0-7,16-23."""
    device: int | None = Field(default=None, ge=0, le=1024)
    """Which of its backend's GPUs. The default is the next one."""
    memory: Annotated[int | None, SIZE] = None
    """The most that it may use, like 30GiB. The default is what is free."""
    address: Annotated[Address | None, _ADDRESS] = None
    """HOST:PORT of a `numoe worker` on another host. It takes a run of whole blocks."""
    ray: int | None = Field(default=None, ge=1, le=1024)
    """Starts such a worker on the Ray cluster of RAY_ADDRESS, with so many CPUs."""
    blocks: int | None = Field(default=None, ge=1, le=1024)
    """How many blocks a remote worker takes. The default follows its speed and memory."""

    @property
    def is_remote(self) -> bool:
        return bool(self.address or self.ray)

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> "Worker":
        if self.is_remote and self.model_fields_set - {"name", "memory", "blocks", "ray" if self.ray else "address"} - {
            "kind" * (self.kind == "cpu")
        }:
            raise ValueError("a remote worker has an address or ray, and may have a name, memory and blocks.")
        if self.blocks and not self.is_remote:
            raise ValueError("only a remote worker has blocks. Use rules for the others.")
        if self.kind == "cpu" and self.device is not None:
            raise ValueError(f"a worker with a device needs the kind {' or '.join(GPU_KINDS)}.")
        if self.kind != "cpu" and self.numa_node is not None:
            raise ValueError("only a CPU worker has a numa_node. Give a GPU worker cpus instead.")
        return self


class Rule(Section):
    layers: Annotated[tuple[int, ...] | str, numbers("layers", "all")] = "all"
    """Blocks, counted from 0."""
    experts: Annotated[tuple[int, ...] | str | None, numbers("experts", "all", "none")] = None
    """Which of their routed experts. With none it places all but those, and without this key whole blocks."""
    workers: Annotated[tuple[str, ...], Kind(_read_names, *_TEXTS)]
    """Names. CPU stands for all CPU workers."""


class Placement(Section):
    removable = frozenset({"tensor_split", "profile", "threads", "isa"})

    gpu_layers: Annotated[int | str, one_of(int, "all", "auto")] = "auto"
    """As -ngl: the output layer and the last N-1 blocks go to GPUs. Giving it turns cpu_moe: auto off."""
    cpu_moe: Annotated[bool | int | str, one_of(bool, int, "auto")] = "auto"
    """Keeps routed experts on the CPU: all of them, or those of the first N blocks."""
    no_host: Annotated[bool | str, one_of(bool, "auto")] = "auto"
    """True packs the CPU's weights. False keeps the file's layout, and streams experts to the GPU for long steps."""
    offload_rows: Annotated[int | str, one_of(int, "auto")] = "auto"
    """With no_host false: the shortest step that streams."""
    repack: Annotated[bool, one_of(bool)] = True
    """False maps the file, as --no-repack. The model may then be larger than memory."""
    split: Annotated[str, one_of("auto", *SPLITS)] = "auto"
    """How CPU workers divide a layer."""
    tensor_split: Annotated[tuple[float, ...] | None, PROPORTIONS] = None
    """As -ts: each GPU's proportion of the blocks. The default follows their memory."""
    override_tensor: Annotated[tuple[Override, ...], Kind(read_overrides, *_TEXTS)] = ()
    """As -ot: REGEX=TARGET. These come before the rules."""
    rules: tuple[Rule, ...] = Field(default=(), max_length=MAX_RULES)
    """The first match wins. They come before gpu_layers and cpu_moe."""
    profile: str | None = Field(default=None, min_length=1)
    """A file from --save-profile, which says which experts are used most."""
    threads: int | None = Field(default=None, ge=1, le=1 << 24)
    """As -t: threads in all. The default is one for each core."""
    isa: Annotated[str | None, one_of(*ISAS)] = None
    """The kernels' instruction set. The default is the best."""


class Draft(Section):
    model: ModelOrSource
    placement: Placement = Placement()


class Serve(Section):
    grpc: Annotated[Address, _ADDRESS] = Address("127.0.0.1", 50051)
    """HOST:PORT"""
    http: Annotated[Address, _ADDRESS] = Address("127.0.0.1", 8080)
    """HOST:PORT"""
    metrics: Annotated[Address | None, _ADDRESS] = None
    """HOST:PORT for /metrics and health checks alone, with no token."""
    cors_origins: Annotated[tuple[str, ...], Kind(read_origins, *_TEXTS)] = ()
    """As --cors-origin: web pages that may call, beyond localhost. Their hosts are accepted in Host too."""


class Deployment(Section):
    """A numoe deployment."""

    removable = frozenset({"draft"})

    version: Annotated[Literal[1], BeforeValidator(plain)] = 1
    model: ModelOrSource
    workers: tuple[Worker, ...] = Field(default=(), max_length=MAX_WORKERS)
    """The default is one for each NUMA node and one for each GPU."""
    placement: Placement = Placement()
    draft: Draft | None = None
    """A second, smaller model on the same workers."""
    serve: Serve = Serve()

    @field_validator("workers")
    @classmethod
    def _names_differ(cls, workers: tuple[Worker, ...]) -> tuple[Worker, ...]:
        names = [worker.name for worker in workers if worker.name]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two workers are named {repeated!r}.")
        addresses = [worker.address for worker in workers if worker.address]
        if shared := next((address for address in addresses if addresses.count(address) > 1), None):
            raise ValueError(f"two workers have the address {shared}.")
        return workers


def load_deployment(path: Path) -> Deployment:
    """A model or a profile beside the file is found from any working directory."""

    def beside(name: str) -> str:
        return str(path.parent / name) if os.path.exists(path.parent / name) else name

    def located(part: Any) -> Any:
        placement = part.placement
        if placement.profile:
            placement = placement.changed(profile=beside(placement.profile))
        return part.changed(model=part.model.changed(source=beside(part.model.source)), placement=placement)

    deployment: Deployment = located(yaml_file.load(path, Deployment))
    return deployment.changed(draft=located(deployment.draft)) if deployment.draft else deployment
