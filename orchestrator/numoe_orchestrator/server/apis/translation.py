"""What each API does with a reply."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, TypeVar

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.output import joined
from numoe_orchestrator.server.apis.fields import Json
from numoe_orchestrator.server.apis.request_body import RequestBody

BodyT = TypeVar("BodyT", bound=RequestBody)


def new_id(prefix: str = "") -> str:
    return f"{prefix}{secrets.token_hex(12)}"


class Translation(ABC, Generic[BodyT]):
    """Translates one reply. A client that streams gets the events, and any other client gets the `result`."""

    takes: ClassVar[type[RequestBody]]
    stream_type: ClassVar[str] = "text/event-stream"
    keep_alive: ClassVar[str] = ": keep-alive\n\n"  # A stream gets this text while it has nothing else to say.
    ending: ClassVar[str] = ""  # A stream gets this text last.

    def __init__(self, body: BodyT, model: str, prompt_tokens: int) -> None:
        self.body = body
        self.model = model
        self.prompt_tokens = prompt_tokens
        self.created = int(time.time())

    def text_of(self, event: Json) -> str:
        """Returns an event as a stream has it."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event, default=list)}\n\n"

    def start(self) -> Iterator[Json]:
        """Yields the events that come before the first chunk."""
        return iter(())

    def keep_alive_events(self) -> Iterator[Json]:
        """Yields what goes out instead of `keep_alive`, for clients that count only events as signs of life."""
        return iter(())

    @abstractmethod
    def feed(self, chunk: pb.GenerateReply) -> Iterator[Json]:
        """Yields the chunk's events. The chunk counts towards the result only once they have all been taken."""

    @abstractmethod
    def result(self) -> Json | list[Json]:
        """A long list in it may be an iterator, which is then never in memory as a whole."""

    @classmethod
    def error(cls, status: int, message: str, code: str | None = None, param: str | None = None) -> Json:
        """Returns the body of an error. This shape is OpenAI's."""
        if status == 429:
            error_type = "rate_limit_error"
        elif status < 500:
            error_type = "invalid_request_error"
        else:
            error_type = "server_error"
        return {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    def failure(self, status: int, message: str) -> Json:
        """Returns the event that ends a stream which has already begun."""
        return self.error(status, message)


class JoiningTranslation(Translation[BodyT]):
    """Serves the APIs whose result has the shape of an event. Without a stream, it joins the chunks into one reply."""

    def __init__(self, body: BodyT, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self._chunks: list[pb.GenerateReply] = []

    @abstractmethod
    def events_of(self, chunk: pb.GenerateReply) -> Iterator[Json]: ...

    @abstractmethod
    def result_of(self, whole: pb.GenerateReply) -> Json | list[Json]:
        """`whole` is the first sequence's reply. It holds the other sequences' replies in `others`."""

    def feed(self, chunk: pb.GenerateReply) -> Iterator[Json]:
        if self.body.stream:
            yield from self.events_of(chunk)
        else:
            self._chunks.append(chunk)

    def result(self) -> Json | list[Json]:
        return self.result_of(joined(self._chunks))
