"""Sends an answer's parts to the client as its tokens are drawn, in a chat program's messages.

The guest could send them itself. But its turn for each token costs more than all the engine's work on that token.
"""

import asyncio
import codecs
import json
from typing import TYPE_CHECKING

from engine.runtime.reporting.run_events import Caller

if TYPE_CHECKING:
    from engine.backend.text.turns import Part
    from engine.runtime.contexts.context import Context

_encode = json.JSONEncoder(ensure_ascii=False).encode


class Relay:
    """It must begin on a whole character."""

    def __init__(self, caller: Caller) -> None:
        self.kinds: dict[str, None] = {}  # It has sent parts of these kinds.
        self._caller = caller
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def send(self, context: "Context", piece: bytes) -> None:
        """Sends what the context's last token has made certain. That token spells `piece`."""
        run = context.run
        try:
            for kind, value in self._parts(context, piece):
                self.kinds[kind] = None
                text = f'{{"{kind}": {_encode(value)}}}' if type(value) is str else json.dumps({kind: value})
                run.mail.send(text, self._caller)
        except Exception as error:  # No host call is under way that could report it.
            context.relay = None
            asyncio.get_running_loop().call_soon(run.fail, f"a part of the answer cannot be sent: {error}")

    def _parts(self, context: "Context", piece: bytes) -> "list[Part]":
        if not (reading := context.reading):
            return [("content", text)] if (text := self._decoder.decode(piece)) else []
        context.reading = reading._replace(position=len(context.tokens))
        return reading.reader.read(context.tokens[reading.position :], False)
