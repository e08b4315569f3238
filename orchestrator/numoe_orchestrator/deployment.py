"""The deployment file."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, field_validator, model_validator

from numoe_orchestrator import yaml_file
from numoe_orchestrator.addresses import Address
from numoe_orchestrator.hardware import parse_cpu_list

MAX_WORKERS = 64
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _plain(value: Any) -> Any:
    """A word or a number, from YAML's text."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    return int(word) if word.isascii() and word.isdigit() and len(word) < 19 else _WORDS.get(word, word)


def _one_of(*choices: object) -> PlainValidator:
    """Choices are words, and the types `bool` and `int`, which are kept apart."""

    def validate(value: Any) -> Any:
        value = _plain(value)
        if type(value) in choices or (isinstance(value, str) and value in choices):
            return value
        names = [{bool: "true, false", int: "a number"}.get(choice, str(choice)) for choice in choices]  # type: ignore[call-overload]
        raise ValueError(f"{value!r:.60} is not one of: {', '.join(names)}.")

    return PlainValidator(validate)


def _cpus(value: Any) -> tuple[int, ...]:
    cpus = parse_cpu_list(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
    if not cpus:
        raise ValueError("name at least one CPU.")
    return cpus


def _not_yet(what: str) -> PlainValidator:
    def refuse(_: Any) -> None:
        raise ValueError(f"this version of numoe has no {what}.")

    return PlainValidator(refuse)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}


class Model(_Section):
    source: str = Field(min_length=1)
    quantize: Annotated[str, _one_of("none", "q8_0", "q4_0")] = "q8_0"
    context: int | None = Field(default=None, ge=1, le=1 << 24)


class Worker(_Section):
    name: str | None = Field(default=None, min_length=1, max_length=64)
    kind: Annotated[str, _one_of("cpu")] = "cpu"
    numa_node: int | None = Field(default=None, ge=0)
    cpus: Annotated[tuple[int, ...] | None, PlainValidator(_cpus)] = None
    device: Annotated[None, _not_yet("GPU workers")] = None
    memory: Annotated[None, _not_yet("memory budgets")] = None
    address: Annotated[None, _not_yet("remote workers")] = None


class Placement(_Section):
    # With no GPU worker, any value of these four leaves everything packed on the CPU.
    gpu_layers: Annotated[int | str, _one_of(int, "all", "auto")] = "auto"
    cpu_moe: Annotated[bool | int | str, _one_of(bool, int, "auto")] = "auto"
    no_host: Annotated[bool | str, _one_of(bool, "auto")] = "auto"
    offload_rows: Annotated[int | str, _one_of(int, "auto")] = "auto"
    split: Annotated[str, _one_of("auto", "width", "experts", "layers")] = "auto"
    rules: Annotated[None, _not_yet("placement rules")] = None


class Serve(_Section):
    grpc: Annotated[Address, PlainValidator(lambda text: Address.parse(str(text)))] = Address("127.0.0.1", 50051)
    http: Annotated[Address, PlainValidator(lambda text: Address.parse(str(text)))] = Address("127.0.0.1", 8080)


class Deployment(_Section):
    version: Annotated[Literal[1], BeforeValidator(_plain)] = 1
    model: Annotated[Model, BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value)]
    workers: tuple[Worker, ...] = Field(default=(), max_length=MAX_WORKERS)
    placement: Placement = Placement()
    draft: Annotated[None, _not_yet("draft models")] = None
    serve: Serve = Serve()

    @field_validator("workers")
    @classmethod
    def _name_workers(cls, workers: tuple[Worker, ...]) -> tuple[Worker, ...]:
        names = [worker.name or f"cpu{index}" for index, worker in enumerate(workers)]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two workers are named {repeated!r}.")
        return tuple(worker.model_copy(update={"name": name}) for worker, name in zip(workers, names, strict=True))


def load_deployment(path: Path) -> Deployment:
    """A model beside the file is found from any working directory."""
    deployment = yaml_file.load(path, Deployment)
    beside = path.parent / deployment.model.source
    try:
        source = str(beside) if beside.exists() else deployment.model.source
    except OSError:
        return deployment
    return deployment.model_copy(update={"model": deployment.model.model_copy(update={"source": source})})
