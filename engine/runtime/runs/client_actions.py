"""Carries out a client's commands on the things that runs own or share."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.protocol.errors import EngineError
from engine.protocol.events import PriorityChanged, ResourcesChanged
from engine.protocol.values import Priority, ResourceKind
from engine.resources.pool import Exhausted
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.runtime.shared.engine_state import EngineState


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, Exhausted) as error:
        raise EngineError(f"Cannot {what}: {error}.") from None


class ClientActions:
    def __init__(self, engine: EngineState) -> None:
        self._engine = engine

    def set_priority(self, run: Run, number: int, priority: Priority, cause: int) -> None:
        if not (queue := run.resources.contexts.get(number) or run.resources.queues.get(number)):
            raise EngineError("That queue has been closed.")
        queue.priority = priority
        queue.model.set_priority(number, priority)
        run.events.emit(PriorityChanged(number, priority), cause=cause)

    def publish(self, topic: str, text: str, cause: int) -> None:
        with _refusing("publish that"):
            self._engine.topics.publish(self._engine.journal, topic, text, cause)

    def release(self, model: ServedModel, kind: ResourceKind, name: str, cause: int) -> None:
        pool = model.pools[kind]
        with _refusing("release that"):
            numbers = pool.withdraw(name)
        event = ResourcesChanged(model.name, kind, "released", numbers, name, pool.used, cause=cause)
        self._engine.journal.emit(event)

    def write_store(self, key: str, value: str | None, cause: int) -> None:
        with _refusing("store that"):
            event = self._engine.store.write(key, value)
        event.cause = cause
        self._engine.journal.emit(event)
