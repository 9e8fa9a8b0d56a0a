"""The engine for scripts and notebooks. docs/scripting.md gives the public names. Free of Qt."""

from engine.protocol.errors import EngineError
from workbench.scripting.engine import Engine
from workbench.scripting.run import Run, RunFailed

__all__ = ["Engine", "EngineError", "Run", "RunFailed"]
