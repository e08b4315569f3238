"""Makes a model from its family, its settings and its tensors, which have GGUF's names by now."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import unsupported
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.errors import InputError
from numoe.models.bounds import bounded, check_bounds
from numoe.models.families.family import BlockTensors, Family, take
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.model import Block, LanguageModel
from numoe.models.sublayers.base import RESIDUAL, Module, Part, Shapes

_IN_BLOCK = re.compile(r"blk\.(?P<layer>\d{1,9})\.(?P<name>.+)", re.DOTALL)
_ONE_EXPERT = re.compile(r"ffn_(?P<projection>gate|up|down)\.(?P<expert>0|[1-9][0-9]{0,8})\.weight")
_PLAIN_NUMBERS = re.compile(r"\.bias$|ffn_gate_inp|tid2eid|conv1d|_ape\.|hc_\w*fn\.")

# Some files stack the columns of these matrices, or the values of their biases, in one tensor.
_STACKS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj"),
}

HASHES_PREFIX = "ngram_hashes."  # A folder has these settings as tensors.


def stays_float32(name: str, tensor: Tensor) -> bool:
    """Rounding a router would change its choices. The kernels read the other such tensors as plain floats."""
    return len(tensor.shape) < 2 or bool(_PLAIN_NUMBERS.search(name))


def may_hold_integers(name: str) -> bool:
    return "tid2eid" in name or name.startswith(HASHES_PREFIX)


def assemble(family: Family, settings: Hyperparameters, stored: Checkpoint) -> LanguageModel:
    """The result has not been checked against its tensors yet."""
    tensors, by_layer = sorted_by_layer(family, stored)
    skipped = dict(stored.skipped)
    family.arrange_ends(settings, tensors)

    blocks = []
    for layer in range(settings.layers):
        own = by_layer.pop(layer, {})
        blocks.append(assemble_block(family, settings, layer, own, stored.path))
        tensors.update(in_block(layer, own))
    for layer, own in by_layer.items():
        if settings.has_extra_blocks:
            skipped.update(in_block(layer, own))
        else:
            tensors.update(in_block(layer, own))  # `check_tensors` will report these.

    embedding = family.embedding(settings, tensors)
    output = family.output(settings, is_tied="output.weight" not in tensors)
    _check_parts([embedding, output], settings.where)
    skipped |= {name: tensors.pop(name) for name in list(tensors) if name.startswith(HASHES_PREFIX)}
    context_length = bounded("context_length", settings.context_length, settings.where)
    checkpoint = Checkpoint(stored.path, tensors, skipped)
    diffusion = family.diffusion(settings)
    return LanguageModel(family.name, checkpoint, context_length, embedding, tuple(blocks), output, diffusion=diffusion)


def sorted_by_layer(family: Family, stored: Checkpoint) -> tuple[dict[str, Tensor], dict[int, BlockTensors]]:
    """Returns the tensors outside the blocks, and those of each block."""
    ends = {}
    by_layer: dict[int, BlockTensors] = defaultdict(dict)
    for name, tensor in stored.tensors.items():
        match = _IN_BLOCK.fullmatch(name)
        if match:
            layer = int(match["layer"])
            _put(by_layer[layer], match["name"], tensor, family, f"{stored.path}: block {layer}")
        else:
            ends[name] = tensor
    return ends, by_layer


def in_block(layer: int, tensors: BlockTensors) -> dict[str, Tensor]:
    return {f"blk.{layer}.{name}": tensor for name, tensor in tensors.items()}


def assemble_block(family: Family, settings: Hyperparameters, layer: int, tensors: BlockTensors, path: Path) -> Block:
    """Leaves the tensors in the form that the block names."""
    _arrange(family, settings, layer, tensors, f"{path}: block {layer}")
    block = checked_block(family, settings, layer, tensors)
    _unstack(tensors, block)
    return block


def checked_block(family: Family, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
    block = family.block(settings, layer, tensors)
    _check_parts(block, settings.where)
    return block


def check_tensors(model: LanguageModel) -> None:
    """A tensor too many is an error as well, because leaving it out would give fluent nonsense."""
    _check_carried(model)
    checkpoint = model.checkpoint
    expected = model.shapes()
    for name in expected:
        if name not in checkpoint.tensors:
            raise InputError(f"{checkpoint.path} lacks the tensor {name}. Download or convert the model again.")
    for name, tensor in checkpoint.tensors.items():
        if name not in expected:
            raise unsupported(checkpoint.path, f"the tensor {name!r:.200}")
        if tensor.shape != expected[name]:
            raise InputError(
                f"{checkpoint.path}: {name} has the shape {tensor.shape}, but the configuration needs {expected[name]}."
            )


def _arrange(family: Family, settings: Hyperparameters, layer: int, tensors: BlockTensors, where: str) -> None:
    for name, stacked in _take_single_experts(tensors, where).items():
        _put(tensors, name, stacked, family, where)
    family.arrange_block(settings, layer, tensors)

    fused = tensors.get("ffn_gate_up_exps.weight")
    if fused and len(fused.shape) == 3 and fused.columns % 2 == 0:
        gate, up = recipes.pieces(tensors.pop("ffn_gate_up_exps.weight"), [fused.columns // 2] * 2)
        _put(tensors, "ffn_gate_exps.weight", gate, family, where)
        _put(tensors, "ffn_up_exps.weight", up, family, where)
    if "ffn_gate_inp_shexp.weight" in tensors:
        tensors["ffn_gate_inp_shexp.weight"] = tensors["ffn_gate_inp_shexp.weight"].as_matrix()


def _put(tensors: BlockTensors, name: str, tensor: Tensor, family: Family, where: str) -> None:
    """One tensor must never replace another, since either may be the one that the model was trained with."""
    name = family.synonyms.get(name, name)
    if name in tensors:
        synonyms = [synonym for synonym, meaning in family.synonyms.items() if meaning == name]
        names = " and ".join([name, *synonyms])
        raise InputError(f"{where} has two tensors for {names!r:.200}, which numoe does not implement.")
    tensors[name] = tensor


def _check_parts(parts: Iterable[Part], where: Path) -> None:
    for whole in parts:
        check_bounds(whole, where)
        for part in whole.walk():
            part.check(where)


def _check_carried(model: LanguageModel) -> None:
    looked_up = {lookup.name: lookup.width for lookup in model.embedding.lookups}
    for name, width in model.carried[0].items():
        if name != RESIDUAL and looked_up.get(name) != width:
            raise InputError(f"{model.checkpoint.path} has a block that takes {name} that nothing before it makes.")


def _unstack(tensors: BlockTensors, block: Block) -> None:
    """Cuts each stack into the tensors that the block names. A stack that does not fit is left for `check_tensors`."""
    shapes: Shapes = {}
    for part in itertools.chain.from_iterable(sublayer.walk() for sublayer in block):
        shapes |= part.shapes() if isinstance(part, Module) else part.stage_shapes()
    for (stack, stems), ending in itertools.product(_STACKS.items(), ("weight", "bias")):
        names = [f"{stem}.{ending}" for stem in stems]
        if not all(name in shapes and name not in tensors for name in names):
            continue
        sizes = [shapes[name][0] for name in names]
        stacked = take(tensors, f"{stack}.{ending}", (sum(sizes), *shapes[names[0]][1:]))
        if stacked:
            tensors.update(zip(names, recipes.pieces(stacked, sizes), strict=True))


def _take_single_experts(tensors: BlockTensors, where: str) -> BlockTensors:
    """Some files have a matrix for each expert. Removes those, and returns them stacked."""
    groups: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name in list(tensors):
        match = _ONE_EXPERT.fullmatch(name)
        if match:
            groups[f"ffn_{match['projection']}_exps.weight"][int(match["expert"])] = tensors.pop(name)

    stacked = {}
    for name, experts in groups.items():
        forms = {(matrix.shape, matrix.type) for matrix in experts.values()}
        if max(experts) != len(experts) - 1 or len(forms) > 1 or len(experts[0].shape) != 2:
            raise InputError(f"{where} has experts that are incomplete, or differ in shape or type.")
        stacked[name] = recipes.stacked([experts[index] for index in range(len(experts))])
    return stacked
