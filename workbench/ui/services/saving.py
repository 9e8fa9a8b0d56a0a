"""Saves recordings and traces. A file holds only the selected run or sweep, unless the user has seen a list."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from PySide6.QtWidgets import QDialog, QDialogButtonBox, QPlainTextEdit, QWidget

from workbench.recordings import saving
from workbench.recordings.format import SUFFIX, RecordingError, read_contents
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, one_line
from workbench.state.traffic.chrome import chrome_trace
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.recordings import Recordings
from workbench.ui.widgets.basic import answer, column, plain_label
from workbench.ui.widgets.files import choose_target, save

_T = TypeVar("_T")
_RECORDINGS, _TRACES = f"Recordings (*{SUFFIX})", "Chrome trace (*.json)"


class Saver:
    def __init__(self, hub: Hub, recordings: Recordings, parent: QWidget) -> None:
        self._hub, self._recordings, self._parent = hub, recordings, parent

    async def save_run(self) -> None:
        if not (run := self._hub.selection.run):
            return
        title, name = f"Save the recording of {_subject(run)}", Path(run.program).stem + SUFFIX
        if not (target := await choose_target(self._parent, title, name, _RECORDINGS)):
            return
        series = run.series[:]

        def write() -> str:
            chosen: dict[Path, set[int]] = {}
            for each in series:
                path, number = self._recordings.place_of(each)
                chosen.setdefault(path, set()).add(number)
            saved = saving.save_runs(chosen, target, run.provenance.series)
            summary = ", as a summary without tokens" * (saved.level == "summary")
            return f"Saved {counted(len(saved.runs), 'run')} to {target}{summary}."

        if text := await self._attempt(write):
            self._hub.noticed.emit(Alert("recording", text))

    async def save_whole(self) -> None:
        if not (run := self._hub.selection.run):
            return
        if not (contents := await self._attempt(lambda: read_contents(self._recordings.place_of(run)[0]))):
            return
        if (lines := await self._attempt(partial(saving.inventory, contents))) is None:
            return
        title = "Save the whole recording"
        text = f"It holds {counted(len(contents.runs), 'run')}, with sources, prompts, output and messages."
        if await self._agrees(title, text, lines) and (
            target := await choose_target(self._parent, title, contents.path.name, _RECORDINGS)
        ):
            await self._attempt(partial(saving.save_whole, contents, target))

    async def export_trace(self) -> None:
        if run := self._hub.selection.run:
            runs = [each for each in run.traffic.runs if not set(run.series).isdisjoint(each.lineage())]
            await self._export(f"Export a trace of {_subject(run)}", partial(chrome_trace, run.traffic, runs))

    async def export_whole_trace(self) -> None:
        traffic, title = self._hub.shown.traffic, "Export a trace of all runs"
        runs = traffic.runs[:]
        text = f"It holds {counted(len(runs), 'run')}, with tokens, messages and tool calls."
        lines = [one_line(f"#{run.number} {run.name or run.program}") for run in runs]
        if await self._agrees(title, text, lines):
            await self._export(title, partial(chrome_trace, traffic, runs))

    async def _export(self, title: str, make: Callable[[], bytes]) -> None:
        if path := await choose_target(self._parent, title, "trace.json", _TRACES):
            await save(self._hub, path, make)

    async def _agrees(self, title: str, text: str, lines: list[str]) -> bool:
        dialog, listing = QDialog(self._parent), QPlainTextEdit()
        dialog.setWindowTitle(title)
        listing.setPlainText("\n".join(lines))
        listing.setReadOnly(True)
        listing.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        listing.setAccessibleName("What the file will hold")
        buttons = QDialogButtonBox()
        buttons.addButton("Save all of it…", QDialogButtonBox.ButtonRole.AcceptRole).setAutoDefault(False)
        buttons.addButton("Cancel", QDialogButtonBox.ButtonRole.RejectRole).setDefault(True)
        buttons.accepted.connect(dialog.accept)
        buttons.rejected.connect(dialog.reject)
        dialog.setLayout(column(plain_label(text, wrap=True), listing, buttons, margin=3, spacing=2))
        dialog.resize(600, 360)
        return bool(await answer(dialog))

    async def _attempt(self, job: Callable[[], _T]) -> _T | None:
        """Runs `job` once all events are on disk. It has its own thread, so that recording goes on."""
        await asyncio.wrap_future(self._recordings.recorder.call(lambda: None))
        try:
            return await asyncio.to_thread(job)
        except RecordingError as error:
            self._hub.complain("recording", str(error))
            return None


def _subject(run: RunState) -> str:
    count = len(run.series)
    return f"the {count} runs that #{run.number} is one of" if count > 1 else f"run #{run.number}"
