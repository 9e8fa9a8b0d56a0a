"""Records and describes a run's calls to its launcher's tools."""

from dataclasses import dataclass

from engine.protocol import events
from workbench.state.spelling import duration

_KEPT_CHARACTERS = 1000


def abridged(text: str) -> str:
    return text[:_KEPT_CHARACTERS] + "…" * (len(text) > _KEPT_CHARACTERS)


def asking(event: events.ToolCalled) -> str:
    return f"{event.name}({abridged(event.arguments)})"


def answering(call: events.ToolCalled, event: events.ToolReturned) -> str:
    took = duration(event.time - call.time)
    if event.error is None:
        return f"{call.name} returned after {took}: {abridged(event.value)}"
    return f"{call.name} failed after {took}: {abridged(event.error)}"


@dataclass(eq=False, slots=True, repr=False)
class ToolCallRecord:
    """`answer` is empty until the call has ended."""

    event: events.ToolCalled
    answer: str = ""

    @property
    def awaited(self) -> str:
        return f"the tool {self.event.name!r}"
