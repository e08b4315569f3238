"""The tensors that a configuration must have, and those that it may have."""

from collections.abc import Mapping
from dataclasses import replace

from numoe.checkpoint.config import Config
from numoe.checkpoint.families.family import Family
from numoe.checkpoint.model import Checkpoint, Tensor
from numoe.checkpoint.validity import unsupported
from numoe.errors import InputError

Shapes = dict[str, tuple[int, ...]]


def with_structure(c: Config, tensors: Mapping[str, Tensor]) -> Config:
    """What each block is, and how wide, as its tensors say. Files often leave that out of their settings."""

    def having(stem: str) -> list[int]:
        return [layer for layer in range(c.layers) if f"blk.{layer}.{stem}.weight" in tensors]

    def columns(stem: str) -> int:
        return next(((1, *tensors[f"blk.{layer}.{stem}.weight"].shape)[-2] for layer in having(stem)), 0)

    return replace(
        c,
        dense=frozenset(having("ffn_up") if c.experts else range(c.layers)),
        dense_width=columns("ffn_up"),
        shared_width=columns("ffn_up_shexp"),
        expert_width=c.expert_width or columns("ffn_up_exps"),
        recurrent=frozenset(having("ssm_out") if c.delta else ()),
        latent=c.latent and replace(c.latent, query_rank=columns("attn_q_a")),
    )


def expected_shapes(c: Config, family: Family, with_optional: bool = False) -> Shapes:
    table = (c.vocabulary, c.hidden)
    shapes: Shapes = {"token_embd.weight": table, "output_norm.weight": (c.hidden,)}
    if with_optional:  # The output layer may be tied to the embeddings.
        shapes |= {"output.weight": table, "rope_freqs.weight": (len(c.rope.frequencies),)}
    extras = {*family.needs, *family.allows} if with_optional else {*family.needs}
    for layer in range(c.layers):
        for always, possible in (_attention(c, layer), _feed_forward(c, layer)):
            shapes |= {f"blk.{layer}.{stem}.weight": shape for stem, shape in always.items()}
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in possible.items() if name in extras}
    return shapes


def check_tensors(checkpoint: Checkpoint, family: Family) -> None:
    """A tensor too many is an error as well: leaving it out would give fluent nonsense."""
    for name in expected_shapes(checkpoint.config, family):
        if name not in checkpoint.tensors:
            raise InputError(f"{checkpoint.path} lacks the tensor {name}. Download or convert the model again.")
    expected = expected_shapes(checkpoint.config, family, with_optional=True)
    for name, tensor in checkpoint.tensors.items():
        if name not in expected:
            raise unsupported(checkpoint.path, f"the tensor {name!r:.200}")
        if tensor.shape != expected[name]:
            raise InputError(
                f"{checkpoint.path}: {name} has the shape {tensor.shape}, but the configuration needs {expected[name]}."
            )


def _attention(c: Config, layer: int) -> tuple[Shapes, Shapes]:
    """The weights that it always has, by their stems, and the tensors that a family may add."""
    always: Shapes = {"attn_norm": (c.hidden,)}
    queries, keys = c.heads * c.head_size, c.kv_heads * c.head_size
    if (delta := c.delta) and layer in c.recurrent:
        values, gates = delta.value_heads * delta.head_size, delta.value_heads
        mixed = 2 * delta.key_heads * delta.head_size + values
        inputs = {"attn_qkv": mixed, "attn_gate": values, "ssm_alpha": gates, "ssm_beta": gates}
        always |= {stem: (columns, c.hidden) for stem, columns in inputs.items()}
        always |= {"ssm_conv1d": (mixed, delta.taps), "ssm_norm": (delta.head_size,), "ssm_out": (c.hidden, values)}
        return always | {"ssm_a": (gates,), "ssm_dt": (gates,)}, {}
    if latent := c.latent:
        rank, values = latent.query_rank, c.heads * latent.value_size
        always |= {"attn_q_a": (rank, c.hidden), "attn_q_a_norm": (rank,)} if rank else {}
        return always | {
            "attn_q_b" if rank else "attn_q": (queries, rank or c.hidden),
            "attn_kv_a_mqa": (latent.rank + c.rope.size, c.hidden),
            "attn_kv_a_norm": (latent.rank,),
            "attn_k_b": (c.heads * latent.rank, c.head_size - c.rope.size),
            "attn_v_b": (values, latent.rank),
            "attn_output": (c.hidden, values),
        }, {}
    inputs = {"attn_q": queries * (1 + c.gates_attention), "attn_k": keys, "attn_v": keys}
    always |= {stem: (columns, c.hidden) for stem, columns in inputs.items()} | {"attn_output": (c.hidden, queries)}
    return always, {f"{stem}.bias": (columns,) for stem, columns in inputs.items()} | {
        "attn_output.bias": (c.hidden,),
        "attn_sinks.weight": (c.heads,),
        "attn_q_norm.weight": (queries if c.norms_across_heads else c.head_size,),
        "attn_k_norm.weight": (keys if c.norms_across_heads else c.head_size,),
    }


def _feed_forward(c: Config, layer: int) -> tuple[Shapes, Shapes]:
    def expert(suffix: str, width: int, *count: int) -> Shapes:
        wide, narrow = (*count, width, c.hidden), (*count, c.hidden, width)
        return {f"ffn_gate{suffix}": wide, f"ffn_up{suffix}": wide, f"ffn_down{suffix}": narrow}

    always: Shapes = {"ffn_norm": (c.hidden,)}
    if layer in c.dense:
        return always | expert("", c.dense_width), {}
    routed = expert("_exps", c.expert_width, c.experts) | {"ffn_gate_inp": (c.experts, c.hidden)}
    possible = {f"{stem}.bias": shape[:-1] for stem, shape in routed.items()} | {"exp_probs_b.bias": (c.experts,)}
    possible |= {f"{stem}.weight": shape for stem, shape in expert("_shexp", c.shared_width).items()}
    return always | routed, possible | {"ffn_gate_inp_shexp.weight": (1, c.hidden)}
