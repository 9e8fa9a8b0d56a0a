"""The Debug menu and its part of the tool bar."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMenu, QToolBar, QToolButton

from engine.protocol.commands import PauseEngine, StepEngine
from engine.protocol.debugging import Step
from workbench.state.session.run_state import HaltedRun
from workbench.state.workspace.documents import same_line
from workbench.ui.editor.tab import Tab
from workbench.ui.panels.debug.breakpoints import BreakpointsPanel
from workbench.ui.panels.debug.variables import VariablesPanel
from workbench.ui.shell.parts import WindowParts
from workbench.ui.widgets.basic import plain_label

Add = Callable[[QMenu, str, Callable[[], object], str], QAction]

_LINE_STEPS: dict[str, tuple[Step, str]] = {
    "Step over": ("over", "F10"),
    "Step into": ("into", "F11"),
    "Step out": ("out", "Shift+F11"),
}
_MODEL_STEPS: dict[str, tuple[Step, str]] = {
    "Step by token": ("token", "F7"),
    "Step by pass": ("pass", ""),
    "Step by message": ("message", ""),
}
# Each command has an icon and the name of a theme colour.
_ICONS = {
    "Debug": ("bug", "success"),
    "Continue": ("play-pause", "success"),
    "Pause": ("pause", "paused"),
    "Step over": ("debug-step-over", "accent"),
    "Step into": ("debug-step-into", "accent"),
    "Step out": ("debug-step-out", "accent"),
    "Go to the selected token": ("history", "past"),
}
# These are the tool bar's groups. An entry is a label, or a command with its button's text ("" for an icon).
_BAR: list[list[str | tuple[str, str]]] = [
    [("Continue", ""), ("Pause", ""), *((name, "") for name in _LINE_STEPS)],
    ["Next", *((name, name.split()[-1]) for name in _MODEL_STEPS)],
    [
        "Back",
        ("Step back by line", "line"),
        ("Step back by token", "token"),
        ("Go to the selected token", ""),
    ],
]


class DebugMenu:
    def __init__(self, window: WindowParts, menu: QMenu, add: Add, run_action: QAction) -> None:
        self._window = window
        self._hub = hub = window.hub
        self._run_action = run_action
        self.actions: dict[str, QAction] = {}
        debugger = self._window.debugger
        groups: list[list[tuple[str, Callable[[], object], str]]] = [
            [
                ("Debug", partial(self._launch, "continue"), "F6"),
                ("Continue", debugger.resume, "F5"),
                ("Pause", debugger.pause, "Shift+F6"),
                ("Attach to this run", debugger.attach, ""),
                ("Show the next paused run", self._show_next_paused, ""),
                ("Show the source that runs", window.marker.show_source, ""),
            ],
            [
                *((name, partial(self._step, step), keys) for name, (step, keys) in _LINE_STEPS.items()),
                ("Run to cursor", self._run_to_cursor, "Ctrl+F10"),
                *((name, partial(self._step, step), keys) for name, (step, keys) in _MODEL_STEPS.items()),
            ],
            [
                ("Step back by line", partial(debugger.step_back, "line"), "Shift+F10"),
                ("Step back by token", partial(debugger.step_back, "token"), "Shift+F7"),
                ("Go to the selected token", lambda: debugger.go_to_token(hub.selection.token), "Ctrl+F7"),
                (
                    "Go to the run's end",
                    lambda: debugger.go_to(hub.selection.run, None) if hub.selection.run else None,
                    "",
                ),
                ("Continue live from here", debugger.continue_live, ""),
                ("Back to the present", debugger.return_to_present, "Ctrl+F12"),
            ],
            [
                ("Toggle breakpoint", partial(self._at_cursor, Tab.toggle_breakpoint), "F9"),
                ("Edit breakpoint…", partial(self._at_cursor, Tab.edit_breakpoint), "Shift+F9"),
                ("Break on the model…", window.panel(BreakpointsPanel).begin_rule, ""),
                ("Remove all breakpoints", debugger.breakpoints.clear, ""),
                ("Add a watch…", window.panel(VariablesPanel).begin_watch, ""),
            ],
            [
                ("Pause the engine", partial(self._window.link.command, PauseEngine()), ""),
                ("Run one batch", partial(self._window.link.command, StepEngine()), ""),
                ("Resume the engine", partial(self._window.link.command, PauseEngine(False)), ""),
            ],
        ]
        menu.setToolTipsVisible(True)
        for group in groups:
            menu.addSeparator()
            self.actions.update({name: add(menu, name, act, keys) for name, act, keys in group})
        debugger.wanted.connect(self._show_panels)

    def fill(self, bar: QToolBar) -> None:
        for group in _BAR:
            bar.addSeparator()
            for entry in group:
                if isinstance(entry, str):
                    bar.addWidget(plain_label(entry, "muted"))
                    continue
                name, word = entry
                bar.addAction(action := self.actions[name])
                if isinstance(button := bar.widgetForAction(action), QToolButton):
                    style = Qt.ToolButtonStyle
                    button.setObjectName("step")
                    button.setAccessibleName(name)
                    button.setToolButtonStyle(style.ToolButtonTextOnly if word else style.ToolButtonIconOnly)
                    action.setIconText(word or name)

    def refresh(self) -> None:
        hub, debugger, tab = self._hub, self._window.debugger, self._window.shown_tab
        (run, token), halted, marker = hub.selection, debugger.halted, self._window.marker
        source = bool(tab and not tab.is_component)
        going = bool(run and run.controllable and not run.halted)
        engine_paused = hub.session.traffic.scheduling.paused
        can_launch = bool(tab) and not self._window.launcher.starting
        moving = bool(debugger.seeking) or debugger.settling
        # With no run to move, a step command starts a new run.
        fresh = can_launch and not (halted or moving or (run and run.controllable))
        onward = bool(halted and halted.halt.reason != "end")
        by_line = bool(onward and halted and not halted.run.component)
        backward = bool(run and not debugger.seeking and (halted or not run.controllable))
        enabled = {
            "Debug": can_launch or self._window.chatting,
            "Continue": onward,
            "Pause": going and not (halted or debugger.seeking),
            "Attach to this run": bool(run and run.controllable and not run.debugged),
            "Show the next paused run": any(each is not run for each in debugger.paused),
            "Show the source that runs": bool(halted and not halted.run.component),
            "Step over": by_line or (fresh and source),
            "Step into": by_line or (fresh and source),
            "Step out": by_line,
            "Run to cursor": bool(by_line and halted and tab and self._module_in(tab, halted) is not None),
            **dict.fromkeys(_MODEL_STEPS, onward or fresh),
            "Step back by line": backward and not (run and run.component),
            "Step back by token": backward,
            "Go to the selected token": token is not None,
            "Go to the run's end": bool(run and not run.controllable),
            "Continue live from here": bool(halted and halted.can_branch),
            "Back to the present": debugger.away,
            "Toggle breakpoint": source,
            "Edit breakpoint…": source,
            "Add a watch…": bool(halted and halted.halt.inspectable),
            "Pause the engine": hub.session.engine == "ready" and not engine_paused,
            "Run one batch": engine_paused,
            "Resume the engine": engine_paused,
        }
        for name in ("Pause the engine", "Run one batch", "Resume the engine"):
            enabled[name] &= self._window.link.admin
            self.actions[name].setToolTip(self._window.link.refusal("pause or resume its whole engine"))
        for name, on in enabled.items():
            self.actions[name].setEnabled(on)
        # In a run's past, F5 means Run if the user has since edited the program or turned to another one.
        replaying = False
        if halted and onward and tab:
            replaying = tab.is_component if run and run.component else marker.is_as_it_ran(tab, halted)
        # A second F5 that comes a little early must not start another run.
        early = debugger.seeking or (debugger.settling and (going or halted))
        self._give_f5(bool((halted and not halted.past) or replaying or early))
        for name, (icon_name, colour) in _ICONS.items():
            icon = hub.theme.icon(icon_name, getattr(hub.theme.colours, colour))
            if self.actions[name].icon().cacheKey() != icon.cacheKey():
                self.actions[name].setIcon(icon)

    def _give_f5(self, continuing: bool) -> None:
        """Gives F5 to Continue or to Run. A disabled Continue keeps showing the key in its menu entry."""
        own = self.actions["Continue"]
        own.setShortcut(QKeySequence("F5" if continuing or not own.isEnabled() else ""))
        keys = [QKeySequence(each) for each in ["F5"] * (not continuing) + ["Ctrl+F5"]]
        if self._run_action.shortcuts() != keys:
            self._run_action.setShortcuts(keys)
            self._run_action.setToolTip(f"Run ({keys[0].toString()})")

    def _show_panels(self) -> None:
        layouts = self._window.layouts
        hidden = layouts.docks[VariablesPanel.title].isHidden()
        if self._window.chatting or (hidden and self._hub.settings.layout != "Debug"):
            layouts.switch("Debug")

    def _launch(self, step: Step) -> None:
        if not self._window.chatting:  # The chat asks for the panels once it has a run to debug.
            self._show_panels()
        self._window.run(step)

    def _step(self, step: Step) -> None:
        if self._window.debugger.halted:
            self._window.debugger.resume(step)
        else:
            self._launch("into" if step == "over" else step)

    def _module_in(self, tab: Tab, halted: HaltedRun) -> str | None:
        """The run may also go to a module that it has yet to import."""
        shown = self._window.marker.module_in(tab, halted)
        return self._window.debugger.sources.module_in(tab, halted.run) if shown is None else shown

    def _run_to_cursor(self) -> None:
        debugger, tab = self._window.debugger, self._window.editors.current
        if not (tab and (halted := debugger.halted)) or (module := self._module_in(tab, halted)) is None:
            return
        if line := same_line(tab.text, debugger.sources.source_for(tab, halted.run, module), tab.cursor_line):
            debugger.resume(to_line=line, to_module=module)
        else:
            self._hub.complain("debug", f"Line {tab.cursor_line} is newer than the source that runs.")

    def _show_next_paused(self) -> None:
        paused, run = self._window.debugger.paused, self._hub.selection.run
        if paused:
            self._hub.select(paused[(paused.index(run) + 1) % len(paused) if run in paused else 0])

    def _at_cursor(self, act: Callable[[Tab, int], None]) -> None:
        if tab := self._window.editors.current:
            act(tab, tab.cursor_line)
