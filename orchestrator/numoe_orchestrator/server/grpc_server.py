"""Serves `Inference` and `Control` over gRPC, with health checks and reflection."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from numoe import rpc
from numoe.errors import (
    BusyError,
    DeadlineError,
    InputError,
    NumoeError,
    UnavailableError,
    UnknownModelError,
    UnsupportedError,
)
from numoe.security import Security
from numoe.v1 import control_pb2, control_pb2_grpc, inference_pb2_grpc
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.requests.callers import REQUEST_ID_HEADER, Caller, checked_request_id
from numoe_orchestrator.requests.capacity import STALL_SECONDS
from numoe_orchestrator.requests.keyring import Keyring
from numoe_orchestrator.requests.limits import TooLongError
from numoe_orchestrator.requests.output import joined
from numoe_orchestrator.server.metrics import Metrics
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import STOPPING, Service

_PUBLIC_SERVICES = ("numoe.v1.Inference", "numoe.v1.Control")
_ADMIN_METHODS = ("/numoe.v1.Control/Apply", "/numoe.v1.Control/Rehearse")
_EXPORT_METHOD = "/numoe.v1.Control/Export"  # Its reply shows the paths and the settings of the service's host.
_STOP_SECONDS = 1
_REJECTION_REASONS = {
    InputError.status: "invalid",
    UnknownModelError.status: "invalid",
    UnsupportedError.status: "invalid",
    BusyError.status: "queue_full",
    UnavailableError.status: "unavailable",
}

Context = grpc.aio.ServicerContext[Any, Any]


class _Servicer(inference_pb2_grpc.InferenceServicer, control_pb2_grpc.ControlServicer):
    def __init__(self, models: Models, keyring: Keyring, metrics: Metrics) -> None:
        self._models = models
        self._metrics = metrics
        self._keyring = keyring

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateReply:
        request.partial_tool_calls = False
        request.return_progress = False
        request.return_canvas = False
        async with self._generating(request, context) as (name, pieces):
            reply = joined([piece async for piece in pieces])
            reply.model = name
            return reply

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._generating(request, context) as (name, pieces):
            async for piece in pieces:
                piece.model = name
                try:
                    async with asyncio.timeout(STALL_SECONDS):
                        await context.write(piece)
                except TimeoutError:
                    raise DeadlineError(f"The client took nothing of its stream for {STALL_SECONDS} s.") from None

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreReply:
        async with self._service(request.model, context) as service:
            return await service.inference.score(request, self._caller(context))

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedReply:
        async with self._service(request.model, context) as service:
            reply = await service.embedder.embed(request, self._caller(context))
            reply.model = service.setup.name
            return reply

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankReply:
        async with self._service(request.model, context) as service:
            reply = await service.embedder.rerank(request, self._caller(context))
            reply.model = service.setup.name
            return reply

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeReply:
        async with self._service(request.model, context) as service:
            return await service.inference.tokenize(request)

    async def TokenizePrompt(self, request: pb.GenerateRequest, context: Context) -> pb.TokenizeReply:
        async with self._service(request.model, context) as service:
            return await service.inference.tokenize_prompt(request)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeReply:
        async with self._service(request.model, context) as service:
            return await service.inference.detokenize(request)

    async def Status(self, request: control_pb2.StatusRequest, context: Context) -> control_pb2.StatusReply:
        async with _errors_as_statuses(context):
            return await self._models.status(request.model)

    async def Routing(self, request: control_pb2.RoutingRequest, context: Context) -> control_pb2.RoutingReply:
        async with _errors_as_statuses(context):
            layers = await self._models.routing(request.model)
            return control_pb2.RoutingReply(layers=[control_pb2.LayerRouting(counts=counts) for counts in layers])

    async def Apply(self, request: control_pb2.ApplyRequest, context: Context) -> control_pb2.StatusReply:
        async with _errors_as_statuses(context):
            await self._models.apply(request)
            return await self._models.status(request.model)

    async def Rehearse(self, request: control_pb2.ApplyRequest, context: Context) -> control_pb2.RehearseReply:
        async with _errors_as_statuses(context), self._models.holding(request.model) as services:
            return control_pb2.RehearseReply(moves=await services.rehearse(request))

    async def Export(self, request: control_pb2.ExportRequest, context: Context) -> control_pb2.ExportReply:
        async with _errors_as_statuses(context):
            return control_pb2.ExportReply(deployment=self._models.export(request.model))

    @asynccontextmanager
    async def _generating(
        self, request: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[tuple[str, AsyncIterator[pb.GenerateReply]]]:
        """Gives the model's name, and the reply's pieces."""
        async with (
            self._service(request.model, context) as service,
            service.inference.generate([request], self._caller(context)) as (_, pieces),
        ):
            yield service.setup.name, pieces

    @asynccontextmanager
    async def _service(self, name: str, context: Context) -> AsyncIterator[Service]:
        """Gives the named model's service, and counts the call if it is refused."""
        request_id = _request_id_of(context)
        if request_id:
            context.set_trailing_metadata([(REQUEST_ID_HEADER, request_id)])
        async with _errors_as_statuses(context):
            try:
                async with self._models.using(name) as service:
                    yield service
            except NumoeError as error:
                reason = "too_long" if isinstance(error, TooLongError) else _REJECTION_REASONS.get(error.status)
                if reason:
                    self._metrics.on_rejected(reason, name)
                raise

    def _caller(self, context: Context) -> Caller:
        metadata: Any = context.invocation_metadata()
        key = self._keyring.accepted(metadata)
        if key is None:
            raise InputError("The API key has just been withdrawn.")
        pem = next(iter(context.auth_context().get("x509_pem_cert", ())), b"")
        certificate = ssl.PEM_cert_to_DER_cert(pem.decode()) if pem else b""
        return Caller(key, certificate, _request_id_of(context))


class _Authenticator(grpc.aio.ServerInterceptor):
    """Sees every call before its message is read, and so also guards reflection."""

    def __init__(self, security: Security, keyring: Keyring, metrics: Metrics) -> None:
        self._security = security
        self._keyring = keyring
        self._metrics = metrics

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        metadata = handler_call_details.invocation_metadata
        is_guarded_export = method == _EXPORT_METHOD and bool(self._keyring.keys)
        is_health_check = method.startswith(f"/{health.SERVICE_NAME}/")
        if method in _ADMIN_METHODS or is_guarded_export:
            if not self._is_admin(metadata):
                return _refusing_handler("This call needs the service to have NUMOE_ADMIN_TOKEN, and that token.")
        elif not is_health_check and not self._keyring.accepted(metadata):
            self._metrics.on_rejected("unauthenticated")
            return _refusing_handler("Set NUMOE_TOKEN.")
        return await continuation(handler_call_details)

    def _is_admin(self, metadata: Any) -> bool:
        token = self._security.admin_token
        return bool(token and rpc.is_authorised(metadata, token))


async def start_grpc(
    stack: AsyncExitStack, models: Models, metrics: Metrics, address: Address, security: Security, keyring: Keyring
) -> Address:
    """Returns the address that it listens on, which differs from `address` if that has port 0."""
    server = grpc.aio.server(interceptors=[_Authenticator(security, keyring, metrics)], options=rpc.SERVER_OPTIONS)
    servicer = _Servicer(models, keyring, metrics)
    health_servicer: Any = health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(servicer, server)
    control_pb2_grpc.add_ControlServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([*_PUBLIC_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def stop() -> None:
        models.end(UnavailableError(STOPPING))
        await server.stop(_STOP_SECONDS)

    try:
        port = security.listen(server, str(address))
    except RuntimeError:
        raise address.cannot_listen("--grpc", "it is in use, or not of this machine") from None
    await _set_health(health_servicer, is_serving=False)
    await server.start()
    stack.callback(asyncio.create_task(_follow_health(models, health_servicer)).cancel)
    stack.push_async_callback(stop)
    return address._replace(port=port)


@asynccontextmanager
async def _errors_as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except NumoeError as error:
        await context.abort(rpc.status_of(error), str(error))


def _request_id_of(context: Context) -> str:
    metadata: Any = context.invocation_metadata()
    return checked_request_id(dict(metadata or ()).get(REQUEST_ID_HEADER))


def _refusing_handler(hint: str) -> Any:
    async def refuse(_: Any, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"The token is missing or wrong. {hint}")

    return grpc.stream_stream_rpc_method_handler(refuse)


async def _follow_health(models: Models, health_servicer: Any) -> None:
    while True:
        await models.health_changed.wait()
        models.health_changed.clear()
        await _set_health(health_servicer, models.is_healthy)


async def _set_health(health_servicer: Any, is_serving: bool) -> None:
    states = health_pb2.HealthCheckResponse
    for name in ("", *_PUBLIC_SERVICES):  # The empty name stands for the whole server.
        await health_servicer.set(name, states.SERVING if is_serving else states.NOT_SERVING)
