"""A run's calls of its launcher's tools."""

from dataclasses import dataclass

from engine.protocol import events
from workbench.state.spelling import duration

_KEPT_CHARACTERS = 1000


def _start(text: str) -> str:
    return text[:_KEPT_CHARACTERS] + "…" * (len(text) > _KEPT_CHARACTERS)


def asking(event: events.ToolCalled) -> str:
    return f"{event.name}({_start(event.arguments)})"


def answering(call: events.ToolCalled, event: events.ToolReturned) -> str:
    took = duration(event.time - call.time)
    if event.error is None:
        return f"{call.name} returned after {took}: {_start(event.value)}"
    return f"{call.name} failed after {took}: {_start(event.error)}"


@dataclass(eq=False, slots=True, repr=False)
class ToolCallRecord:
    """`answer` is empty until there is one."""

    event: events.ToolCalled
    answer: str = ""

    @property
    def awaited(self) -> str:
        return f"the tool {self.event.name!r}"
