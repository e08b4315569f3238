"""A blocking client for a running service."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

import grpc

from numoe import rpc
from numoe.security import Security
from numoe.v1 import control_pb2, control_pb2_grpc, inference_pb2_grpc
from numoe.v1 import inference_pb2 as pb

# These are fields of a request, or of the messages inside it.
_JSON_FIELDS = ("json_schema", "chat_template_kwargs", "parameters", "arguments")
_LISTS_THAT_HOLD_JSON = ("messages", "tools", "tool_calls")

# This is how gRPC's own messages start when it cannot reach a server.
_CONNECTION_FAILURES = ("failed to connect", "errors resolving", "DNS resolution")


class Client:
    """Calls a service at HOST:PORT. `token` defaults to NUMOE_TOKEN, and `timeout` is in seconds for each call.

    `model` names one of the service's models for every call. `generate` and `stream` also take it as an option.
    Unless `plaintext`, it uses TLS if NUMOE_TLS_CA is set, with NUMOE_TLS_CERT and NUMOE_TLS_KEY if they are too.
    Replies are the messages of inference.proto and control.proto. Failures are `NumoeError`s.
    """

    def __init__(
        self,
        address: str = rpc.DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        timeout: float | None = None,
        plaintext: bool = False,
        model: str = "",
    ) -> None:
        self.model = model
        self._address = address
        security = Security.from_environment()
        transport_security = Security() if plaintext else security
        self._channel = cast(grpc.Channel, transport_security.channel(address))
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._control = control_pb2_grpc.ControlStub(self._channel)
        metadata = rpc.credentials(token or security.token)
        self._options: dict[str, Any] = {"metadata": metadata, "timeout": timeout}

    def generate(self, prompt: str | None = None, **options: Any) -> pb.GenerateReply:
        """Takes a `prompt`, `messages` (dicts of `Message`'s fields) or `token_ids`.

        Other options are the fields of `GenerateRequest` and `Sampling`. A field that holds JSON also takes a dict.
        """
        with self._errors():
            return self._inference.Generate(self._request(prompt, options), **self._options)

    def stream(self, prompt: str | None = None, **options: Any) -> Iterator[pb.GenerateReply]:
        """Like `generate`, but yields the reply as it grows. Closing the iterator cancels the request."""
        call = self._inference.GenerateStream(self._request(prompt, options), **self._options)
        try:
            with self._errors():
                yield from call
        finally:
            call.cancel()

    def score(self, token_ids: Sequence[int]) -> list[float]:
        """Returns the log-probability of each token after the first, given those before it."""
        with self._errors():
            reply = self._inference.Score(pb.ScoreRequest(token_ids=token_ids, model=self.model), **self._options)
        return list(reply.logprobs)

    def embed(self, inputs: Sequence[str | Sequence[int]], **options: Any) -> list[list[float]]:
        """Returns a vector for each text, or list of tokens. Options are the fields of `EmbedRequest`."""
        if isinstance(inputs, str):
            raise TypeError("give a list of texts")
        options.setdefault("model", self.model)
        request = pb.EmbedRequest(inputs=[_embed_input(each) for each in inputs], **options)
        with self._errors():
            reply = self._inference.Embed(request, **self._options)
        return [list(embedding.values) for embedding in reply.embeddings]

    def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """Returns each document's score, from 0 to 1."""
        request = pb.RerankRequest(query=query, documents=documents, model=self.model)
        with self._errors():
            return list(self._inference.Rerank(request, **self._options).scores)

    def tokenize(self, text: str) -> list[int]:
        with self._errors():
            reply = self._inference.Tokenize(pb.TokenizeRequest(text=text, model=self.model), **self._options)
        return list(reply.token_ids)

    def tokenize_prompt(self, prompt: str | None = None, **options: Any) -> list[int]:
        """Returns the tokens that `generate` would continue."""
        with self._errors():
            reply = self._inference.TokenizePrompt(self._request(prompt, options), **self._options)
        return list(reply.token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, model=self.model)
        with self._errors():
            return self._inference.Detokenize(request, **self._options).text

    def status(self) -> control_pb2.StatusReply:
        with self._errors():
            return self._control.Status(control_pb2.StatusRequest(model=self.model), **self._options)

    def routing(self) -> list[list[int]]:
        """Returns, for each block, how many rows have been sent to each of its experts."""
        with self._errors():
            reply = self._control.Routing(control_pb2.RoutingRequest(model=self.model), **self._options)
        return [list(layer.counts) for layer in reply.layers]

    def apply(self, deployment: str = "", *, rebalance: bool = False) -> control_pb2.StatusReply:
        """Moves to the placement in the text of a deployment file. The client's token must be the admin token."""
        request = control_pb2.ApplyRequest(deployment=deployment, rebalance=rebalance, model=self.model)
        with self._errors():
            return self._control.Apply(request, **self._options)

    def rehearse(self, deployment: str = "", *, rebalance: bool = False) -> list[str]:
        """Returns a sentence for each thing that `apply` would move."""
        request = control_pb2.ApplyRequest(deployment=deployment, rebalance=rebalance, model=self.model)
        with self._errors():
            return list(self._control.Rehearse(request, **self._options).moves)

    def export(self) -> str:
        """Returns the deployment in force as a file's text. A service that has keys asks for the admin token."""
        with self._errors():
            return str(self._control.Export(control_pb2.ExportRequest(model=self.model), **self._options).deployment)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, prompt: str | None, options: dict[str, Any]) -> pb.GenerateRequest:
        return _request(prompt, **{"model": self.model, **options})

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            message = error.details() or error.code().name
            if message.startswith(_CONNECTION_FAILURES):
                message = f"No numoe service answers at {self._address}. Start one, or check the TLS settings."
            raise rpc.error_of(error.code(), message) from error


def _request(prompt: str | None, *, stop: str | Sequence[str] = (), **options: Any) -> pb.GenerateRequest:
    sampling = {}
    for name in pb.Sampling.DESCRIPTOR.fields_by_name:
        if name in options:
            sampling[name] = options.pop(name)

    unknown = options.keys() - pb.GenerateRequest.DESCRIPTOR.fields_by_name.keys()
    if unknown:
        raise TypeError(f"{min(unknown)!r} is not an option")

    stop_strings = [stop] if isinstance(stop, str) else stop
    request = pb.GenerateRequest(prompt=prompt or "", stop=stop_strings, **_with_json_as_text(options))
    request.sampling.MergeFrom(pb.Sampling(**sampling))  # The options may also have a whole `sampling`.
    return request


def _embed_input(text_or_tokens: str | Sequence[int]) -> pb.EmbedInput:
    if isinstance(text_or_tokens, str):
        return pb.EmbedInput(text=text_or_tokens)
    return pb.EmbedInput(token_ids=text_or_tokens)


def _with_json_as_text(value: Any, field: str = "") -> Any:
    """Writes out each dict that was given for a field that holds JSON, at any depth."""
    if field in _JSON_FIELDS:
        return json.dumps(value) if isinstance(value, Mapping) else value
    if isinstance(value, Mapping):
        return {key: _with_json_as_text(inner, key) for key, inner in value.items()}
    if field in _LISTS_THAT_HOLD_JSON and value:
        return [_with_json_as_text(item) for item in value]
    return value
