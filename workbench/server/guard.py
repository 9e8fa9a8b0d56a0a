"""Checks each request on the port, before a route or a WebSocket session gets it."""

import asyncio
import codecs
import itertools
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from workbench.server import log
from workbench.server.auth import Auth, guest
from workbench.server.connections import Connection
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.keys import BODY, CONNECTION, IDENTITY
from workbench.server.gateway import Gateway
from workbench.server.limits import Refused
from workbench.server.pages import Pages
from workbench.server.request_body import pieces_of
from workbench.server.users import Identity

_HEALTH = "/health"
_INTERRUPTION = web.RequestKey("interruption", ApiError)
_numbers = itertools.count(1)  # A window's engine outlasts its servers, so they all share one count.


def _wants_socket(request: web.Request) -> bool:
    return request.method == "GET" and request.headers.get("Upgrade", "").strip().lower() == "websocket"


def _keys(request: web.Request) -> list[str]:
    """Some clients send both headers, with a placeholder in one. Others leave out the word "Bearer"."""
    scheme, _, rest = request.headers.get("Authorization", "").partition(" ")
    keys = (
        rest if scheme.lower() == "bearer" else "" if rest else scheme,
        request.headers.get("x-api-key", ""),
    )
    return [key.strip() for key in keys if key.strip()]


def _check_route(request: web.Request) -> None:
    asked = f"{request.method} {request.rel_url.raw_path[:100]!a}".replace("'", "")
    if isinstance(miss := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        raise ApiError(405, f"There is no route {asked}. Use {' or '.join(sorted(miss.allowed_methods))}.")
    if miss:
        paths = dict.fromkeys(each.canonical for each in request.app.router.resources())
        if (tidy := "/" + "/".join(filter(None, request.path.split("/")))) in paths:
            text = f"There is no route {asked}. It has a slash too many: use {tidy}."
            raise ApiError(404, text, code="unknown_url")
        text = (
            f"There is no route {asked}. The base URL ends in /v1 for OpenAI's clients, "
            f"and has no path for Anthropic's. The routes are {', '.join(paths)}."
        )
        raise ApiError(404, text, code="unknown_url")


async def _health(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Anybody may ask, so the answer must not say what is wrong."""
    _check_route(request)
    request[IDENTITY], request[BODY] = guest("", ""), b""
    try:
        return await handler(request)
    except ApiError as error:
        raise ApiError(error.status, "The server cannot answer requests now.", code=error.code) from None


class Guard:
    """`serve_socket` takes each WebSocket, whose session has logins of its own."""

    def __init__(
        self,
        gateway: Gateway,
        auth: Auth,
        pages: Pages,
        serve_socket: Handler,
        error_response: Callable[[web.Request, ApiError], web.Response],
    ) -> None:
        self._gateway = gateway
        self._auth = auth
        self._pages = pages
        self._serve_socket = serve_socket
        self._error_response = error_response
        self._open: dict[int, tuple[web.Request, asyncio.Timeout]] = {}
        self._closed: str | None = None

    def close(self, reason: str) -> None:
        self._closed = reason
        self._interrupt(ApiError(503, reason, code="server_closed"), lambda _: True)

    def remove(self, space: str) -> None:
        error = ApiError(401, "The key's user has been removed.", code="invalid_api_key")
        self._interrupt(error, lambda who: who.space == space)

    def _interrupt(self, error: ApiError, concerns: Callable[[Identity], bool]) -> None:
        """Ends open requests wherever they wait. A response that has begun is left to its route."""
        for request, waiting in self._open.values():
            if concerns(request[IDENTITY]) and not (request.writer.output_size or waiting.expired()):
                request[_INTERRUPTION] = error
                waiting.reschedule(0)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[CONNECTION] = next(_numbers)
        with (connection := Connection.of(request)).busy():
            try:
                return await self._admit(request, handler)
            except ApiError as refusal:
                error = refusal
            except web.HTTPException as refusal:
                error = ApiError(refusal.status, refusal.reason)
            except ConnectionError:
                error = ApiError(400, "The connection has been lost.")
            except Exception:
                log.exception("Request %d has failed.", request[CONNECTION])
                error = ApiError(500, "The server has failed. Its log has the details.")
            if request.writer.output_size:  # A second response would end up inside the first.
                connection.abort()
            return self._refusal(request, error)

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._pages.check_origin(request)
        if not Connection.of(request).welcome:
            most = self._gateway.limits.connections
            text = f"Too many connections: this server takes {most}, and {most // 2} from one address."
            raise ApiError(503, text)
        self._check_open()
        if _wants_socket(request):  # A page's WebSocket always has an origin, so its host name is no matter.
            return await self._serve_socket(request)
        self._pages.check_host(request)
        if (preflight := self._pages.preflight(request)) is not None:
            return preflight
        if request.path == _HEALTH:
            return await _health(request, handler)
        request[IDENTITY] = who = await self._identify(request)
        _check_route(request)
        self._check_open()
        self._gateway.spaces.add(who.space)  # The server watches for the removal of these users.
        try:
            async with asyncio.timeout(None) as waiting:
                self._open[request[CONNECTION]] = request, waiting
                return await self._with_body(request, handler)
        except TimeoutError as error:
            raise request.get(_INTERRUPTION, error) from None
        finally:
            del self._open[request[CONNECTION]]

    def _check_open(self) -> None:
        if self._closed:
            raise ApiError(503, self._closed, code="server_closed")

    async def _identify(self, request: web.Request) -> Identity:
        problem = "This server needs an API key, in `Authorization: Bearer KEY` or in `x-api-key`."
        for key in _keys(request):
            try:
                if identity := await self._auth.by_token(key):
                    return identity
            except Refused as refusal:
                problem = f"The API key is refused. {refusal}"
        if self._auth.locked:
            advice = "`pie-workbench users token NAME` prints a key."
            raise ApiError(401, f"{problem} On the server, {advice}", code="invalid_api_key")
        return guest("", "")  # Made-up keys are easy to guess, so they must not name an account.

    async def _with_body(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """The body counts against its user's share of the memory until the request has been answered."""
        budget, user, held = self._gateway.incoming, request[IDENTITY].name, 0
        pieces: list[bytes] = []
        try:
            try:
                async for piece in pieces_of(request, self._gateway.limits):
                    budget.take(user, len(piece))
                    held += len(piece)
                    pieces.append(piece)
            except Refused as refusal:
                raise ApiError(503, str(refusal)) from None
            request[BODY] = b"".join(pieces).removeprefix(codecs.BOM_UTF8)
            pieces.clear()
            return await handler(request)
        finally:
            budget.give(user, held)

    def _refusal(self, request: web.Request, error: ApiError) -> web.Response:
        if _wants_socket(request):  # Its client shows the body as it is.
            response = web.Response(status=error.status, text=f"{error.message}\n")
        else:
            response = self._error_response(request, error)
        if error.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if error.status == 405 and isinstance(
            miss := request.match_info.http_exception, web.HTTPMethodNotAllowed
        ):
            response.headers["Allow"] = miss.headers["Allow"]
        unread = request.body_exists and BODY not in request
        if unread or _wants_socket(request) or not Connection.of(request).welcome:
            response.force_close()
        return response
