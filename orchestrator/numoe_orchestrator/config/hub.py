"""From what the user typed for MODEL to a path, by way of the Hugging Face hub if need be."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from numoe.checkpoint import huggingface
from numoe.checkpoint.files import MAX_JSON_BYTES
from numoe.checkpoint.gguf_model import splits_of
from numoe.checkpoint.safetensors_file import weight_files
from numoe.errors import InputError, NumoeError

# OWNER/NAME is a folder of safetensors. OWNER/NAME:TYPE is one of a repository's GGUF files, as with -hf.
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]{0,64}))?", re.ASCII)
_SMALL_FILES = ["*.json", "*.jinja", "tiktoken.model"]
_DEFAULT_TYPE = "Q4_K_M"
_GGUF_HEADER_BYTES = 32 << 20  # A vocabulary of 260,000 takes 16 MiB.


def locate(source: str, weights: bool = True) -> Path:
    if path := _on_disk(source, weights):
        return path
    name, kind = _parse(source)
    if kind is None:
        folder = _fetch_small_files(name, weights)
        return _fetch(name, [file.name for file in weight_files(folder)]) if weights else folder
    files = _gguf_files(name, kind)
    return _fetch(name, files) / files[0]


def locate_headers(source: str, scratch: Path) -> Path:
    """Like `locate`, but of files that are not here yet it fetches only the start, into sparse copies."""
    if path := _on_disk(source, weights=True):
        return path
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    def start_of(file: str, size: int) -> bytes:
        data, headers = b"", build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        with get_session().stream("GET", hf_hub_url(name, file), headers=headers, follow_redirects=True) as reply:
            for chunk in reply.raise_for_status().iter_bytes(1 << 20):
                if len(data := data + chunk) >= size:
                    break
        return data[:size]

    (name, kind), folder = _parse(source), Path(tempfile.mkdtemp(dir=scratch))
    if kind is None:
        for small in _fetch_small_files(name, weights=True).glob("*.json"):
            (folder / small.name).symlink_to(small)
    files = [file.name for file in weight_files(folder)] if kind is None else _gguf_files(name, kind)
    for file in files:
        with _hub_errors(name), open(folder / Path(file).name, "wb") as copy:
            length = 8 + int.from_bytes(start_of(file, 8), "little") if kind is None else _GGUF_HEADER_BYTES
            copy.write(start_of(file, min(length, MAX_JSON_BYTES)))
            copy.truncate(get_hf_file_metadata(hf_hub_url(name, file)).size)
    return folder if kind is None else folder / Path(files[0]).name


def _parse(source: str) -> tuple[str, str | None]:
    match = _HUB_NAME.fullmatch(source)
    if not match or match[1].lower().endswith((".gguf", ".safetensors")):
        raise InputError(
            f"{source!r} does not exist. MODEL is a GGUF file, a Hugging Face folder, or a hub name like OWNER/NAME."
        )
    return match[1], match[2]


def _on_disk(source: str, weights: bool) -> Path | None:
    """A complete copy in the hub's cache needs no network."""
    if source and os.path.exists(path := Path(os.path.expanduser(source))):
        return path
    name, kind = _parse(source)
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError, InputError):
        folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
        if kind is not None:
            files = _of_type([str(file.relative_to(folder)) for file in folder.rglob("*.gguf")], kind or _DEFAULT_TYPE)
            return splits_of(folder / files[0])[0] if files else None
        tokenizer = "tiktoken.model" if (folder / "tiktoken.model").exists() else "tokenizer.json"
        needed = [folder / file for file in ("config.json", tokenizer, "tokenizer_config.json")]
        if all(file.exists() for file in needed + (weight_files(folder) if weights else [])):
            return folder
    return None


def _of_type(files: list[str], kind: str) -> list[str]:
    """The first match, with its other shards."""
    ending = re.compile(rf"(?:^|[-._/]){re.escape(kind)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = sorted(file for file in files if ending.search(file) and "mmproj" not in file.lower())
    return [file for file in matches if ending.sub("", file) == ending.sub("", matches[0])]


def _gguf_files(name: str, kind: str) -> list[str]:
    from huggingface_hub import model_info

    with _hub_errors(name):
        files = [sibling.rfilename for sibling in model_info(name).siblings or ()]
    kinds = sorted({match[1] for file in files if (match := re.search(r"(\w+)(-\d{5}-of-\d{5})?\.gguf$", file))})
    if chosen := _of_type(files, kind or _DEFAULT_TYPE) or (not kind and kinds and _of_type(files, kinds[0])):
        return chosen
    others = f"It has {', '.join(kinds):.300}." if kinds else "For safetensors, name it with -m and no type."
    raise InputError(f"{name} has no {kind + ' ' if kind else ''}GGUF file. {others}")


def _fetch_small_files(name: str, weights: bool) -> Path:
    folder = _fetch(name, _SMALL_FILES)
    if not (folder / "config.json").exists():
        raise InputError(f"{name} has no config.json. If it holds GGUF files, name it with -hf.")
    if weights:
        huggingface.read_config(folder / "config.json")  # Refuse a model before fetching gigabytes of it.
    return folder


def _fetch(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(name):
        return Path(snapshot_download(name, allow_patterns=patterns))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except NumoeError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on huggingface.co, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "there is no such model, or it is private"
    except Exception as error:  # The hub's HTTP library has errors of its own.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    else:
        return
    raise InputError(f"{name!r} is not a local path, and cannot be fetched from the Hugging Face hub: {reason}.")
