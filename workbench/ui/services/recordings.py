"""Owns the window's recorder and the open recording, and carries out the user's commands on recordings."""

import asyncio
import time
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace
from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import QWidget

from workbench.recordings import format, library
from workbench.recordings.format import SUFFIX, Contents, RecordingError
from workbench.recordings.playback import Playback
from workbench.recordings.recorder import Recorder
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, one_line
from workbench.ui.hub import Alert, Hub
from workbench.ui.widgets.basic import ask_text
from workbench.ui.widgets.files import choose_source

_T = TypeVar("_T")
_LONGEST_NAME = 200


class Recordings(QObject):
    shelved = Signal()  # The library of recordings has changed.

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._hub = hub
        self._seeking: asyncio.Task[None] | None = None
        self._closed = False
        self._reduced = 0  # This counts the recordings that have become summaries since the window opened.
        loop = asyncio.get_event_loop()

        def post(hear: Callable[[_T], None], news: _T) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                if not self._closed:
                    loop.call_soon_threadsafe(hear, news)

        on_news, on_reduced = partial(post, self._hear), partial(post, self._tell_reduced)
        self.recorder = Recorder(on_news, budget=hub.settings.recording_budget * 10**6, on_reduced=on_reduced)

    @property
    def seeking(self) -> bool:
        return bool(self._seeking and not self._seeking.done())

    def close(self) -> None:
        self._closed = True
        self.recorder.close()

    async def listing(self, requests: bool = False) -> list[Contents]:
        """Lists the recordings of the user's own runs, or those of requests."""
        shelf = self.recorder.library
        return await asyncio.wrap_future(self.recorder.call(shelf.requests if requests else shelf.listing))

    def set_budget(self, megabytes: int) -> None:
        self._hub.settings.recording_budget = megabytes
        self.recorder.set_budget(megabytes * 10**6)
        self._hub.touch()

    async def choose(self, parent: QWidget) -> None:
        if name := await choose_source(parent, "Open a recording", f"Recordings (*{SUFFIX});;All files (*)"):
            await self.open(Path(name))

    async def open(self, path: Path) -> None:
        self._hub.notice_ended.emit("recording")
        try:
            contents = await asyncio.to_thread(format.read_contents, path)
            if not contents.runs:
                raise RecordingError(f"{path} was cut off before its first run.")
        except RecordingError as error:
            self._hub.complain("recording", str(error))
            return
        self.dismiss()
        self._hub.playback = Playback(contents, self._hub.session)
        if not contents.whole:
            text = f"{path.name} is cut off, or still being written. It shows the {contents.events:,} events up to there."
            self._hub.noticed.emit(Alert("recording", text))
        elif contents.level == "summary":
            text = f"{path.name} is a summary. It has rows, output and plots, but no tokens or passes."
            self._hub.noticed.emit(Alert("recording", text))
        self.seek(contents.end)

    def dismiss(self) -> None:
        if self._seeking:
            self._seeking.cancel()
        self._hub.playback = None
        self._hub.notice_ended.emit("recording")
        if self._hub.shown.recording:
            self._hub.select(None)
        self._hub.touch()

    def seek(self, moment: float) -> None:
        if self._seeking:
            self._seeking.cancel()
        if self._hub.playback:
            self._seeking = self._hub.spawn(self._seek(self._hub.playback, moment))
            self._seeking.add_done_callback(lambda _: self._hub.touch())

    async def ask_name(self, parent: QWidget) -> None:
        if run := self._hub.selection.run:
            label = "A run with a name keeps the tokens in its recording for good."
            if (name := await ask_text(parent, f"Name run #{run.number}", label, run.name)) is not None:
                await self._mark(run, name[:_LONGEST_NAME], run.pinned)

    async def ask_notes(self, parent: QWidget) -> None:
        if run := self._hub.selection.run:
            title = f"Notes on run #{run.number}"
            label = "They are kept in its recording, which then keeps its tokens for good."
            notes = await ask_text(parent, title, label, run.provenance.notes, multiline=True)
            if notes is not None:
                run.provenance = replace(run.provenance, notes=notes)
                await self._mark(run, run.name, run.pinned or bool(run.provenance.notes and not run.name))

    def annotate(self, run: RunState) -> None:
        """Stores the run's provenance in its recording. The recorder itself reports a missing recording."""
        text = run.provenance.encode()
        self.recorder.call(lambda: format.annotate(*self.place_of(run), text))

    async def toggle_pin(self) -> None:
        if run := self._hub.selection.run:
            await self._mark(run, run.name, not run.pinned)

    async def pin(self, contents: Contents, pinned: bool) -> None:
        def mark() -> None:
            for each in contents.runs[: 1 if pinned else None]:
                format.mark(contents.path, each.run, each.name, pinned)
            self.recorder.library.forget(contents.path)

        await self._change(mark)

    async def delete(self, paths: Set[Path]) -> None:
        if self._hub.playback and self._hub.playback.contents.path in paths:
            self.dismiss()
        if left := await self._change(lambda: sum(not library.delete(path) for path in paths)):
            subject = (
                "That recording is"
                if len(paths) == 1
                else f"{counted(left, 'recording')} could not be deleted while"
            )
            self._hub.complain("recording", f"{subject} still being written.")

    def place_of(self, run: RunState) -> tuple[Path, int]:
        """Returns the run's recording, and its id there. Raises RecordingError."""
        key = run.id, run.started
        path = run.recording or self.recorder.paths.get(key) or self.recorder.requests.paths.get(key)
        if not (path and path.exists()):
            raise RecordingError(
                f"Run #{run.number} has no recording: it was not recorded, or that was deleted."
            )
        return path, run.id if run.recording else self.recorder.ids.get(key, run.id)

    async def _mark(self, run: RunState, name: str, pinned: bool) -> None:
        def mark() -> Contents:
            path, number = self.place_of(run)
            format.mark(path, number, name, pinned)
            format.annotate(path, number, run.provenance.encode())
            self.recorder.library.forget(path)
            return format.read_contents(path)

        contents = await self._change(mark)
        if contents and (playback := self._hub.playback) and run.recording:
            playback.contents = playback.contents._replace(
                runs=contents.runs, annotations=contents.annotations
            )
        run.name, run.pinned = name, pinned
        self._hub.touch()

    async def _change(self, job: Callable[[], _T]) -> _T | None:
        try:
            return await asyncio.wrap_future(self.recorder.call(job))
        except (RecordingError, OSError) as error:
            self._hub.complain("recording", str(error))
            return None
        finally:
            self.shelved.emit()

    async def _seek(self, playback: Playback, moment: float) -> None:
        wanted = self._hub.selection.run
        number = wanted.number if wanted and wanted.recording else None

        def show() -> None:
            """Selects the run with the same number as before. Seeking backwards builds new run objects."""
            nonlocal wanted
            runs, selected = playback.session.runs, self._hub.selection.run
            current = selected and selected.traffic is playback.session.traffic and selected.number == number
            if runs and selected is wanted and not current:
                better = next((run for run in runs if run.number == number), runs[0])
                if better is not selected:
                    self._hub.select(wanted := better)
            self._hub.touch()

        try:
            await playback.seek(moment, show)
        except RecordingError as error:
            self._hub.complain("recording", f"{error} What came before is shown.")
        show()

    def _tell_reduced(self, contents: Contents) -> None:
        if self._closed:
            return
        self._reduced += 1
        programs = one_line(", ".join(dict.fromkeys(run.program for run in contents.runs)))[:80]
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(contents.start))
        others = f" So have {counted(self._reduced - 1, 'other')}." * (self._reduced > 2)
        others += " So has one other." * (self._reduced == 2)
        text = (
            f"Past the disk budget, the recording of {programs} from {when} has become a summary.{others} "
            "A summary has no tokens or passes. It keeps rows, output, values, sources and seeds."
        )
        show = "Show recordings", partial(self._hub.focus_requested.emit, "Recordings")
        self._hub.noticed.emit(Alert("budget", text, action=show))
        self.shelved.emit()

    def _hear(self, problem: str | None) -> None:
        if not self._closed:
            if problem:
                self._hub.complain("recorder", problem)
            self.shelved.emit()
