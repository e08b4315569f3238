"""Makes a model from its family, its settings and its tensors, which have GGUF's names by now."""

import re
from collections import defaultdict

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import unsupported
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.errors import InputError
from numoe.models.bounds import bounded, check_bounds
from numoe.models.families.family import BlockTensors, Family
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.model import Block, LanguageModel

_IN_BLOCK = re.compile(r"blk\.(?P<layer>\d{1,9})\.(?P<name>.+)", re.DOTALL)
_ONE_EXPERT = re.compile(r"ffn_(?P<projection>gate|up|down)\.(?P<expert>0|[1-9][0-9]{0,8})\.weight")


def stays_float32(name: str, tensor: Tensor) -> bool:
    """Rounding a router would change its choices. The others are read as plain numbers."""
    return len(tensor.shape) < 2 or name.endswith(".bias") or "ffn_gate_inp" in name or "ssm_conv1d" in name


def assemble(family: Family, settings: Hyperparameters, stored: Checkpoint) -> LanguageModel:
    """The result has not been checked against its tensors yet."""
    tensors: dict[str, Tensor] = {}
    skipped = dict(stored.skipped)
    by_layer: dict[int, BlockTensors] = defaultdict(dict)
    for name, tensor in stored.tensors.items():
        match = _IN_BLOCK.fullmatch(name)
        if match and int(match["layer"]) < settings.layers:
            layer = int(match["layer"])
            _put(by_layer[layer], match["name"], tensor, family, f"{stored.path}: block {layer}")
        elif match and settings.has_extra_blocks:
            skipped[name] = tensor
        elif name == "output_norm.weight":
            tensors[name] = family.arrange_output_norm(settings, tensor)
        else:
            tensors[name] = tensor

    blocks = []
    for layer in range(settings.layers):
        own = by_layer[layer]
        _arrange(family, settings, layer, own, f"{stored.path}: block {layer}")
        blocks.append(checked_block(family, settings, layer, own))
        tensors.update({f"blk.{layer}.{name}": tensor for name, tensor in own.items()})

    embedding = family.embedding(settings)
    output = family.output(settings, is_tied="output.weight" not in tensors)
    check_bounds(embedding, settings.where)
    check_bounds(output, settings.where)
    context_length = bounded("context_length", settings.context_length, settings.where)
    checkpoint = Checkpoint(stored.path, tensors, skipped)
    return LanguageModel(family.name, checkpoint, context_length, embedding, tuple(blocks), output)


def checked_block(family: Family, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
    block = family.block(settings, layer, tensors)
    for sublayer in block:
        check_bounds(sublayer, settings.where)
        sublayer.check(settings.where)
    return block


def check_tensors(model: LanguageModel) -> None:
    """A tensor too many is an error as well, because leaving it out would give fluent nonsense."""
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
        gate, up = _halves(tensors.pop("ffn_gate_up_exps.weight"))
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


def _halves(fused: Tensor) -> tuple[Tensor, Tensor]:
    if not fused.recipe:
        return fused.halves()
    middle = fused.columns // 2
    return recipes.some_columns(fused, [range(middle)]), recipes.some_columns(fused, [range(middle, fused.columns)])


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
