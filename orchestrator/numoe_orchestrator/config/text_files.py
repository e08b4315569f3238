"""Reads text files as people save them."""

import codecs
import re
from pathlib import Path

from numoe.errors import InputError


def read_text(path: Path, max_bytes: int) -> str:
    """Reads UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and line ends stay as they are."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes >> 10} KiB.")

    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, as UTF-32 and binary files do. Save the file as UTF-8.")
    return text


def read_prompt_text(path: Path, max_bytes: int) -> str:
    """Reads a text for a model, as llama.cpp does: line ends become line feeds, and a last line end is dropped."""
    return re.sub(r"\r\n?", "\n", read_text(path, max_bytes)).removesuffix("\n")
