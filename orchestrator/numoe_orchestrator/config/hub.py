"""Turns what the user typed for MODEL into a path, by way of the Hugging Face hub if need be.

OWNER/NAME is a repository of safetensors. OWNER/NAME:TYPE is one of a repository's GGUF files, as with -hf.
In place of the type, it may have a file's path within the repository.
huggingface_hub is imported only where it is used, because importing it takes a noticeable part of a start.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from numoe.checkpoint.files import MAX_JSON_BYTES
from numoe.checkpoint.gguf_splits import splits_of
from numoe.checkpoint.safetensors_file import weight_files
from numoe.errors import InputError, NumoeError, UnavailableError
from numoe.models.reading.folder import read_config
from numoe.platform.files import grow_sparse
from numoe_orchestrator.config import gguf_names

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]{0,64}|[\w./+-]{1,255}\.gguf))?", re.ASCII)
_SMALL_FILES = ["*.json", "*.jinja", "tiktoken.model"]
_PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_DEFAULT_GGUF_TYPES = ("Q4_K_M", "Q8_0")
_GGUF_HEADER_BYTES = 32 << 20  # A vocabulary of 260,000 tokens takes 16 MiB.
_SAFETENSORS_LENGTH_BYTES = 8  # Such a file starts with the length of its header.


def locate(source: str, weights: bool = True, with_mmproj: bool = False) -> Path:
    """Downloads what is missing. Without `weights`, a repository of safetensors needs only its small files."""
    path = _find_on_disk(source, weights)
    if path is not None:
        return path

    repository, gguf_type = _parse_hub_name(source)
    if gguf_type is not None:
        files = _choose_gguf_files(repository, gguf_type, with_mmproj)
        return _download(repository, files) / files[0]
    folder = _download_small_files(repository, weights)
    if not weights:
        return folder
    return _download(repository, [file.name for file in weight_files(folder)])


def locate_headers(source: str, scratch: Path) -> Path:
    """Like `locate`, but fetches only the headers of weights that are not here yet, into sparse files in `scratch`."""
    path = _find_on_disk(source, weights=True)
    if path is not None:
        return path

    repository, gguf_type = _parse_hub_name(source)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if gguf_type is not None:
        files = _choose_gguf_files(repository, gguf_type)
        with _hub_errors(repository):
            for file in files:
                _make_sparse_copy(repository, file, _GGUF_HEADER_BYTES, folder)
        return folder / Path(files[0]).name

    for small_file in _download_small_files(repository, weights=True).glob("*.json"):
        shutil.copy(small_file, folder)
    with _hub_errors(repository):
        for weight_file in weight_files(folder):
            length_field = _download_start(repository, weight_file.name, _SAFETENSORS_LENGTH_BYTES)
            header_bytes = _SAFETENSORS_LENGTH_BYTES + int.from_bytes(length_field, "little")
            _make_sparse_copy(repository, weight_file.name, header_bytes, folder)
    return folder


def _parse_hub_name(source: str) -> tuple[str, str | None]:
    """Returns the repository and the GGUF type. The type is None for safetensors, and empty for the default type."""
    match = _HUB_NAME.fullmatch(source)
    if not match or match[1].lower().endswith((".gguf", ".safetensors")):
        raise InputError(
            f"{source!r} does not exist. MODEL is a GGUF file, a Hugging Face folder, or a hub name like OWNER/NAME."
        )
    return match[1], match[2]


def _find_on_disk(source: str, weights: bool) -> Path | None:
    """Finds a local path, or a complete copy in the hub's cache. Neither needs the network."""
    path = Path(os.path.expanduser(source))
    if source and os.path.exists(path):
        return path

    repository, gguf_type = _parse_hub_name(source)
    try:
        snapshot = cached_snapshot(repository)
        if gguf_type is not None:
            return _cached_gguf(snapshot, gguf_type)
        return snapshot if _is_complete(snapshot, weights) else None
    except (OSError, InputError):  # The copy is missing or partial.
        return None


def cached_snapshot(repository: str) -> Path:
    """Returns the cache's folder for the repository's main branch. Raises OSError if the cache has none.

    huggingface_hub's functions for this take 80 to 190 ms to import, which every start would pay, while its constants
    take 2 ms. The layout is a documented one, and a test holds this function to the library's answer.
    """
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    commit = (folder / "refs/main").read_text().strip()
    return folder / "snapshots" / commit


def _cached_gguf(snapshot: Path, gguf_type: str) -> Path | None:
    from huggingface_hub import constants

    cached = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*.gguf")]
    # Only the hub can say that a repository lacks the best of the default types.
    default_types = _DEFAULT_GGUF_TYPES if constants.HF_HUB_OFFLINE else _DEFAULT_GGUF_TYPES[:1]
    files = gguf_names.files_of_model(cached, gguf_type, default_types)
    return splits_of(snapshot / files[0])[0] if files else None


def _is_complete(snapshot: Path, weights: bool) -> bool:
    needed = [snapshot / "config.json", snapshot / "tokenizer_config.json"]
    if not (snapshot / "tiktoken.model").exists():
        needed.append(snapshot / "tokenizer.json")
    if weights:
        needed.extend(weight_files(snapshot))
    return all(file.exists() for file in needed)


def downloaded_mmproj(source: str) -> Path | None:
    """Finds the image encoder that was downloaded with a GGUF from the hub."""
    if os.path.exists(os.path.expanduser(source)):
        return None
    match = _HUB_NAME.fullmatch(source)
    if not match or match[2] is None:
        return None
    try:
        snapshot = cached_snapshot(match[1])
        found = gguf_names.best_mmproj(str(file) for file in snapshot.rglob("*.gguf"))
    except (OSError, InputError):
        return None
    return Path(found) if found else None


def _choose_gguf_files(repository: str, gguf_type: str, with_mmproj: bool = False) -> list[str]:
    """An empty type stands for a default type, or else for the first type that the repository has."""
    from huggingface_hub import model_info

    with _hub_errors(repository):
        files = [sibling.rfilename for sibling in model_info(repository).siblings or ()]
    types = gguf_names.types_among(files)
    chosen = gguf_names.files_of_model(files, gguf_type, [*_DEFAULT_GGUF_TYPES, *types])
    if chosen:
        encoder = gguf_names.best_mmproj(files) if with_mmproj else None
        return [*chosen, encoder] if encoder else chosen

    wanted = f"{gguf_type} GGUF file" if gguf_type else "GGUF file"
    advice = f"It has {', '.join(types):.300}." if types else "For safetensors, name it with -m and no type."
    raise InputError(f"{repository} has no {wanted}. {advice}")


def _download_small_files(repository: str, weights: bool) -> Path:
    folder = _download(repository, _SMALL_FILES)
    if not (folder / "config.json").exists():
        raise InputError(f"{repository} has no config.json. If it holds GGUF files, name it with -hf.")
    if weights:
        read_config(folder / "config.json")  # This refuses a model before we fetch gigabytes of it.
    return folder


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(repository):
        return Path(snapshot_download(repository, allow_patterns=patterns))


def _make_sparse_copy(repository: str, file: str, header_bytes: int, folder: Path) -> None:
    """The copy has the file's header and the file's size, and takes no space for the rest."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with open(folder / Path(file).name, "wb") as copy:
        copy.write(_download_start(repository, file, min(header_bytes, MAX_JSON_BYTES)))
        grow_sparse(copy, get_hf_file_metadata(hf_hub_url(repository, file)).size or copy.tell())


def _download_start(repository: str, file: str, size: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers()
    headers["Range"] = f"bytes=0-{size - 1}"
    data = bytearray()
    with get_session().stream("GET", hf_hub_url(repository, file), headers=headers, follow_redirects=True) as reply:
        reply.raise_for_status()
        for chunk in reply.iter_bytes(1 << 20):
            data += chunk
            if len(data) >= size:  # A server may ignore the range.
                break
    return bytes(data[:size])


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    kind: type[NumoeError] = InputError
    try:
        yield
    except NumoeError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on huggingface.co, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "there is no such model, or it is private"
    except Exception as error:  # The hub's HTTP library has errors of its own.
        message = str(error).strip() or type(error).__name__
        reason = message.splitlines()[0].rstrip(".")
        if _may_pass(error):
            kind = UnavailableError
    else:
        return
    raise kind(f"{repository!r} is not a local path, and cannot be fetched from the Hugging Face hub: {reason}.")


def _may_pass(error: Exception) -> bool:
    """Returns whether another try may succeed, as after a fault of the network or of the hub."""
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE or isinstance(error, errors.HFValidationError | PermissionError):
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status is None or status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _PASSING_STATUSES
