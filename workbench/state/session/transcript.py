"""Keeps the text that a run's console shows."""

import itertools
from collections import deque
from typing import Literal, NamedTuple

from engine.protocol import events
from workbench.state.lines import line_in
from workbench.state.spelling import counted, dropped

KEPT_CHARACTERS = 200_000

_MessageKind = Literal["sent", "received", "blob", "broadcast", "tool", "tool error"]
_EndKind = Literal["value", "error", "status"]
Kind = Literal["stdout", "stderr", "notice", "logged", "intervention", _MessageKind, _EndKind]


class ConsoleEntry(NamedTuple):
    kind: Kind
    text: str
    blob: int | None = None  # This is the blob's number within the run.


class Transcript:
    """Keeps the latest entries. They are numbered from 0, so that a view can ask for the new ones."""

    def __init__(self) -> None:
        self.count = 0
        self.clipped = False
        self._entries: deque[ConsoleEntry] = deque()
        self._size = 0

    @property
    def start(self) -> int:
        return self.count - len(self._entries)

    def add(self, kind: Kind, text: str, blob: int | None = None) -> None:
        self.clipped |= len(text) > KEPT_CHARACTERS
        self._entries.append(entry := ConsoleEntry(kind, text[-KEPT_CHARACTERS:], blob))
        self._size += len(entry.text) + 1
        self.count += 1
        while self._size > KEPT_CHARACTERS and len(self._entries) > 1:
            self._size -= len(self._entries.popleft().text) + 1
            self.clipped = True

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Output():
                self.add(event.stream, event.text)
            case events.MessageSent():
                self.add("sent", event.text)
            case events.MessageReceived():
                self.add("received", event.text)
            case events.BlobReceived():
                self.add("received", f"a blob of {counted(event.size, 'byte')}")
            case events.Broadcast():
                self.add("broadcast", f"{event.topic}: {event.text}{'…' * (event.length > len(event.text))}")
            case events.Notice():
                self.add("notice", event.text)
            case events.MessageDropped():
                self.add("notice", dropped(event))
            case events.Intervened():
                self.add("intervention", event.text)
            case events.BreakpointLogged():
                self.add("logged", f"{line_in(event.module, event.line)}: {event.text}")

    def end(self, event: events.RunEnded, figures: str) -> None:
        if event.value is not None:
            self.add("value", event.value)
        if failure := event.failure:
            place = f'  File "{failure.site.file}", line {failure.site.line}\n' if failure.site else ""
            self.add("error", failure.traceback.rstrip() or place + failure.message)
        self.add("status", f"{event.status.capitalize()} {figures}")

    def since(self, first: int) -> list[ConsoleEntry]:
        return list(itertools.islice(reversed(self._entries), self.count - first))[::-1]
