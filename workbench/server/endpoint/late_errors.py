"""Keeps the errors that came after a response's status, for the client's retry.

Such a response is cut off, and OpenAI's and Anthropic's clients then send the request again. They get the
error with its true status, so a run that somebody has stopped does not start anew.
"""

import time
from typing import NamedTuple

from aiohttp import web
from blake3 import blake3

from workbench.server.endpoint.call import Call
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.responder import json_response

_MOST, _SECONDS = 256, 30


class _Kept(NamedTuple):
    until: float
    body: object
    status: int
    headers: dict[str, str]


def _key(call: Call) -> object:
    return call.identity.space, call.route, blake3(call.body).digest()


class LateErrors:
    def __init__(self) -> None:
        self._kept: dict[object, _Kept] = {}

    def keep(self, call: Call, error: ApiError, body: object) -> None:
        if error.status not in (429, 503):  # After these, a retry may well succeed.
            self._kept[_key(call)] = _Kept(time.monotonic() + _SECONDS, body, error.status, error.headers())
            if len(self._kept) > _MOST:
                del self._kept[next(iter(self._kept))]

    def answer_retry(self, request: web.Request, call: Call) -> web.Response | None:
        if not self._kept or request.headers.get("X-Stainless-Retry-Count", "0") == "0":
            return None
        kept = self._kept.pop(_key(call), None)
        if not kept or kept.until < time.monotonic():
            return None
        return json_response(kept.body, kept.status, kept.headers)
