"""What the panels that look into a halted run share."""

from functools import partial

from workbench.state.runs import Stand
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel


def when(stand: Stand) -> str:
    """Every panel's detail begins with this, so that the past is never taken for the present."""
    return f"past of #{stand.run.number}" if stand.past else f"#{stand.run.number} now"


class StandingPanel(Panel):
    subject = ""  # what it shows, as the start of a sentence

    def __init__(self, hub: Hub, debugger: Debugger) -> None:
        super().__init__(hub)
        self._debugger = debugger

    def inspectable(self) -> Stand | None:
        """The stand that it can show. Without one, the panel says why."""
        debugger, (run, token) = self._debugger, self.hub.selection
        stand = debugger.frames.stand
        if stand and stand.halt.inspectable and not debugger.frames.problem:
            return stand
        if not stand and self.hold_still():
            return None
        if stand and debugger.frames.problem:
            self.show_empty(debugger.frames.problem, when(stand), ("Try again", debugger.frames.reload))
        elif run and run.component:
            self.show_empty("A component has no source to look into. It steps by token, pass and message.")
        elif stand and stand.halt.reason == "end":
            self.show_empty("The program has ended here. Step back to look into it.", when(stand))
        elif stand:
            self.show_empty(stand.halt.text, when(stand))
        elif debugger.journey:
            self.show_empty(f"{debugger.journey.text}…")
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
        """For the blink that a step takes, what it showed stays, with no claim to a moment."""
        if held := self._debugger.settling and bool(self.currentIndex()):
            self.detail.setText("…")
        return held
