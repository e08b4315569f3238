"""What one model's placement is decided from, with the sizes that every part of the planner asks for."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property

from numoe.checkpoint import Checkpoint, Config, Tensor
from numoe.plan import MAX_STEP_ROWS, PAGE_TOKENS, ShardKind, pages_for
from numoe_orchestrator.config.deployment import Model, Placement
from numoe_orchestrator.config.expert_profile import Profile
from numoe_orchestrator.planner.usage import Usage
from numoe_orchestrator.planner.workers import Crew

USEFUL_CONTEXT = 4096  # A default context shrinks to this before anything else gives way.
_MOST_PASSED_BYTES = 24 << 20  # of a step's rows, in one message to another host
_SLOTS = 8  # of recurrent states, unless the deployment says
_KINDS = (  # by a tensor's stem; the first match wins
    (re.compile(r"ffn_\w+_exps"), "experts"),
    (re.compile(r"ffn_(gate|up|down|\w+_shexp)"), "dense"),
    (re.compile(r"attn_norm|ffn_norm|ffn_gate_inp|exp_probs_b"), "stage"),
    (re.compile(r".*"), "attention"),
)
_REPEATED = ("_norm.weight", ".attn_q_a.weight", ".attn_kv_a_mqa.weight", "_inp_shexp.weight")  # whole in every share


@dataclass
class Group:
    """Tensors that are placed together."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    bytes: int = 0
    mappable_bytes: int = 0  # of those that can be used as the file has them
    repeated_bytes: int = 0  # of those that no share can do with a part of
    weights: int = 0

    def add(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor
        self.bytes += tensor.held_bytes
        self.mappable_bytes += tensor.held_bytes * tensor.is_mappable
        self.repeated_bytes += tensor.held_bytes * name.endswith(_REPEATED)
        self.weights += math.prod(tensor.shape)


@cache
def _kind_of(stem: str) -> str:
    return next(kind for pattern, kind in _KINDS if pattern.fullmatch(stem))


@dataclass(frozen=True)
class Subject:
    checkpoint: Checkpoint
    profile: Profile | None = None

    @cached_property
    def groups(self) -> dict[tuple[str, int], Group]:
        """By a share's kind and layer. What a stage holds of a block has the kind "stage"."""
        tensors, last = self.checkpoint.tensors, self.checkpoint.config.layers
        groups: dict[tuple[str, int], Group] = defaultdict(Group)
        ends = {"token_embd": ("embeddings", 0), "output": ("output", last), "output_norm": ("stage", last)}
        for name, tensor in ({"output.weight": tensors["token_embd.weight"]} | dict(tensors)).items():
            *block, stem, _ = name.split(".")
            if block or stem in ends:
                groups[(_kind_of(stem), int(block[1])) if block else ends[stem]].add(name, tensor)
        return groups

    @cached_property
    def chances(self) -> tuple[tuple[float, ...], ...]:
        """For each block and expert, the chance that a row is sent to it."""
        c = self.checkpoint.config
        even = (c.top_k / max(1, c.experts),) * c.experts
        layers = [(counts, sum(counts)) for counts in self.profile or [()] * c.layers]
        return tuple(tuple(min(1, c.top_k * n / total) for n in counts) if total else even for counts, total in layers)

    @property
    def is_tied(self) -> bool:
        return "output.weight" not in self.checkpoint.tensors

    def units(self, kind: ShardKind, layer: int) -> int:
        """What the sizes of a sublayer's shares add up to."""
        c = self.checkpoint.config
        if kind in ("embeddings", "output"):
            return c.vocabulary
        return {"attention": c.head_groups(layer), "dense": c.unrouted_width(layer)}.get(
            kind, c.experts * c.expert_width
        )

    def unrouted_bytes(self, layer: int) -> int:
        """Of all in a block but its routed experts, or of the output layer."""
        return sum(self.groups[kind, layer].bytes for kind in ("stage", "attention", "dense", "output"))


@dataclass(frozen=True)
class Problem:
    model: Model
    placement: Placement
    subject: Subject
    crew: Crew
    is_draft: bool = False
    taken: tuple[Usage, ...] = ()  # by another model, on each worker
    most_pages: int | None = None

    @property
    def config(self) -> Config:
        return self.subject.checkpoint.config

    @property
    def pages(self) -> int:
        """As many as are wanted."""
        return pages_for(self.model.context) if self.model.context else self._natural_pages

    @property
    def slots(self) -> int:
        return (self.model.states or _SLOTS) if self.config.recurrent else 0

    @property
    def step_rows(self) -> int:
        passed = _MOST_PASSED_BYTES // (4 * self.config.hidden + 128) if self.crew.far else MAX_STEP_ROWS
        return min(self.model.step_rows, self.pages * PAGE_TOKENS, self.most_bound_rows, passed)

    @property
    def most_bound_rows(self) -> int:
        """That the widest array between a GPU's kernels can have: the experts' results, or attention's state."""
        c = self.config
        widths = (
            c.top_k * -(-max(c.hidden, c.expert_width) // 32) * 32,
            max(c.dense_width, c.shared_width) + 32,
            (c.heads + 3 * c.kv_heads) * (c.cached_size + 33),
            2 * c.recurrent_width,
        )
        limits = [gpu.largest_binding for gpu in self.crew.gpus.values() if gpu.largest_binding]
        return max(1, min(limits) // (4 * max(widths))) if limits else MAX_STEP_ROWS

    def taken_on(self, worker: int) -> Usage:
        return self.taken[worker] if self.taken else Usage()

    @property
    def _natural_pages(self) -> int:
        return self.most_pages or pages_for(self.config.context_length)
