"""For APIs whose reply is a list of blocks, each of which opens, grows and closes."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.base import B, Json, Translation, new_id

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    id: str
    name: str = ""  # of a call's tool
    text: str = ""  # or its arguments


class BlockTranslation(Translation[B]):
    def __init__(self, body: B, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self.id, self.blocks, self.last = new_id(""), list[Block](), pb.GenerateReply()

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    def feed(self, piece: pb.GenerateReply) -> Iterator[Json]:
        yield from self._write("reasoning", piece.reasoning)
        yield from self._write("text", piece.text)
        for call in piece.tool_calls:
            yield from self._write("call", call.arguments, call.id, call.name)
        if piece.finish_reason:
            self.last = piece
            yield from self.closed(self.blocks[-1]) if self.blocks else ()
            yield from self.ended()

    def _write(self, kind: Kind, text: str, id: str = "", name: str = "") -> Iterator[Json]:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind or kind == "call":
            yield from self.closed(self.blocks[-1]) if self.blocks else ()
            self.blocks.append(Block(len(self.blocks), kind, id or new_id(""), name))
            yield from self.opened(self.blocks[-1])
        self.blocks[-1].text += text
        yield from self.grown(self.blocks[-1], text)
