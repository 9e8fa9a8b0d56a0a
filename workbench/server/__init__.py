"""Serves an engine on one port: to Pie's clients, to remote windows, and in OpenAI's and Anthropic's APIs.

The server lives in the process that started the engine, as one more of its clients. So no network input
reaches the engine unchecked, and the server outlives an engine that aborts.
"""

import logging

log = logging.getLogger("workbench.server")  # Never log a secret, or a client's text without quoting it.
