"""Finds the block that predicts a model's later tokens."""

import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from numoe.errors import InputError
from numoe.models.model import LanguageModel

log = logging.getLogger(__name__)

_MAX_TRIED_FILES = 8


def find_predictor(model: LanguageModel, open_file: Callable[[Path], LanguageModel]) -> LanguageModel | None:
    """Looks in the model's own checkpoint, and then in the mtp files beside it. The most similar name goes first."""
    path = model.checkpoint.path
    if model.predictor or path.is_dir():
        return model.predictor

    def common_start(file: Path) -> int:
        """Returns how many characters, from the first on, the file's name has in common with the model's."""
        pairs = zip(file.name.lower().removeprefix("mtp-"), path.name.lower(), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    files = [file for file in sorted(path.parent.glob("[Mm][Tt][Pp]-*.gguf")) if common_start(file)]
    files.sort(key=common_start, reverse=True)
    for file in files[:_MAX_TRIED_FILES]:
        try:
            predictor = open_file(file)
        except InputError as error:
            log.info("Passing over %s: %s", file.name, error)
            continue
        if model.is_predicted_by(predictor):
            return predictor
    return None
