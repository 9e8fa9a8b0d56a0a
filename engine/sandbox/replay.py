"""What each host function declares about itself, so that replay and the debugger can treat it correctly."""

from enum import Enum, Flag, auto


class Replay(Enum):
    """What a what-if does with a recorded call. The guest gets the recorded result in every case."""

    REPEAT = auto()  # It makes the call again, and the result must be the same.
    INEXACT = auto()  # It makes the call again. The result may differ by chance or by rounding.
    LOCAL = auto()  # Like REPEAT, and a visit makes the call too. It needs no model and touches only its run.
    SKIP = auto()  # It does not make the call, which others would notice or which reads what they change.
    UNTAPED = auto()  # The call is not on the tape. It tells the guest nothing, or only a constant.
    FREE = auto()  # The call frees something. It is not on the tape, because the garbage collector times it.
    # These calls read a result that may not be ready. If it was ready then, a what-if waits until it is.
    FETCH = auto()
    FETCH_INEXACT = auto()
    # These calls wait. A what-if waits until the same things are ready.
    POLL = auto()
    WAIT = auto()
    DRAW = auto()
    # These calls return a ticket. A what-if does not make them, and settles open tickets when it goes live.
    ROOM = auto()
    LAUNCH = auto()
    TOOL = auto()
    # A what-if keeps its exports under private names, and saves no checkpoint under the last argument's name.
    EXPORT = auto()
    IMPORT = auto()
    RELEASE = auto()
    LIST_EXPORTS = auto()
    SAVE = auto()

    @property
    def taped(self) -> bool:
        return self not in (Replay.UNTAPED, Replay.FREE)


class Trait(Flag):
    """What else the debugger needs to know of a call. It is safe to declare none."""

    NONE = 0
    HARMLESS = auto()  # The call changes nothing, so a watch or a breakpoint's condition may make it.
    PRINTS = auto()
    SLEEPS = auto()
    SENDS = auto()  # A step by message stops at a call that sends one, or that receives one.
    RECEIVES = auto()
