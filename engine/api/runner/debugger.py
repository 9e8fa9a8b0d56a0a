"""`workbench:runner/debugger`, for a run that has none. A debugger takes these calls before they get here."""

from typing import Any, NoReturn

from engine.sandbox.interface import Interface, Trap

interface = Interface("workbench:runner/debugger")


def _unattended(*_: Any) -> NoReturn:
    raise Trap("the inferlet called the debugger, but it is not being debugged")


interface.functions = dict.fromkeys(("exchange", "resume", "set-aside", "risk"), _unattended)
interface.functions["poll"] = lambda *_: False
interface.untaped.update(interface.functions)
interface.untaped.remove("resume")  # it ends a call that belongs on the tape
