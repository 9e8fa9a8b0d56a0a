"""Names what the guard puts on a request that it has let in."""

from aiohttp import web

from workbench.server.users import Identity

IDENTITY = web.RequestKey("identity", Identity)
CONNECTION = web.RequestKey("connection", int)  # Requests and WebSockets are numbered by one count.
BODY = web.RequestKey("body", bytes)  # The guard has read it, so `request.read()` gives nothing.
