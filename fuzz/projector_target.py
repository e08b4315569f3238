"""An image encoder, in an mmproj file or in its model's folder, and then encoding an image with it."""

import io
import json
import math
import random
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from PIL import Image

from fuzz import edits
from fuzz.gguf_headers import TENSOR_TYPES, read_plain_header, write_file
from fuzz.models import tiny_models
from fuzz.tensors import edit_tensors, resize
from fuzz.using import MAX_RUN_WEIGHTS, ONE_CORE, SCRATCH, is_new, recorded
from numoe.models.model import LanguageModel
from numoe.models.reading import open_model
from numoe.models.vision.encoder import Encoder, Size
from numoe.models.vision.reading import open_encoder
from numoe.step import PictureWork
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.planner import make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.requests.image_files import pictures_of

MAX_BYTES = edits.MAX_BYTES
_WORDS = edits.words_in("numoe/models/vision/*.py")
_FOLDER = tiny_models() / "vision"
_MMPROJS = {path.name.removeprefix("mmproj-"): read_plain_header(path) for path in _FOLDER.glob("mmproj-*")}
_MODELS = {name: open_model(_FOLDER / name) for name in _MMPROJS}
_SEEDS = [*sorted(_MMPROJS), *sorted(path.name for path in _FOLDER.iterdir() if path.is_dir())]
_IMAGES = (Size(1, 1), Size(4000, 1), Size(3, 4000), Size(8192, 8192), Size(60, 40))
_MOST_ROWS = 16


def seeds() -> list[bytes]:
    return edits.unedited(_SEEDS)


def try_input(data: bytes) -> None:
    name, rngs = edits.seed_and_edits(data, _SEEDS)
    if name in _MMPROJS:
        path = _edited_mmproj(name, rngs)
        model = _MODELS[name]
    else:
        path = _edited_folder(name, rngs)
        model = open_model(path)
    encoder = open_encoder(path, model, "q8_0", _MOST_ROWS)
    tensors = encoder.checkpoint.tensors
    if not is_new(name, encoder.sizes, *((tensor.shape, tensor.type) for tensor in tensors.values())):
        return
    for size in _IMAGES:
        encoder.layout(size)
    if sum(math.prod(tensor.shape) for tensor in tensors.values()) <= MAX_RUN_WEIGHTS:
        _encode_a_picture(model, encoder)


def _edited_mmproj(name: str, rngs: list[random.Random]) -> Path:
    metadata, tensors = deepcopy(_MMPROJS[name])
    byte_edits = []
    for rng in rngs:
        match rng.randrange(8):
            case 0 | 1 | 2:
                edits.edit_tree(metadata, rng, _WORDS)
            case 3:
                metadata[f"clip.vision.{rng.choice(_WORDS)}"] = edits.other_value(1, rng, _WORDS)
            case 4 | 5:
                edit_tensors(tensors, rng, _WORDS, TENSOR_TYPES)
            case 6:
                resize(metadata, tensors, rng)
            case _:
                byte_edits.append(rng)
    path = SCRATCH / "mmproj.gguf"
    write_file(path, metadata, tensors, byte_edits)
    return path


def _edited_folder(name: str, rngs: list[random.Random]) -> Path:
    """Only the encoder's settings are edited, since another target has the rest of a folder."""
    folder = SCRATCH / name
    if not folder.exists():
        shutil.copytree(_FOLDER / name, folder)
    config = json.loads((_FOLDER / name / "config.json").read_text())
    processor = json.loads((_FOLDER / name / "preprocessor_config.json").read_text())
    for rng in rngs:
        edits.edit_tree(rng.choice([config["vision_config"], processor]), rng, _WORDS)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _encode_a_picture(model: LanguageModel, encoder: Encoder) -> None:
    image = io.BytesIO()
    Image.new("RGB", _IMAGES[-1], "teal").save(image, "PNG")
    layout = encoder.layout(_IMAGES[-1])
    pixels = pictures_of(image.getvalue(), "The image", layout)[0]
    width, height = Size(layout.tile, layout.tile) if layout.tile else layout.sizes[-1]

    settings = {"source": str(model.checkpoint.path), "quantize": "q8_0", "context": 64, "step_rows": 2 * _MOST_ROWS}
    deployment = Deployment.model_validate({"model": settings})
    plan = make_plan(deployment, ProfiledModel(model), ONE_CORE, encoder=encoder).plan
    with recorded(plan, 0) as executor:
        list(executor.load())
        work = PictureWork(b"picture", height // encoder.row_side, width // encoder.row_side, pixels, kept=())
        while not executor.encode(work):
            work = replace(work, pixels=b"")
