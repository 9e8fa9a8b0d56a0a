"""Sends an answer's parts to the client as its tokens are drawn, in a chat program's messages.

The guest could send them itself. But its turn for each token costs more than all the engine's work on that token.
"""

import asyncio
import codecs
import json
from collections.abc import Sequence

from engine.backend.text.turns import Part
from engine.backend.text.turns.reader import TurnReader
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run

_encode = json.JSONEncoder(ensure_ascii=False).encode


class Relay:
    """Without a `reader`, all text is content, and must begin on a whole character."""

    def __init__(self, run: Run, caller: Caller, reader: TurnReader | None, position: int) -> None:
        self.kinds: dict[str, None] = {}  # It has sent parts of these kinds.
        self.position = position  # The reader has read the tokens before this index.
        self._run, self._caller, self._reader = run, caller, reader
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def send(self, tokens: Sequence[int], piece: bytes) -> None:
        """Sends what the last of a context's tokens has made certain. That token spells `piece`."""
        try:
            for kind, value in self._parts(tokens, piece):
                self.kinds[kind] = None
                text = f'{{"{kind}": {_encode(value)}}}' if type(value) is str else json.dumps({kind: value})
                self._run.mail.send(text, self._caller)
        except Exception as error:  # No host call is under way that could report it.
            reason = f"a part of the answer cannot be sent: {error}"
            asyncio.get_running_loop().call_soon(self._run.fail, reason)

    def _parts(self, tokens: Sequence[int], piece: bytes) -> list[Part]:
        if not self._reader:
            return [("content", text)] if (text := self._decoder.decode(piece)) else []
        start, self.position = self.position, len(tokens)
        return self._reader.read(tokens[start:], False)
