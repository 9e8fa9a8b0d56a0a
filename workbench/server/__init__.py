"""Serves an engine over WebSockets, in Pie's client protocol and in our own for remote windows.

The server lives in the process that started the engine, as one more of its clients. So no network input
reaches the engine unchecked, and the server outlives an engine that aborts.
"""

import logging

log = logging.getLogger("workbench.server")  # Never log a secret, or a client's text without quoting it.
