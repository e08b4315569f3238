"""What one model's placement is decided from, with the sizes that every part of the planner asks for."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from numoe.checkpoint import Checkpoint, Config, Tensor
from numoe.plan import MAX_STEP_ROWS, PAGE_TOKENS, ShareKind, pages_for
from numoe_orchestrator.deployment import Model, Placement
from numoe_orchestrator.expert_profile import Profile
from numoe_orchestrator.planner.usage import Usage
from numoe_orchestrator.planner.workers import Crew

USEFUL_CONTEXT = 4096  # A default context shrinks to this before anything else gives way.
_MOST_PASSED_BYTES = 24 << 20  # of a step's rows, in one message to another host
_SHARED = {"attn_q": "attention", "attn_k": "attention", "attn_v": "attention", "attn_output": "attention"}


@dataclass
class Group:
    """Tensors that are placed together."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    bytes: int = 0
    mappable_bytes: int = 0  # of those that can be used as the file has them
    weights: int = 0

    def add(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor
        self.bytes += tensor.held_bytes
        self.mappable_bytes += tensor.held_bytes * (tensor.type == tensor.held_as)
        self.weights += math.prod(tensor.shape)


@dataclass(frozen=True)
class Subject:
    checkpoint: Checkpoint
    profile: Profile | None = None

    @cached_property
    def groups(self) -> dict[tuple[str, int], Group]:
        """By a share's kind and layer. What a stage holds of a block has the kind "stage"."""
        tensors, last = self.checkpoint.tensors, self.checkpoint.config.layers
        groups: dict[tuple[str, int], Group] = {}
        ends = {"token_embd": ("embeddings", 0), "output": ("output", last), "output_norm": ("stage", last)}
        for name, tensor in ({"output.weight": tensors["token_embd.weight"]} | dict(tensors)).items():
            *block, stem, _ = name.split(".")
            kind = "experts" if stem.endswith("_exps") else _SHARED.get(stem, "stage")
            groups.setdefault((kind, int(block[1])) if block else ends[stem], Group()).add(name, tensor)
        return groups

    @cached_property
    def chances(self) -> tuple[tuple[float, ...], ...]:
        """For each block and expert, the chance that a row is sent to it."""
        c = self.checkpoint.config
        even = (c.top_k / c.experts,) * c.experts
        layers = [(counts, sum(counts)) for counts in self.profile or [()] * c.layers]
        return tuple(tuple(min(1, c.top_k * n / total) for n in counts) if total else even for counts, total in layers)

    @property
    def is_tied(self) -> bool:
        return "output.weight" not in self.checkpoint.tensors

    def units(self, kind: ShareKind) -> int:
        """What the sizes of a sublayer's shares add up to."""
        c = self.checkpoint.config
        return {"attention": c.kv_heads, "experts": c.experts * c.expert_width}.get(kind, c.vocabulary)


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
    def step_rows(self) -> int:
        passed = _MOST_PASSED_BYTES // (4 * self.config.hidden + 128) if self.crew.far else MAX_STEP_ROWS
        return min(self.model.step_rows, self.pages * PAGE_TOKENS, self.most_bound_rows, passed)

    @property
    def most_bound_rows(self) -> int:
        """That the widest array between a GPU's kernels can have: the experts' results, or attention's state."""
        c = self.config
        widths = (
            c.top_k * -(-max(c.hidden, c.expert_width) // 32) * 32,
            (c.heads + 3 * c.kv_heads) * (c.head_size + 33),
        )
        limits = [gpu.largest_binding for gpu in self.crew.gpus.values() if gpu.largest_binding]
        return max(1, min(limits) // (4 * max(widths))) if limits else MAX_STEP_ROWS

    def taken_on(self, worker: int) -> Usage:
        return self.taken[worker] if self.taken else Usage()

    @property
    def _natural_pages(self) -> int:
        return self.most_pages or pages_for(self.config.context_length)
