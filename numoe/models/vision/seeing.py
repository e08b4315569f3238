"""Changes a language model so that it takes an encoder's rows."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from numoe.models.model import LanguageModel
from numoe.models.sublayers.attention import GroupedQueryAttention
from numoe.models.sublayers.base import RESIDUAL, Layer, Part, Sublayer
from numoe.plan import EncoderPlan

_PartT = TypeVar("_PartT", bound=Part)


@dataclass(frozen=True)
class AddPictureValues(Sublayer):
    """Adds values that an earlier block of the encoder has made. They are zeros in the rows of text."""

    name: str
    width: int

    def takes(self) -> dict[str, int]:
        return {self.name: self.width}

    def build(self, layer: Layer) -> None:
        layer.graph.add(layer.values[RESIDUAL], layer.values.pop(self.name))


def with_pictures(model: LanguageModel, plan: EncoderPlan) -> LanguageModel:
    def for_pictures(attention: GroupedQueryAttention) -> GroupedQueryAttention:
        rope = attention.rope
        if plan.has_axes:
            rope = replace(rope, axes=_interleaved_axes(len(rope.frequencies), model.rope_sections))
        return replace(attention, rope=rope, sees_ahead=plan.sees_ahead and attention.window > 0)

    names = [f"picture values {index}" for index in range(plan.deepstack)]
    blocks = [tuple(_with_attention(sublayer, for_pictures) for sublayer in block) for block in model.blocks]
    for index, name in enumerate(names[: model.layers]):
        blocks[index] += (AddPictureValues(name, model.embedding.hidden),)
    embedding = replace(model.embedding, picture_values=(RESIDUAL, *names))
    return replace(model, embedding=embedding, blocks=tuple(blocks))


def _interleaved_axes(pairs: int, sections: tuple[int, ...]) -> tuple[int, ...]:
    """The pairs take the three axes in turn, until an axis has as many pairs as its section says."""
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


def _with_attention(part: _PartT, change: Callable[[GroupedQueryAttention], GroupedQueryAttention]) -> _PartT:
    if isinstance(part, GroupedQueryAttention):
        return replace(part, **vars(change(part)))

    def changed(content: Any) -> Any:
        if isinstance(content, tuple) and any(isinstance(each, Part) for each in content):
            return tuple(map(changed, content))
        return _with_attention(content, change) if isinstance(content, Part) else content

    return replace(part, **{field.name: changed(getattr(part, field.name)) for field in fields(part)})
