"""Turns a deployment that lists several models into a deployment for each."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from numoe.errors import InputError, UnknownModelError
from numoe_orchestrator.config import gguf_names
from numoe_orchestrator.config.deployment import MAX_MODELS, Deployment, ListedModel, Model


def listed_deployments(whole: Deployment) -> dict[str, Deployment]:
    """The keys are the models' names. `whole.model` is not among them."""
    deployments: dict[str, Deployment] = {}
    sources: dict[str, str] = {}
    for listed in whole.models:
        for name, source in _names_and_sources(listed):
            if name.casefold() in sources:
                raise InputError(f"Two models are named {name!r}: {sources[name.casefold()]} and {source}. Rename one.")
            if len(sources) == MAX_MODELS:
                raise InputError(f"There are more than {MAX_MODELS} models.")
            sources[name.casefold()] = source
            deployments[name] = _deployment_for(whole, listed.changed(source=source))
            if listed.folder:
                deployments[name] = _with_own_mmproj(deployments[name], Path(listed.folder))
    return deployments


def one_model(whole: Deployment, name: str) -> Deployment:
    """Returns the listed model of that name, or else the deployment's own `model`."""
    if not whole.models:
        return whole
    listed = listed_deployments(whole)
    if whole.model.source and not find_name(name, listed):
        return whole.changed(models=())
    return listed[known_name(name, listed)]


def short_name_of(source: str) -> str:
    is_path = os.path.exists(os.path.expanduser(source))
    name = Path(source).absolute().name if is_path else source.rstrip(":")
    return gguf_names.without_ending(name)


def find_name(asked: str, names: Collection[str]) -> str | None:
    """Letter case does not matter. Ollama's clients add ":latest", and llama.cpp's may add ".gguf"."""
    by_folded = {name.casefold(): name for name in names}
    folded = asked.casefold()
    return by_folded.get(folded) or by_folded.get(folded.removesuffix(":latest").removesuffix(".gguf"))


def known_name(asked: str, names: Collection[str]) -> str:
    name = find_name(asked, names)
    if name is None:
        problem = f"There is no model {asked!r:.100}." if asked else "Name a model."
        raise UnknownModelError(f"{problem} The models are: {', '.join(names):.4000}.")
    return name


def _names_and_sources(listed: ListedModel) -> list[tuple[str, str]]:
    if listed.folder:
        return _models_in(listed.folder)
    return [(listed.name or short_name_of(listed.source), listed.source)]


def _deployment_for(whole: Deployment, listed: ListedModel) -> Deployment:
    shared = Model() if whole.model.source else whole.model
    own_settings = {key: getattr(listed, key) for key in listed.model_fields_set & Model.model_fields.keys()}
    own_placement = {key: getattr(listed.placement, key) for key in listed.placement.model_fields_set}
    return whole.changed(
        model=shared.changed(**own_settings),
        placement=whole.placement.changed(**own_placement),
        draft=listed.draft,
        models=(),
    )


def _with_own_mmproj(deployment: Deployment, listed_folder: Path) -> Deployment:
    """An encoder belongs to the models that lie beside it, if they have a folder of their own."""
    path = Path(deployment.model.source)
    if deployment.model.mmproj is not None or path.is_dir() or path.parent == listed_folder.expanduser().absolute():
        return deployment
    found = gguf_names.best_mmproj(str(file) for file in path.parent.iterdir() if not file.name.startswith("."))
    return deployment.changed(model=deployment.model.changed(mmproj=found)) if found else deployment


def _models_in(folder_name: str) -> list[tuple[str, str]]:
    """Returns each model's name and path."""
    folder = Path(folder_name).expanduser().absolute()
    try:
        models = [(_readable(name), str(path)) for name, path in _find_models(folder)]
    except OSError as error:
        raise InputError(f"Cannot list the models in {error.filename}: {error.strerror}.") from None
    if not models:
        raise InputError(f"{folder_name} has no GGUF file, and no folder that holds a model.")
    return models


def _find_models(folder: Path) -> Iterator[tuple[str, Path]]:
    """A model that is alone in an inner folder has the name of that folder. Any other has the name of its file."""
    for file in _gguf_files(folder):
        yield short_name_of(str(file)), file
    for inner in sorted(folder.iterdir()):
        if inner.name.startswith(".") or not inner.is_dir() or not os.access(inner, os.R_OK | os.X_OK):
            continue
        files = _gguf_files(inner)
        if len(files) == 1:
            yield inner.name, files[0]
        elif files:
            for file in files:
                yield short_name_of(str(file)), file
        elif (inner / "config.json").exists():
            yield inner.name, inner


def _gguf_files(folder: Path) -> list[Path]:
    files = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and path.is_file()]
    return [file for file in files if gguf_names.starts_a_model(file.name)]


def _readable(name: str) -> str:
    """A file's name need not be UTF-8, but a model's must."""
    return os.fsencode(name).decode(errors="replace")
