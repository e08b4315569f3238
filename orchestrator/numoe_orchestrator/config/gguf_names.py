"""What the names of GGUF files say: which files are models, of which weight type, and which are image encoders.

A companion is a file that only goes with a model, such as an image encoder, a draft head or an importance matrix.
"""

import re
from collections.abc import Iterable, Sequence

_COMPANION = re.compile(r"(?:^|[-._/])(mmproj|mtp|eagle3|dflash|dspark|imatrix)(?=[-._/])", re.IGNORECASE)
# Where there is nothing else, a name like NAME-MTP-Q8_0.gguf is that of a whole model which has the feature.
_MODEL_WITH_FEATURE = re.compile(
    r"(?:^|/)(?!mmproj)[^/]+[-._](?:mtp|imatrix)[-._][^/]*(?:Q\d|F16|F32|FP4)", re.IGNORECASE
)
_ENCODER = re.compile(r"mmproj[^/]*\.gguf$", re.IGNORECASE)
_ENDING = r"(-\d{5}-of-\d{5})?\.gguf$"  # This follows the type in a file's name. Only a split has the numbers.
_LATER_SPLIT = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)


def without_ending(name: str) -> str:
    return re.sub(_ENDING, "", name, flags=re.IGNORECASE)


def starts_a_model(name: str) -> bool:
    """Says whether a file of this name is a whole model, or the first split of a model."""
    return bool(_without_companions([name], "")) and not _LATER_SPLIT.search(name)


def types_among(files: Sequence[str]) -> list[str]:
    """Returns the weight types that the models among the files have."""
    types = set()
    for file in _without_companions(files, ""):
        match = re.search(rf"(\w+){_ENDING}", file)
        if match:
            types.add(match[1])
    return sorted(types)


def files_of_model(files: Sequence[str], asked_type: str, default_types: Sequence[str]) -> list[str]:
    """Returns one model's file or splits, or an empty list. The default types are tried in turn if none is asked for.

    A file's name may stand in place of the type.
    """
    models = _without_companions(files, asked_type)
    candidates = [asked_type] if asked_type else default_types
    for gguf_type in candidates:
        chosen = _files_of_type(models, gguf_type)
        if chosen:
            return chosen
    return []


def best_mmproj(files: Iterable[str]) -> str | None:
    """Returns an image encoder among the files. numoe rounds an encoder's weights itself, so F16 loses nothing."""
    encoders = sorted(file for file in files if _ENCODER.search(file))
    halves = [file for file in encoders if "f16" in file.lower()]
    return next(iter(halves or encoders), None)


def _without_companions(files: Sequence[str], gguf_type: str) -> list[str]:
    """Returns the models among the files that may be of this type."""
    stem = re.sub(_ENDING, "", gguf_type).lower()
    ggufs = [file for file in files if file.lower().endswith(".gguf") and stem in file.lower()]
    models = [file for file in ggufs if not _COMPANION.search(file)]
    return models or [file for file in ggufs if _MODEL_WITH_FEATURE.search(file)]


def _files_of_type(files: Sequence[str], gguf_type: str) -> list[str]:
    """Returns the first model of that type, or with that file's name. A model is one file or several splits."""
    name = re.sub(_ENDING, "", gguf_type)
    is_file_name = name != gguf_type
    start = "^" if is_file_name else "(?:^|[-._/])"
    ending = re.compile(f"{start}{re.escape(name)}{_ENDING}", re.IGNORECASE)
    matches = sorted(file for file in files if ending.search(file))
    if not matches:
        return []
    first_stem = ending.sub("", matches[0])
    return [file for file in matches if ending.sub("", file) == first_stem]
