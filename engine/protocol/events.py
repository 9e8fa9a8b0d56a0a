"""The event stream: the only account of what the engine does. docs/events.md describes it for users."""

import re
from typing import Any, Literal

from msgspec import Struct

from engine.protocol import debugging
from engine.protocol.arrays import ArrayData
from engine.protocol.patches import Patch
from engine.protocol.points import Point
from engine.protocol.values import (
    Choice,
    ComponentInfo,
    Distribution,
    Failure,
    FileInfo,
    Flips,
    HttpRequest,
    ModelInfo,
    Operand,
    Priority,
    ResourceKind,
    Site,
    WriteId,
)

FORMAT_VERSION = 1

Origin = Literal["template", "text", "appended", "imported"]
Action = Literal["allocated", "deallocated", "exported", "imported", "released", "freed"]
Status = Literal["finished", "failed", "stopped"]
MissReason = Literal["token", "kernel", "evicted", "new"]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Event(Struct, tag=_snake_case, kw_only=True):
    """`seq` counts from 1 without holes, `time` is Unix time, and `cause` is an earlier event's `seq`."""

    seq: int = 0
    time: float = 0.0
    run: int | None = None
    task: int | None = None
    cause: int | None = None


class EngineStarted(Event):
    format: int
    version: str


class Gap(Event):
    """A server has dropped what live views would have shown of events `first` to `last`.

    With a `run`, some rows of that run are missing too. Only an onlooker gets that, never the run's owner.
    """

    first: int
    last: int


class CommandReceived(Event):
    command: str
    connection: int | None = None  # of a server's client


class Progress(Event):
    """A step of a long job, which `cause` identifies. `total` is None where it is unknown."""

    label: str
    done: int = 0
    total: int | None = None
    in_bytes: bool = False
    cancellable: bool = False


class JobEnded(Event):
    """No more `Progress` will come for `cause`."""


class ModelLoaded(Event):
    model: ModelInfo


class ModelUnloaded(Event):
    name: str


class RunStarted(Event):
    program: str
    source: str
    arguments: list[str]
    seed: int
    component: ComponentInfo | None = None  # if set, `source` is empty
    parent: int | None = None  # the run that launched it
    entry: str = "main"  # the function of `source` that it starts with
    debugged: bool = False
    origin: debugging.Origin | None = None  # the run that it repeats, up to a moment
    instance: str = ""  # the id by which Pie's clients and guests know it
    user: str | None = None  # these two if a server's client launched it, or a run above it
    connection: int | None = None
    files: list[FileInfo] = []
    tools: list[str] = []
    launch: int = 0  # The client that launched the run picked this id.
    account: str | None = None  # On a server, the run belongs to this. Several can have the same `user`.
    request: HttpRequest | None = None  # The run answers this request to the server's endpoint.


class RequestRefused(Event):
    """A server's endpoint has answered a request with an error. A caller that was not let in has no `user`."""

    route: str
    client: str
    status: int
    message: str
    user: str | None = None
    account: str | None = None


class RunWaiting(Event):
    """The run began, or ceased, to wait for a message."""

    waiting: bool


class RunBlocked(Event):
    """The run began, or ceased, to wait for a blob, for items of a pool, or for its owner to read."""

    on: Literal["blob", "reader"] | ResourceKind
    blocked: bool


class RunPaused(Event):
    halt: debugging.Halt


class RunResumed(Event):
    pass


class EnginePaused(Event):
    """The whole engine began, or ceased, to stand still."""

    paused: bool


class Intervened(Event):
    """The user changed the run's course. For a token, `moment` is that of the event that follows for it."""

    kind: Literal["token", "message", "variable"]
    text: str  # what was done, as a sentence
    moment: int
    token: int | None = None  # the user's token; an inferlet that picks for itself may take another


class BreakpointLogged(Event):
    text: str
    line: int
    module: str = ""  # This is the file of the line, unless the line is in the program itself.


class Taped(Event):
    """More of the run's tape: what the engine gave it, for replay. `data` is private and has `count` entries.

    An event's `moment` is a place on that tape. Once it is `cut`, the tape has reached its limit.
    """

    first: int
    count: int
    data: bytes
    cut: bool = False


class RunEnded(Event):
    """`value` is what `main` returned: a string as it is, anything else as JSON."""

    status: Status
    value: str | None = None
    failure: Failure | None = None
    is_json: bool = False  # the value
    hung_up: bool = False  # It was stopped because the client of its request had closed the connection.
    reason: str = ""  # The server has stopped it, and has given its client this error.
    arrays: list[ArrayData] = []  # The value has their descriptions.


class Output(Event):
    stream: Literal["stdout", "stderr"]
    text: str


class MessageSent(Event):
    text: str


class MessageReceived(Event):
    text: str


class BlobSent(Event):
    data: bytes


class BlobReceived(Event):
    size: int


class Broadcast(Event):
    """`text` is the start of a message of `length` characters, which was offered to `subscribers`."""

    topic: str
    text: str
    length: int
    subscribers: int
    space: str = ""


class MessageDropped(Event):
    """`count` messages will never be read. `topic` is None for texts and blobs from the client."""

    topic: str | None
    count: int
    reason: Literal["no subscriber", "buffer full", "unread"]
    space: str = ""


class MailPosted(Event):
    """A text or a blob from the client joined the run's mailbox."""

    blob: bool


class SubscriptionChanged(Event):
    """It is `awaited` until a message comes, or the run gives up waiting and it is `left`."""

    subscription: int
    topic: str
    action: Literal["opened", "awaited", "left", "taken", "closed"]
    space: str = ""


class StoreChanged(Event):
    """`text` is the start of a value of `length` characters, or None if the key was deleted."""

    key: str
    text: str | None
    length: int
    space: str = ""


class GuestRan(Event):
    """The inferlet's own code, with its host calls, has taken `seconds` since the last such event.

    `unbroken` is how long it has now computed without waiting for anything.
    """

    seconds: float
    unbroken: float


class Plotted(Event):
    """A point of the curve `name`."""

    name: str
    x: float
    y: float
    site: Site | None


class Logged(Event):
    """A row of the run's results. A span is a context's `handle`, and a range of its tokens at that time."""

    row: dict[str, Any]
    spans: list[tuple[int, int, int]]
    site: Site | None
    arrays: list[ArrayData] = []  # The row has their descriptions.


class RunProgress(Event):
    done: int
    total: int | None


class ToolCalled(Event):
    """`arguments` are JSON. `host` tells the launcher that the call is for it."""

    call: int
    host: int
    name: str
    arguments: str
    site: Site | None


class ToolReturned(Event):
    """`value` is JSON. Its `ToolCalled` is its cause."""

    call: int
    value: str
    error: str | None


class ModuleWanted(Event):
    call: int
    host: int
    name: str


class ModuleRead(Event):
    """`file` is relative to the program's folder."""

    name: str
    file: str
    source: str


class SpanOpened(Event):
    """A stretch of work that the inferlet has named. Its `SpanClosed` has this event as its cause."""

    name: str
    site: Site | None


class SpanClosed(Event):
    name: str


class Notice(Event):
    """A warning from the engine about a run."""

    text: str


class Vocabulary(Event):
    """The bytes of tokens that this run has not mentioned before, so that clients need no model."""

    model: str
    ids: list[int]
    pieces: list[bytes]
    special: list[int]


class ContextOpened(Event):
    """A new context. A fork starts with the first `length` tokens of `parent`."""

    context: int
    model: str
    parent: int | None
    length: int
    site: Site | None
    handle: int = 0  # by which a Python guest knows it


class ContextClosed(Event):
    context: int


class TokensAdded(Event):
    context: int
    tokens: list[int]
    origin: Origin
    site: Site | None
    content: tuple[int, int] | None = None  # the range of a message's own text, within a template's tokens
    moment: int | None = None
    given: list[tuple[int, int]] = []  # Each of these tokens is a vector, and has the name of its values.


class TokenChosen(Event):
    """A token joined a context, picked from the logits of input `row` of pass `pass_id`."""

    context: int
    text: str
    choice: Choice
    pass_id: int
    site: Site | None
    row: int = 0
    moment: int | None = None


class DistributionRead(Event):
    """What follows the first `length` tokens, or all. `drawn` came from it without joining the context."""

    context: int
    distribution: Distribution
    pass_id: int
    site: Site | None
    length: int | None = None
    drawn: tuple[int, ...] = ()
    row: int = 0
    moment: int | None = None


class LogitsCombined(Event):
    """The softmax of a `formula` over the `operands`' names, and any draw, which the guest appends itself."""

    formula: str
    distribution: Distribution
    operands: list[Operand]
    choice: Choice | None
    site: Site | None
    moment: int | None = None


class SteeringDefined(Event):
    """For each of the `layers`, `data` has the float32 vector that is added to its output. Passes name it."""

    name: int
    layers: list[int]
    data: bytes


class ValuesDefined(Event):
    """`data` has float32 numbers. The run's patches and given vectors name them."""

    name: int
    data: bytes


class PatchDefined(Event):
    """The run's contexts and passes name this patch."""

    name: int
    patch: Patch


class PatchesChanged(Event):
    """A context gained and lost patches. Its tokens from `start` on are computed again when they are needed."""

    context: int
    start: int
    added: list[int]
    removed: list[int]
    site: Site | None = None
    moment: int | None = None


class VisibilityChanged(Event):
    """Tokens from `start` up to `end` were hidden from, or revealed to, what follows."""

    context: int
    start: int
    end: int
    hidden: bool


class DraftsChecked(Event):
    """A pass verified a tree of drafts. Each has a parent among them, or -1; `accepted` lists indices."""

    context: int
    pass_id: int
    tokens: list[int]
    parents: list[int]
    accepted: list[int]


class Rewound(Event):
    context: int
    count: int
    moment: int | None = None


class PagesChanged(Event):
    """A context kept its first `keep` pages and gained `added`. `used` counts the whole pool."""

    model: str
    context: int
    keep: int
    added: list[int]
    used: int
    moment: int | None = None
    reusable: int | None = None  # A later context can reuse this partly filled page.


class PrefixMissed(Event):
    """A context's tokens depart from the nearest cached prefix at `position`, so the rest is computed."""

    context: int
    position: int
    reason: MissReason


class PrefixesForgotten(Event):
    """These pages are no longer in the prefix cache."""

    model: str
    pages: list[int]


class ContextEvicted(Event):
    """The engine has taken a context's pages for others. It computes the `tokens` again when they are needed."""

    context: int
    tokens: int
    pages: int


class ResourcesChanged(Event):
    """Items changed hands other than through a context. `used` counts the whole pool."""

    model: str
    kind: ResourceKind
    action: Action
    numbers: list[int]
    name: str | None
    used: int
    space: str = ""


class PassSubmitted(Event):
    """`after` is the write id (pass, row) of the KV slot before the first input, which links branches.

    With the fields from `positions` on, it holds all that it takes to run the pass again.
    """

    pass_id: int
    model: str
    queue: int
    tokens: list[int]
    position: int
    after: WriteId | None
    site: Site | None
    cached: int = 0  # the slots before its inputs
    priority: Priority = "normal"
    trial: int = 0  # how many of the last `tokens` are drafts or scored text, which the context does not have
    positions: list[int] | None = None  # None: they count up from `position`
    spans: list[tuple[int, int, int]] | None = None  # the cached slots, as in `pages.spans`
    flips: Flips | None = []  # None: the mask is too intricate to record
    adapter: tuple[int, int] | None = None  # its revision, and the seed
    vectors: list[WriteId] = []  # for each input that is an embedding, the input whose hidden state it is
    # If the inputs are not those of `queue`, this places them as (context, index, count).
    places: list[tuple[int, int, int]] | None = None
    lane: int | None = None  # the queue, for a pass on pages that the guest manages itself
    pages: tuple[int, list[int]] | None = None  # it keeps so many of that queue's last pass's, and adds these
    moment: int | None = None
    steering: int | None = None
    aside: bool = False  # it runs tokens for a prediction or a read, and the context keeps the earlier KV
    tiled: list[tuple[int, int]] = []  # these ranges of inputs take the tiled attention kernel
    reused: bool = False  # its KV comes from the prefix cache, so it is in no batch
    again: int = 0  # how many of its first inputs the context had computed before it was evicted
    reusable: list[int] = []  # the pages that later contexts can reuse from now on
    patches: list[int] = []  # These cover its inputs, or tokens that may follow them.
    given: list[tuple[int, int]] = []  # Each of these inputs is a vector, and has the name of its values.
    reads: list[Point] = []  # It runs so that these points can be read.


class CommandQueued(Event):
    """A command other than a pass. A copy has its source and target cell, and the number of slots."""

    model: str
    queue: int
    name: str
    priority: Priority
    copy: tuple[int, int, int] | None = None
    moves: list[tuple[int, int, int]] = []  # the copies of a compaction, in order


class CommandEnded(Event):
    """The command that is its `cause` has run, or has been dropped."""


class PriorityChanged(Event):
    """By a client. It holds for the queue's waiting commands too."""

    queue: int
    priority: Priority


class BatchStarted(Event):
    """`passes` is as in `BatchRan`, and `commands` has the numbers of `CommandQueued` events."""

    model: str
    passes: list[tuple[int, int]]
    commands: list[int]


class BatchRan(Event):
    """`passes` holds (pass, number of its tokens in this batch)."""

    batch: int
    model: str
    passes: list[tuple[int, int]]
    seconds: float
    replayed: int = 0  # So many earlier tokens ran again, to rebuild a hybrid model's recurrent states.


class StatesChanged(Event):
    """A hybrid model now keeps these recurrent states. Each is listed as the page that its last token went to."""

    model: str
    pages: list[int]
