"""What a client can ask of the engine, and the replies. Private: both sides ship together."""

from typing import Generic, TypeVar

from msgspec import Struct

from engine.protocol.examination import Attention, Divergence, Recipe, WholeVocabulary
from engine.protocol.values import (
    Choice,
    ComponentInfo,
    Failure,
    ModelInfo,
    ModelOptions,
    Priority,
    Program,
    ResourceKind,
    Signature,
    StoredModel,
)

Result = TypeVar("Result")


class Command(Struct, Generic[Result], tag=True):
    """The type argument is the type of the reply."""


class Subscribe(Command[None]):
    """Send events from number `first` on."""

    first: int = 1


class Cancel(Command[None]):
    """Abandon an earlier request, which then fails as cancelled."""

    request: int


class ListModels(Command[list[StoredModel]]):
    pass


class LoadModel(Command[ModelInfo]):
    """Load a GGUF file, a Hugging Face folder or `owner/repo[:QUANT]`.

    With `replace`, the other models are unloaded once this one has proved to work.
    """

    source: str
    options: ModelOptions = ModelOptions()
    alias: str | None = None
    replace: bool = False


class Description(Struct):
    signature: Signature | None = None
    failure: Failure | None = None
    component: ComponentInfo | None = None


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


class Stop(Command[None]):
    run: int


class SendMessage(Command[bool]):
    """Replies False, and sends nothing, while the run's mailbox is full."""

    run: int
    text: str


class SendBlob(Command[bool]):
    """Like `SendMessage`."""

    run: int
    data: bytes


class CloseInput(Command[None]):
    """No more messages, or no more blobs, will come. `receive()` raises EOFError once the mailbox is empty."""

    run: int
    blobs: bool = False


class SetPriority(Command[None]):
    """For a queue or a context, until its run sets another."""

    run: int
    queue: int
    priority: Priority


class Publish(Command[None]):
    topic: str
    text: str


class ReleaseExport(Command[None]):
    model: str
    kind: ResourceKind
    name: str


class ReadStore(Command[str | None]):
    key: str


class WriteStore(Command[None]):
    key: str
    value: str | None  # None deletes it


class ReadVocabulary(Command[WholeVocabulary]):
    model: str


class ReadAdapter(Command[bytes]):
    """A checkpoint that gives the passes of an adapter's revision."""

    model: str
    revision: int


class ReadLogits(Command[bytes]):
    """What follows one input of the recipe, as float32."""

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
    """Like `Score`, under a second model too. That one is loaded for the purpose, and no run can use it."""

    recipe: Recipe
    targets: list[tuple[int, int]]
    source: str
