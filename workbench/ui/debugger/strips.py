"""The bands below the editor. They say where the selected run is halted, and whether the engine is paused."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QLabel, QWidget

from engine.protocol.commands import PauseEngine, StepEngine
from workbench.state.lines import line_in
from workbench.state.session.run_state import HaltedRun
from workbench.state.spelling import counted, one_line
from workbench.ui.debugger.controller import Debugger
from workbench.ui.debugger.marker import Marker, code_at
from workbench.ui.hub import Action, Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.style.theme import GAP, tint
from workbench.ui.widgets.basic import (
    ButtonRow,
    ElidedLabel,
    column,
    configure,
    plain_label,
    plain_tooltip,
    row,
)


class Band(QFrame):
    """A band is always two lines high, so that the code above it does not move."""

    def __init__(self, hub: Hub, name: str) -> None:
        super().__init__()
        configure(self, objectName="banner", accessibleName=name)
        self._theme = hub.theme
        self._look: object = None
        self._icon = QLabel()
        self.heading, self.text, self.buttons = plain_label(), ElidedLabel(), ButtonRow()
        self.heading.setStyleSheet("font-weight: bold")
        self.heading.setMinimumSize(GAP, self.fontMetrics().height() + GAP + 2)
        top = row(self._icon, self.heading, self.buttons, grow=self.heading)
        top.setContentsMargins(2 * GAP, GAP - 1, 2 * GAP, 0)
        below = row(self.text)
        below.setContentsMargins(4 * GAP + 16, 0, 2 * GAP, GAP)
        self.setLayout(column(top, below))
        self.hide()

    def say(self, icon: str, colour: str, heading: str, text: str, *actions: Action) -> None:
        self.heading.setText(heading)
        self.text.setText(one_line(text))
        self.setToolTip(plain_tooltip(text))
        self.buttons.show_actions(actions)
        if self._look != (icon, colour):
            self._look = icon, colour
            self._icon.setPixmap(self._theme.icon(icon, colour).pixmap(16))
            background = tint(colour, 0.16)
            self.setStyleSheet(f"#banner {{ background: {background.name(background.NameFormat.HexArgb)}; }}")
        self.show()


class Strips(QWidget):
    def __init__(self, hub: Hub, link: EngineLink, debugger: Debugger, marker: Marker) -> None:
        super().__init__()
        self._hub, self._link, self._debugger, self._marker = hub, link, debugger, marker
        self.engine, self.run = Band(hub, "The paused engine"), Band(hub, "Where the run stands")
        self.setLayout(column(self.engine, self.run))
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        hub.changed.connect(self._show_engine)
        hub.changed.connect(self._show_run)

    def _show_engine(self) -> None:
        hub = self._hub
        if not hub.session.traffic.scheduling.paused:
            self.engine.hide()
            return
        pending = sum(run.activity.pending for run in hub.session.live.values())
        refusal = self._link.refusal("resume it")
        actions: list[Action] = [
            ("Run one batch", lambda: self._link.command(StepEngine())),
            ("Resume", lambda: self._link.command(PauseEngine(False))),
        ]
        text = f"No batch and no inferlet runs. {counted(pending, 'command')} pending. {refusal}".rstrip()
        offered = [] if refusal else actions
        self.engine.say("cog-pause", hub.theme.colours.paused, "The engine is paused", text, *offered)

    def _show_run(self) -> None:
        hub, debugger = self._hub, self._debugger
        run, colours = hub.selection.run, hub.theme.colours
        other = next((each for each in debugger.paused if each is not run), None)
        show_other: list[Action] = [(f"Show #{other.number}", lambda: hub.select(other))] if other else []
        if halted := debugger.halted:
            self._show_halt(halted, show_other)
        elif debugger.settling and self.run.isVisible() and run and (run.live or debugger.seeking):
            return
        elif seeking := debugger.seeking:
            heading = f"{seeking.text}…"
            text = f"#{seeking.run.number} is being replayed from its tape."
            self.run.say("history", colours.past, heading, text, ("Cancel", debugger.cancel))
        elif run and run.controllable and run.debugged:
            text = f"#{other.number} is paused." if other else "It stops at the next breakpoint."
            self.run.say("bug", colours.muted, f"#{run.number} is {run.status}", text, *show_other)
        elif other:
            text = "It keeps its pages until it goes on, or is stopped."
            self.run.say("pause-circle", colours.muted, f"#{other.number} is paused", text, *show_other)
        else:
            self.run.hide()

    def _show_halt(self, halted: HaltedRun, actions: list[Action]) -> None:
        debugger, colours, halt = self._debugger, self._hub.theme.colours, halted.halt
        text, where = halt.text, f" at {line_in(halt.module, halt.line)}" if halt.line else ""
        edited: list[Action] = [("Source that runs", self._marker.show_source)] * self._marker.edited
        if edited and halt.line and (now := self._marker.halt_line) != halt.line:
            where += f", now {now}" if now else ", now deleted"
            text = text if now else f"{code_at(halted.run.source_of(halt.module), halt.line)}  ·  {text}"
        if halted.past:
            actions = [("Continue live", debugger.continue_live)] * halted.can_branch
            actions.append(("Present", debugger.return_to_present))
            if change := debugger.change:
                text = f"Continue live starts a new run with this change: {change.statement}"
            elif halt.reason == "past":  # The heading already says that this is the past.
                event = text.partition(": ")[2]
                text = (
                    f"At this moment, {event}"
                    if event
                    else "You can look and step here, but not change the run."
                )
            heading = f"The past of #{halted.run.number}{where}"
            self.run.say("history", colours.past, heading, text, *edited, *actions)
        else:
            failed = halt.reason in ("exception", "problem")
            icon, colour = ("alert-circle", colours.error) if failed else ("pause-circle", colours.paused)
            self.run.say(icon, colour, f"#{halted.run.number} is paused{where}", text, *edited, *actions)
