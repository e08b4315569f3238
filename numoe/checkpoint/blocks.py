"""Brings a file's tensors, which have GGUF's names by now, into the one arrangement that workers know."""

import re
from collections import defaultdict
from collections.abc import Callable

from numoe.checkpoint import recipes
from numoe.checkpoint.config import Config
from numoe.checkpoint.families.family import Block, Family
from numoe.checkpoint.model import Checkpoint, Tensor
from numoe.checkpoint.shapes import check_tensors, with_structure
from numoe.checkpoint.validity import check_config
from numoe.errors import InputError

_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)", re.DOTALL)
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(0|[1-9][0-9]{0,8})\.weight")
_SYNONYMS = {"post_attention_norm.weight": "ffn_norm.weight", "ssm_a": "ssm_a.weight"}
_SYNONYMS |= {"ssm_dt.bias": "ssm_dt.weight", "attn_sinks": "attn_sinks.weight"}


def stays_float32(name: str, tensor: Tensor) -> bool:
    """Rounding a router would change its choices. The others are read as plain numbers."""
    return len(tensor.shape) < 2 or name.endswith(".bias") or "ffn_gate_inp" in name or "ssm_conv1d" in name


def assemble(
    found: Checkpoint, family: Family, arrange: Callable[[Block, Config], None], has_extra_blocks: bool
) -> Checkpoint:
    """Extra blocks predict later tokens, and are skipped."""
    blocks: dict[int, Block] = defaultdict(dict)
    tensors, skipped = {}, dict(found.skipped)
    for name, tensor in found.tensors.items():
        if not (match := _IN_BLOCK.fullmatch(name)):
            tensors[name] = tensor
        elif has_extra_blocks and int(match[1]) >= found.config.layers:
            skipped[name] = tensor
        else:
            _put(blocks[int(match[1])], _SYNONYMS.get(match[2], match[2]), tensor, f"{found.path}: block {match[1]}")
    for layer, block in blocks.items():
        where = f"{found.path}: block {layer}"
        _stack_experts(block, where)
        arrange(block, found.config)
        if (fused := block.get("ffn_gate_up_exps.weight")) and len(fused.shape) == 3 and fused.shape[1] % 2 == 0:
            for part, half in zip(("gate", "up"), _halves(block.pop("ffn_gate_up_exps.weight")), strict=True):
                _put(block, f"ffn_{part}_exps.weight", half, where)
        if gate := block.get("ffn_gate_inp_shexp.weight"):
            block["ffn_gate_inp_shexp.weight"] = gate.as_matrix()
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    checkpoint = Checkpoint(
        found.path, check_config(with_structure(found.config, tensors), found.path), tensors, skipped
    )
    check_tensors(checkpoint, family)
    return checkpoint


def _put(block: Block, name: str, tensor: Tensor, where: str) -> None:
    """One tensor must never replace another, since either may be the one that the model was trained with."""
    if name in block:
        names = " and ".join([name, *(synonym for synonym, same in _SYNONYMS.items() if same == name)])
        raise InputError(f"{where} has two tensors for {names!r:.200}, which numoe does not implement.")
    block[name] = tensor


def _halves(fused: Tensor) -> tuple[Tensor, ...]:
    if not fused.recipe:
        return fused.halves()
    return tuple(recipes.some_columns(fused, [range(n, n + fused.shape[1] // 2)]) for n in (0, fused.shape[1] // 2))


def _stack_experts(block: Block, where: str) -> None:
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name in list(block):
        if match := _ONE_EXPERT.fullmatch(name):
            experts[f"ffn_{match[1]}_exps.weight"][int(match[2])] = block.pop(name)
    for name, parts in experts.items():
        kinds = {(part.shape, part.type) for part in parts.values()}
        if max(parts) != len(parts) - 1 or len(kinds) > 1 or len(parts[0].shape) != 2:
            raise InputError(f"{where} has experts that are incomplete, or differ in shape or type.")
        _put(block, name, recipes.stacked([parts[index] for index in range(len(parts))]), where)
