"""Lists the endpoint's routes, and takes each request from its body to its response."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

from aiohttp import web

from engine.protocol.errors import EngineError
from engine.protocol.events import Event
from workbench.client.router import Router
from workbench.server import log
from workbench.server.endpoint import queries
from workbench.server.endpoint.call import Call
from workbench.server.endpoint.chat_completions import ChatCompletion
from workbench.server.endpoint.completions import Completion
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.exchange import Exchange
from workbench.server.endpoint.jobs import Jobs
from workbench.server.endpoint.keys import BODY, CONNECTION, IDENTITY
from workbench.server.endpoint.late_errors import LateErrors
from workbench.server.endpoint.messages.exchanges import CountTokens, Messages
from workbench.server.endpoint.models import Models
from workbench.server.endpoint.programs import Programs
from workbench.server.endpoint.responder import Responder, json_response
from workbench.server.endpoint.responses.exchange import Responses
from workbench.server.gateway import Gateway
from workbench.server.limits import Budget

Query = Callable[[Call], Awaitable[object]]

_EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
}
_QUERIES: dict[tuple[str, str], Query] = {
    ("GET", "/health"): queries.health,
    ("GET", "/v1/models"): queries.models,
    ("GET", "/v1/models/{model:.+}"): queries.model,
    ("GET", "/tokenizer_info"): queries.tokenizer_info,
    ("POST", "/tokenize"): queries.tokenize,
    ("POST", "/detokenize"): queries.detokenize,
    ("POST", "/v1/embeddings"): queries.embeddings,
}
_LARGE_BODY = 1 << 18  # A larger body is translated on a thread, so that the streams go on meanwhile.
_LONGEST_NAME = 200


class Endpoint:
    """It is one of the gateway's followers. `programs` are the users' chat programs, by their listed names."""

    def __init__(self, gateway: Gateway, programs: Mapping[str, Path]) -> None:
        self._gateway = gateway
        self._models, self._programs, self._router = Models(gateway, programs), Programs(), Router()
        self._kept = Budget(gateway.limits.outgoing, "answers")
        self._open: set[Jobs] = set()
        self._late_errors = LateErrors()
        self.default_program: Path | None = None  # If it is set, it answers in place of the built-in program.

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, partial(self._exchange, kind)) for path, kind in _EXCHANGES.items()),
            *(web.route(*route, partial(self._query, query)) for route, query in _QUERIES.items()),
        ]

    def error_response(self, request: web.Request, error: ApiError) -> web.Response:
        """Also logs the error, and tells the windows of it."""
        return json_response(self._reported(request, error), error.status, error.headers())

    def take(self, batch: list[Event], _: object) -> None:
        self._models.take(batch)
        self._router.take(batch)

    def lose_engine(self, report: str) -> None:
        self._models.lose_engine()
        self._router.fail(EngineError(report))

    def close(self, reason: str) -> None:
        """Stops the runs of the open requests, because a window's engine outlasts its server."""
        for jobs in self._open:
            jobs.fail(ApiError(503, reason, code="server_closed"))

    def remove(self, account: str) -> None:
        for jobs in self._open:
            if jobs.call.identity.account == account:
                jobs.fail(ApiError(401, "The key's user has been removed.", code="invalid_api_key"))

    async def _query(self, query: Query, request: web.Request) -> web.Response:
        return json_response(await query(self._call(request)))

    async def _exchange(self, kind: type[Exchange], request: web.Request) -> web.StreamResponse:
        call = self._call(request)
        if (earlier := self._late_errors.answer_retry(request, call)) is not None:
            return earlier
        exchange = (
            await asyncio.to_thread(kind, call.body) if len(call.body) > _LARGE_BODY else kind(call.body)
        )
        served = await call.model(exchange.model)
        exchange.model, program = (
            served.name,
            await self._programs.get(served.program or self.default_program),
        )
        exchange.recommended = served.info.recommended
        self._open.add(jobs := Jobs(self._gateway, call, exchange, served, program, self._kept))
        try:
            jobs.start(self._router)
            late = partial(self._late, request, call, exchange.stream)
            return await Responder(request, jobs, self._gateway.limits.silence, late).respond()
        finally:
            self._open.remove(jobs)
            jobs.close()

    def _late(self, request: web.Request, call: Call, stream: bool, error: ApiError) -> object:
        body = self._reported(request, error)
        if not stream:
            self._late_errors.keep(call, error, body)
        return body

    def _call(self, request: web.Request) -> Call:
        named = _clean(request.match_info.get("model") or request.query.get("model", ""))
        sender = request[IDENTITY], request[CONNECTION]
        return Call(_clean(request.path), _client(request), request[BODY], named, *sender, self._models)

    def _reported(self, request: web.Request, error: ApiError) -> object:
        """Returns the error's body. The log gets no message, since that can quote the prompt."""
        path, identity = _clean(request.path), request.get(IDENTITY)
        cause = ", ".join(filter(None, [str(error.status), error.code, error.field, error.culprit]))
        log.info("%s %s %r: %s.", "Failed" if error.status == 500 else "Refused", request.method, path, cause)
        sender = identity and identity.sender(request.get(CONNECTION, 0))
        self._gateway.onlookers.report_refusal(path, _client(request), error.status, error.message, sender)
        anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
        return error.for_anthropic() if anthropic else error.for_openai()


def _client(request: web.Request) -> str:
    return _clean(request.headers.get("User-Agent", ""))


def _clean(text: str) -> str:
    """A header or a path can hold bytes that are not UTF-8."""
    return text[:_LONGEST_NAME].encode(errors="replace").decode()
