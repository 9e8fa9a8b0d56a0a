"""What a client can ask of the engine, and the replies. Private: both sides ship together."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from engine.protocol.debugging import (
    Breakpoints,
    Executed,
    FrameId,
    HostCall,
    LineBreakpoint,
    ModelBreakpoint,
    Moment,
    Scopes,
    Step,
    TapedRun,
    TaskStack,
    Variable,
    Visit,
)
from engine.protocol.examination import Attention, Divergence, Recipe, WholeVocabulary
from engine.protocol.hub_values import HubListing, HubRepository
from engine.protocol.values import (
    Check,
    Choice,
    ComponentInfo,
    Failure,
    HttpRequest,
    ModelFacts,
    ModelFolder,
    ModelInfo,
    ModelOptions,
    Priority,
    Program,
    Prompt,
    Removal,
    ResourceKind,
    Signature,
    Status,
    StoredModel,
    Supplies,
)

Result = TypeVar("Result")


class Command(Struct, Generic[Result], tag=True):
    """The type argument is the type of the reply."""


class Cancel(Command[None]):
    """Abandon an earlier request, which then fails as cancelled."""

    request: int


class ListModels(Command[list[StoredModel]]):
    pass


class SearchHub(Command[list[HubRepository]]):
    """Search Hugging Face for language models. A repository's name or address finds only that one."""

    text: str


class ListRepository(Command[HubListing]):
    """List the models of a repository on Hugging Face, and judge each by its header."""

    source: str


class PullModel(Command[str]):
    """Download and convert a model without loading it, and reply with the path of its GGUF file."""

    source: str


class RemoveModel(Command[Removal]):
    """Delete what we downloaded and converted for a model. Fails if that is nothing."""

    source: str


class ListFolders(Command[list[ModelFolder]]):
    pass


class SetFolder(Command[str]):
    """Add a folder to those that `ListModels` searches, or drop it. Replies with its absolute path."""

    path: str
    searched: bool


class Diagnose(Command[list[Check]]):
    """Check the versions, the backend, the devices, the kernels and the folders."""


class WriteMiniature(Command[str]):
    """Write the built-in model with random quantized weights, and reply with its path."""


class ReadStatus(Command[Status]):
    pass


class TouchWorkers(Command[None]):
    """Exchange a message with each RPC worker, between two batches."""


class GiveUpWorkers(Command[None]):
    """The model behind these relays has lost a worker. Its runs fail, and so do later ones that compute with it.

    It stays listed, so that no other model becomes the default. A load of the same name takes its place.
    """

    relays: tuple[str, ...]
    reason: str


class InspectModel(Command[ModelFacts]):
    """Reads only the header. Fails for a model that has yet to be downloaded or converted."""

    source: str
    options: ModelOptions = ModelOptions()


class LoadModel(Command[ModelInfo]):
    """Load a GGUF file, a Hugging Face folder or `owner/repo[:QUANT]`.

    With `replace`, the other models are unloaded once this one has proved to work. With `again`, only
    the one of the same name is. They go first only if a device has no room for both.
    """

    source: str
    options: ModelOptions = ModelOptions()
    alias: str | None = None
    replace: bool = False
    again: bool = False


class UnloadModel(Command[None]):
    """The runs that use it fail."""

    model: str


class RenderChat(Command[Prompt]):
    """Replies with what a context would hold when the answer to these roles and texts begins."""

    model: str
    turns: list[tuple[str, str]]
    chat_template: str | None = None  # None: the file's own


class Tokenize(Command[list[int]]):
    """The spelling of a special token becomes that token. `add_special` adds the BOS, if the model wants one."""

    model: str
    text: str
    add_special: bool = True
    verbatim: bool = False  # The tokens have exactly the text's bytes, so there is no BOS and no added space.


class Detokenize(Command[str]):
    model: str
    tokens: list[int]


class TokenizerInfo(Struct, frozen=True):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None


class ReadTokenizer(Command[TokenizerInfo]):
    model: str


class Description(Struct):
    signature: Signature | None = None
    failure: Failure | None = None
    component: ComponentInfo | None = None
    files: list[str] = []  # the words of the arguments that stand for files


class Describe(Command[Description]):
    """Read a program's signature without running it, and check `arguments` against it if given.

    A component has no signature, but this compiles it.
    """

    program: Program
    arguments: list[str] | None = None


class Launch(Command[int]):
    """Start a run and reply with its number."""

    program: Program
    arguments: list[str] = []
    seed: int | None = None
    debug: Breakpoints | None = None  # runs that it launches inherit them
    step: Step = "continue"  # with `debug`: how far it goes at first
    supplies: Supplies = Supplies()
    id: int = 0  # The client picks this, and `RunStarted.launch` repeats it.
    child_input: bool = True  # If this is false, the input of the runs under it is closed from their start.
    request: HttpRequest | None = None


class UploadFile(Command[int]):
    """Send a part of an array file, and reply with how many of its bytes the engine has. A launch names its digest."""

    name: str
    digest: str
    size: int
    offset: int = 0
    data: bytes = b""


class HoldRun(Command[None]):
    """A server stops a run and those under it while their owner is behind with reading their results."""

    run: int
    held: bool


class Stop(Command[None]):
    """End a run, or a visit."""

    run: int
    hung_up: bool = False  # The client of the run's request has closed the connection.
    reason: str = ""  # The client of the run's request has got this error.


class ReportRefusal(Command[None]):
    """A server tells the windows of a request that its endpoint has answered with an error."""

    route: str
    client: str
    status: int
    message: str


class DebugRequests(Command[None]):
    """A window has a server launch new requests with these breakpoints, or with None cease to.

    `lines` has the breakpoints of each program or module, by the `source_digest` of its text. No engine gets this.
    """

    breakpoints: Breakpoints | None
    lines: dict[str, list[LineBreakpoint]] = {}


class SendMessage(Command[None]):
    """The reply waits until the run's mailbox has room. Messages arrive in the order of their commands."""

    run: int
    text: str


class SendBlob(Command[None]):
    """Like `SendMessage`."""

    run: int
    data: bytes


class CloseInput(Command[None]):
    """No more messages (or blobs) will come. `receive()` raises EOFError once the mailbox is empty."""

    run: int
    blobs: bool = False


class AnswerTool(Command[None]):
    run: int
    call: int
    value: str = "null"  # JSON
    error: str | None = None


class AnswerModule(Command[None]):
    run: int
    call: int
    file: str | None = None  # None: there is no such module
    source: str = ""
    error: str | None = None


class SetPriority(Command[None]):
    """For a queue or a context, until its run sets another."""

    run: int
    queue: int
    priority: Priority


class ClearSpace(Command[None]):
    """Ends a removed user's runs, releases all the exports that they made, and deletes their private keys."""

    space: str


class ForgetPrefixes(Command[None]):
    """Empties the sender's part of every model's prefix cache."""


class Publish(Command[None]):
    """Here and in the next three commands, the `space` None is the sender's own."""

    topic: str
    text: str
    space: str | None = None


class ReleaseExport(Command[None]):
    model: str
    kind: ResourceKind
    name: str
    space: str | None = None


class ReadStore(Command[str | None]):
    key: str
    space: str | None = None


class WriteStore(Command[None]):
    key: str
    value: str | None  # None deletes it
    space: str | None = None


class ReadVocabulary(Command[WholeVocabulary]):
    model: str


class ReadAdapter(Command[bytes]):
    """A checkpoint that gives the passes of an adapter's revision."""

    model: str
    revision: int


class ReadLogits(Command[bytes]):
    """Replies with the logits that follow one input of the recipe, as float32."""

    recipe: Recipe
    input: int


class ReadAttention(Command[Attention]):
    recipe: Recipe
    input: int


class ReadLens(Command[list[Choice]]):
    """What each layer would predict after one input, and its opinion of `token`."""

    recipe: Recipe
    input: int
    token: int


class Score(Command[list[Choice]]):
    """The model's opinion of each target: an input, and a token that follows it."""

    recipe: Recipe
    targets: list[tuple[int, int]]


class Contrast(Command[list[Divergence]]):
    """Like `Score`, but also under a second model. That model is loaded for this alone; no run can use it."""

    recipe: Recipe
    targets: list[tuple[int, int]]
    source: str


class CheckBreakpoint(Command[None]):
    """Fails with the reason if the breakpoint is broken. A run ignores a broken one, with a notice."""

    breakpoint: ModelBreakpoint


class ListHostCalls(Command[list[str]]):
    """The names that a `call` breakpoint can have."""

    component: bool


class SetBreakpoints(Command[None]):
    """Sets the breakpoints of a visit, or of a run and those under it. Any run can then be debugged."""

    run: int
    breakpoints: Breakpoints


class Pause(Command[None]):
    """Pauses any run. A `RunPaused` event follows."""

    run: int


class Resume(Command[Visit | None]):
    """Let a paused run go on. A visit replies once it stands still again, and a run at once.

    If `force`, `message` or `drop` cannot be done, it fails and the run stays paused.
    """

    run: int
    step: Step = "continue"
    frame: FrameId | None = None  # that line steps follow; by default the halt's innermost
    to_line: int | None = None  # also stop there
    force: int | None = None  # a token in place of the halt's candidate
    message: str | None = None  # a text in place of its message
    drop: bool = False  # no message at all
    to_module: str = ""  # `to_line` is in this module.


class ReadTasks(Command[list[TaskStack]]):
    run: int


class ReadScopes(Command[Scopes]):
    run: int
    frame: FrameId


class ReadChildren(Command[list[Variable]]):
    """Replies with at most `MAX_CHILDREN` children of a variable, from `start` on."""

    run: int
    reference: int
    start: int = 0


class Evaluate(Command[Variable]):
    """For watches and hovering: an expression that can ask the engine to change nothing.

    Without a frame, it sees the program's globals.
    """

    run: int
    frame: FrameId | None
    expression: str


class Execute(Command[Executed]):
    """For the console: an expression or statements. `TARGET = EXPRESSION` changes a variable.

    Earlier references are void afterwards.
    """

    run: int
    frame: FrameId | None
    source: str


class ReadCalls(Command[list[HostCall]]):
    """Replies with the latest `KEPT_CALLS` host calls of a debugged run or a visit, from entry `first` on."""

    run: int
    first: int = 0


class Revisit(Command[Visit]):
    """Replay a run up to a moment, or to its end, with no model and no effect.

    With `back`, it goes one such step less far. The engine keeps only a few visits; `Stop` ends one.
    """

    record: TapedRun
    moment: Moment | None = None
    back: Literal["line", "token"] | None = None
    breakpoints: Breakpoints = Breakpoints()


class StartWhatIf(Command[int]):
    """Start a run that repeats another up to a moment, and reply with its number once it is paused there.

    At a token's moment, that token is the halt's candidate. Cancelling stops the run.
    """

    record: TapedRun
    moment: Moment
    breakpoints: Breakpoints = Breakpoints()
    supplies: Supplies = Supplies()  # Only its array files count, since the others are on the tape.


class PauseEngine(Command[None]):
    paused: bool = True


class StepEngine(Command[None]):
    """Let one batch run, and pause the engine again."""
