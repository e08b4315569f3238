"""Opens a checkpoint's files, and explains those that are not what they seem."""

import json
import mmap
import os
import stat
from pathlib import Path
from typing import Any

from numoe.errors import InputError

MAX_JSON_BYTES = 100 << 20
MAX_MATRICES = 1 << 19  # This is for one file. Kimi K2 has 70,000.


def map_file(path: Path) -> mmap.mmap:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file.")
        if not status.st_size:
            raise InputError(f"{path} is empty. Download it again.")
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{str(path)!r} is not a possible name for a file.") from None


def truncated(path: Path) -> InputError:
    return InputError(f"{path} is truncated: it ends before the data that its header describes. Download it again.")


def check_matrices(count: int, path: Path) -> None:
    """Each matrix has an extent, so a short header could otherwise ask for gigabytes of extents."""
    if count > MAX_MATRICES:
        raise InputError(f"{path} is damaged: it claims more than {MAX_MATRICES} matrices. Download it again.")


def foreign(path: Path, start: bytes, expected: str) -> InputError:
    """Returns the error for a file of another kind than expected. `start` has its first bytes."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        return InputError(f"{path} is an HTML page, not {expected}. The download probably failed: try it again.")
    if start[8:10] == b'{"' and expected == "a GGUF file":
        return InputError(f"{path} is a safetensors file. Give the folder that holds it and its config.json.")
    return InputError(f"{path} is not {expected}.")


def parse_json(data: bytes, path: Path, expected: str = "a JSON object") -> dict[str, Any]:
    if len(data) > MAX_JSON_BYTES:
        raise InputError(f"{path} has more than {MAX_JSON_BYTES >> 20} MiB of JSON.")
    try:
        value = json.loads(data)  # This takes a BOM, and UTF-16 too.
        json.dumps(value, ensure_ascii=False).encode()  # This fails for text that UTF-8 cannot hold.
    except UnicodeEncodeError:
        raise InputError(f"{path} is damaged: a text in it has half of a surrogate pair.") from None
    except json.JSONDecodeError as error:
        if error.doc.lstrip().startswith("{"):
            raise InputError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}.") from None
        value = None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise foreign(path, data[:64], expected)
    return value


def read_bytes(path: Path) -> bytes:
    with map_file(path) as data:
        return data[: MAX_JSON_BYTES + 1]


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)
