"""`workbench:runner/debugger`, for a run that has none. A debugger takes these calls before they get here."""

from typing import Any, NoReturn

from engine.sandbox.interface import Interface, Trap
from engine.sandbox.replay import Replay

interface = Interface("workbench:runner/debugger")


def _unattended(*_: Any) -> NoReturn:
    raise Trap("the inferlet called the debugger, but it is not being debugged")


interface.add(Replay.UNTAPED, exchange=_unattended, set_aside=_unattended, risk=_unattended)
interface.add(Replay.UNTAPED, poll=lambda *_: False)
interface.add(Replay.REPEAT, resume=_unattended)  # The tape gets the call that this one resumes.
