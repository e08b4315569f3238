"""A file for each model family, named after its GGUF architecture."""

from importlib import import_module

from numoe.checkpoint import Checkpoint
from numoe_worker.models.decoder import Decoder


def model_for(checkpoint: Checkpoint) -> Decoder:
    family: type[Decoder] = import_module(f"{__name__}.{checkpoint.config.architecture}").Model
    return family(checkpoint)
