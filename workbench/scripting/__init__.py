"""Runs inferlets from scripts and notebooks, without Qt. docs/scripting.md lists the public names."""

from engine.protocol.errors import EngineError
from workbench.recordings.format import RecordingError
from workbench.scripting.engine import Engine
from workbench.scripting.recording import Recording
from workbench.scripting.run import Run, RunFailed

__all__ = ["Engine", "EngineError", "Recording", "RecordingError", "Run", "RunFailed"]
