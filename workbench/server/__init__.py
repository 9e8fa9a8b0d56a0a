"""A WebSocket front for an engine: Pie's client protocol, and our own for remote windows.

It lives in the process that started the engine, as one more of its clients. So no network input reaches the
engine unchecked, and the server outlives an engine that aborts.
"""

import logging

log = logging.getLogger("workbench.server")  # never give it a secret, nor a client's text unquoted
