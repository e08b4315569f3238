"""Serves the APIs whose reply is a list of content blocks, each of which opens, grows and closes."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.translation import BodyT, Translation, new_id

ContentKind = Literal["reasoning", "text", "call"]


@dataclass
class ContentBlock:
    index: int
    kind: ContentKind
    id: str
    tool_name: str = ""
    text: str = ""  # A call's text is its arguments, in JSON.


class ContentBlockTranslation(Translation[BodyT]):
    """Sorts the chunks into content blocks. A subclass gives the events of each step in a content block's life."""

    def __init__(self, body: BodyT, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self.id = new_id()
        self.contents: list[ContentBlock] = []
        self.final_chunk = pb.GenerateReply()  # This stays empty until the reply has finished.

    @abstractmethod
    def content_opened(self, content: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def content_grown(self, content: ContentBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def content_closed(self, content: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def reply_ended(self) -> Iterator[Json]: ...

    def feed(self, chunk: pb.GenerateReply) -> Iterator[Json]:
        for call in chunk.tool_calls:
            if not call.id:  # This goes on with the open call.
                yield from self._write("call", call.arguments)
        yield from self._write("reasoning", chunk.reasoning)
        yield from self._write("text", chunk.text)
        for call in chunk.tool_calls:
            if call.id:
                yield from self._write("call", call.arguments, call.id, call.name)
        if chunk.finish_reason:
            self.final_chunk = chunk
            yield from self._close_last()
            yield from self.reply_ended()

    def _write(self, kind: ContentKind, text: str, call_id: str = "", tool_name: str = "") -> Iterator[Json]:
        if not text:
            return
        if call_id or not self.contents or self.contents[-1].kind != kind:
            yield from self._close_last()
            self.contents.append(ContentBlock(len(self.contents), kind, call_id or new_id(), tool_name))
            yield from self.content_opened(self.contents[-1])
        self.contents[-1].text += text
        yield from self.content_grown(self.contents[-1], text)

    def _close_last(self) -> Iterator[Json]:
        if self.contents:
            yield from self.content_closed(self.contents[-1])
