"""The values of the debugger's commands, replies and events."""

from typing import Literal

from msgspec import Struct

from engine.protocol.values import Choice, ComponentInfo, Distribution, Failure, Operand

MAX_TAPE = 24 << 20  # This many bytes for each run, plus its output, are less than the journal's backlog.
MAX_CHILDREN = 100  # of a variable, in one reply
KEPT_CALLS = 5000

Step = Literal["continue", "into", "over", "out", "token", "pass", "message"]
Trigger = Literal["text", "token", "entropy", "probability", "message", "topic", "pages", "call"]
# Where a Python guest stands still: before a line, just after a host call, inside one, or after a failure.
Place = Literal["line", "call", "wait", "exception"]
Reason = Literal["breakpoint", "step", "pause", "exception", "problem", "past", "end"]
FrameId = tuple[int, int]  # a task, and an index into its frames


class Moment(Struct, frozen=True):
    """A point in a run's past. `Moment(event.moment)` is that of an event."""

    entry: int  # how much of the tape lies before it
    place: Place | None = None
    tick: int = 0  # counts the lines that have run


class LineBreakpoint(Struct, frozen=True):
    """A breakpoint at a line. On a line without code, it moves down to the next line that has some.

    Throughout the debugger, `module` is the file of a module beside the program, such as `tools/rank.py`, and is
    empty for the program itself. A breakpoint may also name its module by the `source_digest` of the text.
    """

    line: int
    condition: str = ""
    hits: int = 0  # it stops from this hit on; only those that meet the condition count
    log: str = ""  # if set, it logs this instead of stopping. `{expression}` is as in an f-string
    module: str = ""


class ModelBreakpoint(Struct, frozen=True):
    """What `value` holds, by trigger:

    - `text`, `message`, `topic`: a regular expression.
    - `token`: its text, with or without the spaces around it, or `#` and its id.
    - `entropy`: nats. `probability`: from 0 to 1. `pages`: a count.
    - `call`: one of `ListHostCalls`.
    """

    trigger: Trigger
    value: str


class Breakpoints(Struct, frozen=True):
    lines: list[LineBreakpoint] = []
    model: list[ModelBreakpoint] = []
    exceptions: bool = True  # stop at an uncaught one


class Candidate(Struct, frozen=True):
    """What follows the first `length` tokens of a context. Neither the guest nor the context has it yet."""

    model: str
    context: int
    length: int
    pass_id: int
    distribution: Distribution
    choice: Choice | None = None  # None: the guest gets the distribution, and picks for itself
    formula: str = ""  # these two if it comes from logit arithmetic
    operands: list[Operand] = []


class HeldMessage(Struct, frozen=True):
    incoming: bool
    topic: str | None  # None: from or to the client
    text: str


class Halt(Struct, frozen=True):
    """Why and where a run is paused. `text` says why, as a sentence for the user.

    The reason `problem` is a broken breakpoint, `past` a requested moment, and `end` the end of the tape.
    """

    reason: Reason
    text: str
    moment: Moment
    inspectable: bool = False  # it answers questions about tasks and variables
    task: int | None = None  # the one that it concerns
    line: int | None = None
    candidate: Candidate | None = None  # only in the present
    message: HeldMessage | None = None  # likewise
    subject: int | None = None  # in the past: the `moment` of the token or pass that it is at
    module: str = ""  # `line` is in this module.


class Frame(Struct, frozen=True):
    function: str
    line: int
    module: str = ""


class TaskStack(Struct, frozen=True):
    """`frames` are the program's own, innermost first. Task 0 is the code outside the event loop."""

    task: int
    name: str
    awaits: str  # empty for the one that is running
    frames: list[Frame]
    line: int | None = None  # that made it
    module: str = ""  # `line` is in this module.


class ContextValue(Struct, frozen=True):
    handle: int  # as in `ContextOpened`
    model: str
    length: int
    tokens: list[int]  # the last of them
    closed: bool


class DistributionValue(Struct, frozen=True):
    ids: list[int]
    probs: list[float]
    entropy: float


class Variable(Struct, frozen=True):
    name: str
    type: str
    text: str  # of bounded length
    error: bool = False  # `text` says why there is no value, or no `repr`
    children: int = 0
    reference: int = 0  # for `ReadChildren`, until the run moves
    target: str = ""  # what to assign to in order to change it, if that is possible
    context: ContextValue | None = None
    distribution: DistributionValue | None = None
    ids: list[
        int
    ] = []  # This has the value, or its first items, if those are integers that could be token ids.
    from_tokens: bool = False  # The program took one of `ids` from a context or a distribution.


class Scopes(Struct, frozen=True):
    locals: list[Variable]
    globals: list[Variable]


class Executed(Struct, frozen=True):
    """What a console's input printed, and its value or its error."""

    output: str = ""
    value: Variable | None = None
    needs_present: bool = False  # it is a statement, and this is the past; nothing has run


class HostCall(Struct, frozen=True):
    entry: int  # on the tape: `Moment(entry)` is its moment
    seconds: float  # on the run's own clock
    name: str
    arguments: str
    result: str
    refused: bool = False


class TapedRun(Struct, frozen=True):
    """All that it takes to replay a run: its `RunStarted`, and the `data` of its `Taped` events in order."""

    run: int
    started: float
    program: str
    source: str
    arguments: list[str]
    seed: int
    component: ComponentInfo | None
    tape: list[bytes]


class Origin(Struct, frozen=True):
    """The run that another branches off from. Its number alone would be ambiguous across engines."""

    run: int
    started: float
    moment: Moment


class Visit(Struct, frozen=True):
    """A replay that stands at a moment of the past. Commands take its `number` in place of a run's."""

    number: int
    halt: Halt
    output: str = ""  # the end of what the run had printed by then
    value: str | None = None  # these two only at the run's end
    failure: Failure | None = None
