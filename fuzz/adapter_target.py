"""A LoRA adapter: its header, and then running the model that it is merged into."""

from copy import deepcopy

from fuzz import edits
from fuzz.gguf_headers import TENSOR_TYPES, Metadata, read_plain_header, write_file
from fuzz.models import tiny_models
from fuzz.tensors import Tensors, edit_tensors, resize
from fuzz.using import SCRATCH, run_briefly
from numoe.checkpoint.changes import Adapter, Changes
from numoe.models.reading import open_model
from numoe_orchestrator.planner.profiled_model import ProfiledModel

MAX_BYTES = edits.MAX_BYTES
_WORDS = edits.words_in("numoe/models/reading/adapters.py")
_RANK = 4
_SCALES = (1.0, -0.5, 1e-45, 1e30, 1e300)


def _adapter_for(model_name: str, block: str) -> tuple[str, Metadata, Tensors]:
    """Returns an adapter that changes every matrix whose name starts with `block`."""
    model_metadata, model_tensors = read_plain_header(tiny_models() / f"{model_name}.gguf")
    metadata = {
        "general.architecture": model_metadata["general.architecture"],
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 8.0,
    }
    tensors = {}
    for name, tensor in model_tensors.items():
        if name.startswith(block) and len(tensor["shape"]) > 1:
            *experts, columns, depth = tensor["shape"]
            tensors[f"{name}.lora_a"] = {"shape": [*experts, _RANK, depth], "dtype": 0}
            tensors[f"{name}.lora_b"] = {"shape": [*experts, columns, _RANK], "dtype": 0}
    return model_name, metadata, tensors


_ADAPTERS = [
    _adapter_for(model_name, block)
    for model_name in ("granitemoe", "quantised", "qwen3next", "gpt-oss")
    for block in ("blk.0.", "blk.1.", "output.")
]


def seeds() -> list[bytes]:
    return edits.unedited(_ADAPTERS)


def try_input(data: bytes) -> None:
    seed, rngs = edits.seed_and_edits(data, _ADAPTERS)
    model_name, metadata, tensors = deepcopy(seed)
    scale = 1.0
    byte_edits = []
    for rng in rngs:
        match rng.randrange(8):
            case 0 | 1:
                edits.edit_tree(metadata, rng, _WORDS)
            case 2 | 3 | 4:
                edit_tensors(tensors, rng, _WORDS, TENSOR_TYPES)
            case 5:
                resize(metadata, tensors, rng)
            case 6:
                scale = rng.choice(_SCALES)
            case _:
                byte_edits.append(rng)
    path = SCRATCH / "adapter.gguf"
    write_file(path, metadata, tensors, byte_edits)

    source = tiny_models() / f"{model_name}.gguf"
    model = open_model(source, changes=Changes(adapters=(Adapter(str(path), scale),)))
    run_briefly({"source": str(source), "lora": [f"{path}:{scale}"]}, ProfiledModel(model))
