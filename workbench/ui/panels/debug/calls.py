"""The Host calls panel lists a run's calls to the engine, with their arguments and results."""

import asyncio
from contextlib import suppress
from functools import partial

from engine.protocol import commands
from engine.protocol.debugging import KEPT_CALLS, HostCall, Moment
from engine.protocol.errors import EngineError
from workbench.state.session.run_state import RunState
from workbench.state.session.tapes import NoTape
from workbench.state.spelling import counted, one_line
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import text_column
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.debug.halted import when
from workbench.ui.panels.panel import Panel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.pending_query import Inquiry, Unavailable
from workbench.ui.services.recordings import Recordings
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import ElidedLabel, button, column, plain_tooltip, strip
from workbench.ui.widgets.table import Column, Table

_POLL_SECONDS = 0.5


def _seconds(call: HostCall) -> str:
    return f"{call.seconds:.3f}"


def _result(call: HostCall) -> str:
    return "✕ " * call.refused + call.result


def _call(call: HostCall) -> str:
    return f"{call.name}({call.arguments})"


def _whole(call: HostCall) -> str:
    return _call(call) + f" → {_result(call)}" * bool(call.result)


_COLUMNS: list[Column[HostCall]] = [
    Column("Time", "Seconds on the run's own clock", _seconds, 6, lambda each: each.entry, spare=1),
    text_column("Call", "With its arguments", lambda each: one_line(_call(each)), 44, grows=True),
    text_column(
        "Result", "✕ marks a call that was refused", lambda each: one_line(_result(each)), 10, grows=True
    ),
]


class CallsPanel(Panel):
    title = "Host calls"

    def __init__(self, hub: Hub, link: EngineLink, debugger: Debugger, recordings: Recordings) -> None:
        super().__init__(hub)
        self._link, self._debugger, self._recordings = link, debugger, recordings
        self.calls: list[HostCall] = []
        self._inquiry: Inquiry[list[HostCall]] = Inquiry(hub)
        self._of: object = None  # whose calls those are
        self._chosen: HostCall | None = None
        self._drawn: object = None
        self._polls = 0
        self._following = True  # stay at the end, until the user scrolls away from it
        self.table = Table(hub.theme, self.title, _COLUMNS)
        self.table.describe = _whole
        self.table.is_marked = lambda each: each is self._chosen
        self.filter = filter_field("Filter", "Filter the calls")
        self.filter.setFixedWidth(32 * GAP)
        self.chosen = ElidedLabel("muted")
        self.go_button = button("Go to it", "Replay the run up to this call", self._go)
        self.set_content(column(self.table, footing := strip(self.filter, self.chosen, self.go_button)))
        footing.setStretch(1, 1)
        bar = self.table.verticalScrollBar()
        bar.rangeChanged.connect(lambda _, last: bar.setValue(last) if self._following else None)
        bar.actionTriggered.connect(self._on_scroll)
        self.filter.textChanged.connect(self.refresh)
        self.table.picked_row.connect(self._choose)
        self.table.moved_to_row.connect(self._choose)
        self.table.entered_row.connect(lambda _: self._go())
        self.table.doubleClicked.connect(lambda _: self._go())

    def refresh(self) -> None:
        debugger, run = self._debugger, self.hub.selection.run
        halted = debugger.halted
        past = halted if halted and halted.past else None
        if not run or debugger.seeking or (run.controllable and not (run.debugged or past)):
            self._inquiry.cancel()
            offer = ("Attach the debugger", debugger.attach) if run and not debugger.seeking else None
            text = "The calls of a run that is debugged or has ended appear here."
            self.show_empty(f"{debugger.seeking.text}…" if debugger.seeking else text, action=offer)
            return
        if self._of != (of := (past or run, run.controllable)):
            self._of, self.calls, self._chosen, self._following = of, [], None, True
        if past:
            self._inquiry.ask(past, partial(self._link.request, commands.ReadCalls(past.number)))
        elif run.controllable:
            self._inquiry.ask((run, halted or self._polls), partial(self._read_new, run, bool(halted)))
        elif not self._recordings.seeking:
            self._inquiry.ask((run, run.tape.count), partial(self._replay, run))
        if self._inquiry.answer is not None:
            self.calls = self._inquiry.answer
            self._polls += run.controllable and not halted
        if problem := self._inquiry.problem:
            self.show_empty(str(problem))
        elif not self.calls:
            reading = self._inquiry.answer is None and not run.controllable
            self.show_empty("Reading the calls…" if reading else "No calls so far.")
        else:
            self._draw()
            cut = "the latest " * (len(self.calls) >= KEPT_CALLS)
            subject = when(halted) if halted else f"#{run.number}"
            self.show_content(f"{subject} · {cut}{counted(len(self.calls), 'call')}")

    def _draw(self) -> None:
        wanted = self.filter.text().casefold()
        if self._drawn != (drawn := (self._of, self.calls[-1], wanted)):
            self._drawn = drawn
            self.table.show_rows([each for each in self.calls if wanted in _whole(each).casefold()])
        self.chosen.setText(one_line(_whole(self._chosen)) if self._chosen else "")
        self.chosen.setToolTip(plain_tooltip(_whole(self._chosen)) if self._chosen else "")
        self.go_button.setEnabled(self._chosen is not None)

    async def _read_new(self, run: RunState, paused: bool) -> list[HostCall]:
        if not paused:
            await asyncio.sleep(_POLL_SECONDS)
        first = self.calls[-1].entry if self.calls else 0
        known = [each for each in self.calls if each.entry < first]
        new = await self._link.request(commands.ReadCalls(run.id, first))
        self.hub.touch()  # for the next poll
        return [*known, *new][-KEPT_CALLS:]

    async def _replay(self, run: RunState) -> list[HostCall]:
        request = self._link.request
        try:
            visit = await request(commands.Revisit(run.tape.record(run, None)))
        except NoTape as error:
            raise Unavailable(str(error)) from None
        try:
            return await request(commands.ReadCalls(visit.number))
        finally:
            with suppress(EngineError):
                await request(commands.Stop(visit.number))

    def _on_scroll(self) -> None:
        bar = self.table.verticalScrollBar()
        self._following = bar.sliderPosition() >= bar.maximum()

    def _choose(self, call: HostCall) -> None:
        self._chosen = call
        self.refresh()
        self.table.viewport().update()

    def _go(self) -> None:
        if self._chosen and (run := self.hub.selection.run):
            self._debugger.go_to(run, Moment(self._chosen.entry))
