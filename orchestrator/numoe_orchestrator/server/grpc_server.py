"""`Inference` and `Control` over gRPC, with health checks and reflection."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from numoe import rpc
from numoe.errors import DeadlineError, NumoeError, UnavailableError
from numoe.security import Security
from numoe.v1 import control_pb2, control_pb2_grpc, inference_pb2_grpc
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.capacity import STALL_SECONDS
from numoe_orchestrator.requests.output import joined
from numoe_orchestrator.service.service import STOPPING, Service

_PUBLIC = ("numoe.v1.Inference", "numoe.v1.Control")
_STOP_SECONDS = 1

Context = grpc.aio.ServicerContext[Any, Any]


class _Servicer(inference_pb2_grpc.InferenceServicer, control_pb2_grpc.ControlServicer):
    def __init__(self, service: Service, security: Security) -> None:
        self._service, self._security = service, security

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateReply:
        async with self._call(context), self._service.inference.generate(request, self._caller(context)) as (_, pieces):
            return joined([piece async for piece in pieces])

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._call(context), self._service.inference.generate(request, self._caller(context)) as (_, pieces):
            async for piece in pieces:
                try:
                    async with asyncio.timeout(STALL_SECONDS):
                        await context.write(piece)
                except TimeoutError:
                    raise DeadlineError(f"The client took nothing of its stream for {STALL_SECONDS} s.") from None

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreReply:
        async with self._call(context):
            return await self._service.inference.score(request, self._caller(context))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeReply:
        async with self._call(context):
            return await self._service.inference.tokenize(request)

    async def TokenizePrompt(self, request: pb.GenerateRequest, context: Context) -> pb.TokenizeReply:
        async with self._call(context):
            return await self._service.inference.tokenize_prompt(request)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeReply:
        async with self._call(context):
            return await self._service.inference.detokenize(request)

    async def Status(self, request: control_pb2.StatusRequest, context: Context) -> control_pb2.StatusReply:
        async with self._call(context):
            return await self._service.status()

    async def Routing(self, request: control_pb2.RoutingRequest, context: Context) -> control_pb2.RoutingReply:
        async with self._call(context):
            layers = await self._service.routing()
            return control_pb2.RoutingReply(layers=[control_pb2.LayerRouting(counts=counts) for counts in layers])

    async def Apply(self, request: control_pb2.ApplyRequest, context: Context) -> control_pb2.StatusReply:
        async with self._call(context):
            await self._service.apply(request)
            return await self._service.status()

    def _caller(self, context: Context) -> Caller:
        metadata: Any = context.invocation_metadata()
        pem = next(iter(context.auth_context().get("x509_pem_cert", ())), b"")
        certificate = ssl.PEM_cert_to_DER_cert(pem.decode()) if pem else b""
        return Caller(rpc.accepted_key(metadata, self._security.client_keys) or "", certificate)

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except NumoeError as error:
            await context.abort(rpc.status_of(error), str(error))


class _Guard(grpc.aio.ServerInterceptor):
    """Sees every call before its message is read, those of reflection too."""

    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        async def refuse(_: Any, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"The token is missing or wrong. {hint}")

        method, metadata = handler_call_details.method, handler_call_details.invocation_metadata
        admin_token, keys = self._security.admin_token, self._security.client_keys
        if method == "/numoe.v1.Control/Apply":
            is_allowed = bool(admin_token and rpc.is_authorised(metadata, admin_token))
            hint = "This call needs the service to have NUMOE_ADMIN_TOKEN, and that token."
        else:
            is_open = not keys or method.startswith(f"/{health.SERVICE_NAME}/")
            is_allowed = is_open or bool(rpc.accepted_key(metadata, keys))
            hint = "Set NUMOE_TOKEN."
        return await continuation(handler_call_details) if is_allowed else grpc.stream_stream_rpc_method_handler(refuse)


async def start_grpc(stack: AsyncExitStack, service: Service, address: Address, security: Security) -> Address:
    """Returns the address that it listens on, which differs if the port was 0."""
    server, servicer = (
        grpc.aio.server(interceptors=[_Guard(security)], options=rpc.SERVER_OPTIONS),
        _Servicer(service, security),
    )
    checks: Any = health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(servicer, server)
    control_pb2_grpc.add_ControlServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*_PUBLIC, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def set_health(is_serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *_PUBLIC):
            await checks.set(name, states.SERVING if is_serving else states.NOT_SERVING)

    async def follow_health() -> None:
        while True:
            await service.health_changed.wait()
            service.health_changed.clear()
            await set_health(service.is_healthy)

    async def stop() -> None:
        service.end(UnavailableError(STOPPING))
        await server.stop(_STOP_SECONDS)

    try:
        port = security.listen(server, str(address))
    except RuntimeError:
        raise address.cannot_listen("--grpc", "it is in use, or not of this machine") from None
    await set_health(False)
    await server.start()
    stack.callback(asyncio.create_task(follow_health()).cancel)
    stack.push_async_callback(stop)
    return address._replace(port=port)
