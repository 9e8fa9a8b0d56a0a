"""Keeps web pages out, apart from those whose origins the user has listed."""

import ipaddress
import re
from urllib.parse import urlsplit

from aiohttp import web

from workbench.remote.addresses import Address
from workbench.server.auth import Auth
from workbench.server.endpoint.errors import ApiError

# Containers reach their host's loopback by the last two. Nobody can register any of these names.
_LOCAL_NAMES = {"localhost", "host.docker.internal", "host.containers.internal"}
_HOST = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)


class Pages:
    def __init__(self, address: Address, auth: Auth) -> None:
        self._origins = address.origins
        self._auth = auth
        self._names = {
            *_LOCAL_NAMES,
            address.host.lower(),
            *(urlsplit(each).hostname for each in self._origins),
        }

    def check_origin(self, request: web.Request) -> None:
        """A browser names the page's origin, or else says that the request comes from another site."""
        origin = request.headers.get("Origin")
        if origin is None and request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin"):
            return
        if origin not in self._origins:
            advice = "To let a page in, start the server with --allow-origin and that page's origin."
            raise ApiError(403, f"Requests from a browser are refused. {advice}", code="origin_not_allowed")

    def check_host(self, request: web.Request) -> None:
        """A page can point its own name at this machine, and is then of the same origin. It has no key, though."""
        host = request.headers.get("Host")
        if not (self._auth.locked or host is None or self._is_local(host)):
            text = (
                "Without logins, this server answers only to localhost and loopback addresses. "
                "To reach it by another Host name, as through a proxy, start it with --auth."
            )
            raise ApiError(403, text, code="host_not_allowed")

    def preflight(self, request: web.Request) -> web.Response | None:
        """Answers a browser that asks whether its page may send a request. Such a question carries no key."""
        if request.method != "OPTIONS" or "Origin" not in request.headers:
            return None
        wanted = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": ", ".join(wanted),
            "Access-Control-Allow-Private-Network": "true",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """aiohttp calls this before it sends any response's headers, also those of a stream."""
        headers = response.headers
        headers.pop("Server", None)
        headers["X-Content-Type-Options"] = "nosniff"
        headers["Cross-Origin-Resource-Policy"] = "same-origin"
        if self._origins:
            headers.add("Vary", "Origin")
        if (origin := request.headers.get("Origin", "")) in self._origins:
            headers["Access-Control-Allow-Origin"] = origin
            headers["Access-Control-Expose-Headers"] = "*"

    def _is_local(self, host: str) -> bool:
        """Any port will do, because a tunnel has its own."""
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        name = match[1] or match[2]
        if name in self._names or name.endswith(".localhost"):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
