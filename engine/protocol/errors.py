"""Errors that cross the border between the engine and its clients."""


class EngineError(Exception):
    """A command was refused. The text names the cause and is fit to show to the user."""


class EngineDied(EngineError):
    """The engine's process ended before it answered."""


class Cancelled(EngineError):
    """The command was cancelled on request."""
