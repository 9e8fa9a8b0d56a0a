"""Defines the base class of the panels that inspect a halted run."""

from functools import partial

from workbench.state.session.run_state import HaltedRun
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel


def when(halted: HaltedRun) -> str:
    """Returns the start of a debugger panel's detail line, which tells a replayed moment from a live one."""
    return f"past of #{halted.run.number}" if halted.past else f"#{halted.run.number} now"


class HaltedPanel(Panel):
    subject = ""  # This starts the sentence that the empty panel shows, as in "Variables appear".

    def __init__(self, hub: Hub, debugger: Debugger) -> None:
        super().__init__(hub)
        self._debugger = debugger

    def inspectable(self) -> HaltedRun | None:
        """Returns the halted run if its frames can be inspected. If not, the panel shows the reason."""
        debugger, (run, token) = self._debugger, self.hub.selection
        halted = debugger.frames.halted
        if halted and halted.halt.inspectable and not debugger.frames.problem:
            return halted
        if not halted and self.hold_still():
            return None
        if halted and debugger.frames.problem:
            self.show_empty(debugger.frames.problem, when(halted), ("Try again", debugger.frames.reload))
        elif run and run.component:
            self.show_empty("A component has no source to look into. It steps by token, pass and message.")
        elif halted and halted.halt.reason == "end":
            self.show_empty("The program has ended here. Step back to look into it.", when(halted))
        elif halted:
            self.show_empty(halted.halt.text, when(halted))
        elif debugger.seeking:
            self.show_empty(f"{debugger.seeking.text}…")
        elif run and run.controllable:
            self.show_empty(
                f"{self.subject} here when #{run.number} pauses.", action=("Pause", debugger.pause)
            )
        elif token:
            offer = "Go to the selected token", partial(debugger.go_to_token, token)
            self.show_empty(f"{self.subject} here for any moment of the past.", action=offer)
        elif run and run.failure and run.failure.kind == "exception":
            offer = "Go to the exception", partial(debugger.go_to, run, None)
            self.show_empty(f"{self.subject} here for any moment of the past.", action=offer)
        else:
            self.show_empty(
                f"{self.subject} here when a run pauses (Debug, F6), or you double-click a token."
            )
        return None

    def hold_still(self) -> bool:
        """Keeps the old content during a short step, without its detail line. Returns whether it did."""
        if held := self._debugger.settling and bool(self.currentIndex()):
            self.detail.setText("…")
        return held
