"""Keeps each run's tape, which lists what the engine gave the run, so that it can be replayed."""

from engine.protocol import events
from engine.protocol.debugging import MAX_TAPE, Moment, TapedRun
from workbench.state.run_info import RunInfo

KEPT_BYTES = 256 << 20  # All the runs of a session share this limit.


class NoTape(Exception):
    """A run cannot be replayed that far. The message says why, as a sentence."""


class KeptTape:
    def __init__(self) -> None:
        self.count = self.size = 0  # `count` is in entries, and `size` in bytes.
        self.short = ""  # If the tape ends before the run does, this says why.
        self._chunks: list[bytes] = []

    def add(self, event: events.Taped) -> None:
        if self.short:
            return
        if event.first != self.count:
            self.short = "the window missed a part of it"
            return
        self._chunks.append(event.data)
        self.count += event.count
        self.size += len(event.data)
        if event.cut:
            self.short = f"it reached its limit of {MAX_TAPE >> 20} MiB"

    def drop(self) -> None:
        self._chunks, self.count, self.size = [], 0, 0
        self.short = f"it made room for those of newer runs, which share {KEPT_BYTES >> 20} MiB"

    def record(self, run: RunInfo, moment: Moment | None) -> TapedRun:
        """Returns the tape for a replay up to `moment`, or to its end if that is None. Raises NoTape."""
        if run.summary:
            raise NoTape(f"Run #{run.number} has no tape to replay: only a summary of it was kept.")
        if self.short and (not self._chunks or (moment and moment.entry > self.count)):
            what = "ends before that moment" if self._chunks else "is gone"
            hint = " Its recording may still have it." * (not self._chunks and not run.recording)
            raise NoTape(f"The tape of #{run.number} {what}: {self.short}.{hint}")
        if not self._chunks:
            why = "it has not got that far"
            if run.recording:
                why = "it was recorded before runs had tapes, or its recording is cut off"
            raise NoTape(f"Run #{run.number} has no tape to replay: {why}.")
        facts = run.program, run.source, run.arguments, run.seed, run.component
        return TapedRun(run.id, run.started, *facts, self._chunks[:])
