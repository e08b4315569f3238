"""What the shares of one block have in common."""

from typing import Generic

from numoe.checkpoint import Checkpoint
from numoe_worker.backends.protocol import Backend, Matrix, R, Vector

WHOLE = slice(None)


def scaled(part: range, size: int, start: int = 0) -> range:
    """From heads to their columns."""
    return range(start + part.start * size, start + part.stop * size)


class Block(Generic[R]):
    """Names its tensors by their stems. An optional one is used if the checkpoint has it."""

    def __init__(self, backend: Backend[R], checkpoint: Checkpoint, layer: int) -> None:
        self.backend, self.checkpoint, self.config, self.layer = backend, checkpoint, checkpoint.config, layer

    def name(self, stem: str, ending: str = "weight") -> str:
        return f"blk.{self.layer}.{stem}.{ending}"

    def has(self, stem: str, ending: str = "weight") -> bool:
        return self.name(stem, ending) in self.checkpoint.tensors

    def vector(self, stem: str, *parts: range, ending: str = "weight") -> Vector | None:
        return Vector(self.name(stem, ending), parts) if self.has(stem, ending) else None

    def matrix(self, stem: str, columns: range | None = None, inputs: range | None = None) -> Matrix:
        """Of the shares that divide a matrix's inputs, the first adds its bias."""
        bias = self.vector(stem, *[columns] if columns else [], ending="bias")
        return Matrix(self.name(stem), columns, inputs, None if inputs and inputs.start else bias)

    def norm(self, x: R, stem: str) -> R:
        return self.backend.norm(x, self.name(stem), self.config.norm_epsilon) if self.has(stem) else x
