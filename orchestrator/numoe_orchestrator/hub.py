"""From what the user typed for MODEL to a path, by way of the Hugging Face hub if need be."""

import os
import re
from pathlib import Path

from numoe.checkpoint import huggingface
from numoe.checkpoint.safetensors_file import weight_files
from numoe.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_SMALL_FILES = ["*.json", "*.jinja"]


def locate(source: str, weights: bool = True) -> Path:
    path = Path(os.path.expanduser(source))
    if source and os.path.exists(path):
        return path
    if not _HUB_NAME.fullmatch(source) or source.lower().endswith((".gguf", ".safetensors")):
        raise InputError(
            f"{source!r} does not exist. MODEL is a GGUF file, a Hugging Face folder, or a hub name like OWNER/NAME."
        )
    return _cached(source, weights) or _download(source, weights)


def _cached(name: str, weights: bool) -> Path | None:
    """A complete copy needs no network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [folder / "tokenizer.json", folder / "tokenizer_config.json", *(weight_files(folder) if weights else [])]
    return folder if all(file.exists() for file in needed) else None


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=patterns))
        except errors.GatedRepoError:
            reason = "it is gated. Accept its terms on huggingface.co, and set HF_TOKEN"
        except errors.RepositoryNotFoundError:
            reason = "there is no such model, or it is private"
        except Exception as error:  # The hub's HTTP library has errors of its own.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(f"{name!r} is not a local path, and cannot be fetched from the Hugging Face hub: {reason}.")

    folder = fetch(_SMALL_FILES)
    if not (folder / "config.json").exists():
        raise InputError(f"{name} has no config.json. If it holds GGUF files, download one and give its path.")
    if weights:
        huggingface.read_config(folder / "config.json")  # Refuse a model before fetching gigabytes of it.
        folder = fetch([file.name for file in weight_files(folder)])
    return folder
