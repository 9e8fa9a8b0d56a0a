"""Carries out a client's commands on the things that runs own or share."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.protocol.errors import EngineError
from engine.protocol.events import PriorityChanged, ResourcesChanged
from engine.protocol.spaces import Name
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

    def publish(self, space: str, topic: str, text: str, cause: int) -> None:
        with _refusing("publish that"):
            self._engine.topics.publish(self._engine.journal, Name.used_in(space, topic), text, cause)

    def release(self, space: str, model: ServedModel, kind: ResourceKind, name: str, cause: int) -> None:
        pool = model.pools[kind]
        with _refusing("release that"):
            numbers = pool.withdraw(space, name)
        event = ResourcesChanged(model.name, kind, "released", numbers, name, pool.used, cause=cause)
        event.space = Name.used_in(space, name).space
        self._engine.journal.emit(event)

    def write_store(self, space: str, key: str, value: str | None, cause: int) -> None:
        with _refusing("store that"):
            event = self._engine.store.write(space, key, value)
        event.cause = cause
        self._engine.journal.emit(event)

    def forget_prefixes(self, space: str, cause: int) -> None:
        for model in self._engine.models.values():
            if pages := [page for page, entry in model.pool.prefixes.entries.items() if entry.space == space]:
                model.forget(pages, cause)

    def clear(self, space: str, cause: int) -> None:
        """Releases the exports that a space has made, and deletes its keys. Shared keys stay."""
        self.forget_prefixes(space, cause)
        for model in self._engine.models.values():
            for kind, pool in model.pools.items():
                for name in pool.exports.written_by(space):
                    self.release(space, model, kind, name.text, cause)
        for name in [name for name in self._engine.store.entries if name.space == space]:
            self.write_store(space, name.text, None, cause)
