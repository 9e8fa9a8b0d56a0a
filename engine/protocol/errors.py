"""Errors that cross the border between the engine and its clients."""

from collections.abc import Sequence

from engine.protocol.values import Offer


class EngineError(Exception):
    """A command was refused. The text names the cause and is fit to show to the user."""


class EngineDied(EngineError):
    """The engine's process ended before it answered."""


class NotConnected(EngineDied):
    """A server could not be reached, or did not let us in."""


class NoReplay(EngineError):
    """A run cannot be replayed from its tape. Running it again with its seed is the way out."""


class Cancelled(EngineError):
    """The command was cancelled on request."""


class DoesNotFit(EngineError):
    """A model needs more of a device's memory than is free."""

    def __init__(self, text: str, offers: Sequence[Offer]) -> None:
        super().__init__(text)
        self.offers = list(offers)


def with_advice(error: EngineError) -> str:
    """For the command line, where the window would show buttons."""
    if not isinstance(error, DoesNotFit):
        return str(error)
    return f"{error} Try {', or '.join(f'{offer.label} ({offer.flag})' for offer in error.offers)}."


class Mismatch(EngineError):
    """A model's file has other tensors or keys than llama.cpp expects of its architecture."""
