"""Plain values that commands, replies and events share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from engine.protocol.features import Feature

STARTER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STARTER_DOWNLOAD_MB = 724
CONVERTED = "Pie Workbench"  # the place of the repositories that we have converted
MAX_KV_TOKENS = 1 << 24
BASE_KV_TOKENS = 16_384  # A default pool is smaller than this only on a GPU that has no room for it.
MAX_MESSAGE = 4 << 20  # characters
MAX_BLOB = 256 << 20
MAX_VALUE = 32 << 20  # A run's value, or a message that it sends, can have so many characters.
MAX_UNREAD = 16 << 20  # A run waits while its owner has more bytes than this to read.
GREEDY_BELOW = 1e-5  # a temperature
MAX_FILES = 64 << 20  # One launch hands so many bytes to its guest.
MAX_THREADS = 512
MAX_GPU_LAYERS = 9999
MAX_SEED = 2**63 - 1
BUFFERED = 64  # the messages that a subscription holds
RECORDED = 32  # how many of the likeliest tokens an event keeps

KvType = Literal["f16", "f32", "q8_0"]
KV_VALUE_BYTES: dict[KvType, float] = {"f32": 4.0, "f16": 2.0, "q8_0": 34 / 32}
Mends = dict[str, bool | float | str]  # A model is loaded with these values in place of its file's metadata.
Priority = Literal["low", "normal", "high"]
ResourceKind = Literal["pages", "embeddings", "adapters", "embeds"]  # embeds belong to Pie 0.1.1
Stage = Literal[
    "penalty", "dry", "mask", "grammar", "greedy", "top-n-sigma", "top-k", "top-p", "min-p", "typical-p", "xtc"
]  # fmt: skip
WriteId = tuple[int, int]  # the pass that computed an input, and its row
# From an input on, the rising edges of the ranges of slots in which its mask is the opposite of a causal one.
Flips = list[tuple[int, list[int]]]
World = Literal["0.2", "0.1.1"]  # the generations of Pie's interface


def spelled_size(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


class LoraFile(Struct, frozen=True):
    """A PEFT folder or a GGUF file, and the name by which inferlets pick it."""

    name: str
    path: str

    @classmethod
    def at(cls, path: str) -> "LoraFile":
        """Named after its file or folder."""
        place = Path(path).expanduser().absolute()
        place = place.parent if place.name in ("adapter_config.json", "adapter_model.safetensors") else place
        return cls(place.stem if place.suffix.lower() == ".gguf" else place.name, str(place))


class ModelOptions(Struct, frozen=True):
    kv_tokens: int | None = None  # None: by the trained context and the free memory
    kv_type: KvType = "f16"
    threads: int | None = None  # None: one per physical core
    gpu_layers: int | None = None  # None: as many as fit
    chat_template: str | None = None  # None: the file's own
    loras: tuple[LoraFile, ...] = ()
    workers: tuple[str, ...] = ()  # HOST:PORT of the RPC workers that take the place of local GPUs
    relays: tuple[str, ...] = ()  # if given, where to connect in place of each worker


class Offer(Struct, frozen=True):
    """Options with which a model that was refused should fit. `label` is as in "20 GPU layers"."""

    label: str
    flag: str
    options: ModelOptions


class ModelInfo(Struct, frozen=True):
    name: str
    source: str
    description: str
    device: str
    threads: int
    # Clients allocate memory by these two, and they may come from a damaged recording.
    pages: Annotated[int, Meta(ge=0, le=MAX_KV_TOKENS)]
    page_size: Annotated[int, Meta(ge=1, le=1024)]
    trained_context: int
    digest: str = ""  # of its size and of samples from all over its file
    warning: str | None = None  # what was asked for and could not be given
    loras: tuple[tuple[str, int], ...] = ()  # each one's name, and the revision by which passes refer to it
    exact: bool = False  # its logits do not depend on how passes are batched
    options: ModelOptions = ModelOptions()  # as they were asked for, but without workers
    lacks: tuple[Feature, ...] = ()  # what it cannot do
    states: Annotated[int, Meta(ge=0, le=256)] = 0  # A hybrid model has slots for so many recurrent states.
    state_bytes: int = 0  # Each has this size.
    recommended: dict[str, int | float] = {}  # Its makers recommend these arguments of `generate`.


class Sender(Struct, frozen=True):
    """On whose behalf a server asks the engine."""

    user: str
    connection: int
    account: str  # The user's runs belong to this. Without a login, `user` is only a label.
    space: str
    admin: bool


class Status(Struct, frozen=True):
    runs: list[int]  # the live ones
    spaces: set[str]  # Clients have used these, and they have not been cleared since.
    pools: dict[str, dict[ResourceKind, tuple[int, int]]]  # by model: used, capacity


class ModelFacts(Struct, frozen=True):
    """What a model's header says, and the bytes that it should take when its pool is full."""

    name: str
    architecture: str
    layers: int
    quantization: str | None
    trained_context: int | None
    chat_template: str | None
    size: int  # of its files
    pool: int
    working: int
    libraries: int  # 0 once any model has been loaded
    vocabulary: int  # how many tokens
    pool_tokens: int  # `pool` is the size of this many
    lacks: tuple[Feature, ...] = ()  # The header shows that the model cannot do these.
    states: int = 0  # A hybrid model gets slots for so many recurrent states.
    state_bytes: int = 0  # Each has this size.

    @property
    def state_memory(self) -> int:
        """The size of all recurrent states. There is one more than there are slots, and it stays zero."""
        return (self.states + 1) * self.state_bytes

    @property
    def memory(self) -> int:
        return self.size + self.pool + self.state_memory + self.working + self.libraries


class Prompt(Struct, frozen=True):
    text: str
    tokens: int


class StoredModel(Struct, frozen=True):
    """A model on this machine. `source` loads it without a network, unless it has a `problem`."""

    source: str
    size: int
    name: str
    place: str  # a tool's name, or a folder that the user added
    problem: str | None = None  # goes on from "it is"
    unconverted: bool = False
    aliases: tuple[str, ...] = ()  # These other sources stand for the same file.


class ModelFolder(Struct, frozen=True):
    """A folder in which models are looked for."""

    path: str
    tool: str | None  # None: the user added it
    problem: str | None = None


class Removal(Struct, frozen=True):
    freed: int | None  # in bytes; None if nothing was deleted
    left: str | None  # where files of the model remain that are not ours


class Check(Struct, frozen=True):
    """A fact about the installation. One with a `fix` is a problem."""

    topic: str
    text: str
    fix: str | None = None


class Program(Struct, frozen=True):
    """Python source, or a component. One that the engine has compiled can be named by its `digest` alone."""

    name: str
    source: bytes
    digest: str | None = None


class InputFile(Struct, frozen=True):
    argument: str  # the word of the arguments that stands for it
    name: str
    data: bytes
    digest: str = (
        ""  # An array file has no `data`. It has been uploaded, with this BLAKE3 hash and this size.
    )
    size: int = 0


class FileInfo(Struct, frozen=True):
    """`digest` is the BLAKE3 hash of its bytes."""

    argument: str
    size: int
    digest: str
    uploaded: bool = False  # It is an array file, which is not on the run's tape.


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON Schema


class Supplies(Struct, frozen=True):
    """What the launcher gives a Python run. The launcher recognises the run's requests by `host`."""

    host: int = 0
    files: list[InputFile] = []
    modules: list[str] = []  # the top-level names that it may ask for
    tools: list[Tool] = []


class ComponentInfo(Struct, frozen=True):
    """A component built against Pie's WIT. `digest` is the BLAKE3 hash of its bytes."""

    world: World
    digest: str
    imports: list[str]


class Site(Struct, frozen=True, gc=False):
    """A line of an inferlet."""

    file: str
    line: Annotated[int, Meta(ge=0, lt=2**32)]


class Refusal(Struct, frozen=True):
    """A chat program's request is at fault, and not the program."""

    message: str
    field: str | None = None  # This is the chat contract's name, such as `messages` or `temperature`.
    too_long: bool = False
    prompt_tokens: int = 0  # A prompt that is too long has at least so many tokens.
    context_length: int = 0  # The prompt and its answer can have so many.


class Failure(Struct, frozen=True):
    """Why a run failed. `site` is the innermost line of the user's own code."""

    kind: Literal["arguments", "syntax", "exception", "limit", "trap", "model"]
    message: str
    traceback: str = ""
    site: Site | None = None
    refusal: Refusal | None = None
    module_site: Site | None = None  # This is set if the fault is further in, in a module beside the program.


class HttpRequest(Struct, frozen=True):
    """The request to a server's endpoint that a run answers. A request for several answers has a run for each."""

    id: str  # The response has this id.
    route: str
    client: str  # This is the `User-Agent` header.
    body: str = ""  # Only the run of the first answer has the body.
    index: int = 0
    count: int = 1


class Parameter(Struct, frozen=True):
    """One parameter of an inferlet's `main`."""

    name: str
    kind: Literal["str", "int", "float", "bool", "file", "json", "array"]
    choices: list[Any] | None = None
    many: bool = False
    nullable: bool = False
    required: bool = False
    default: Any = None
    default_code: str | None = None  # set when the default is an expression, known only at run time
    shape: str = ""  # A `json` parameter has this type, as in "list[dict]".

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


class Signature(Struct, frozen=True):
    doc: str = ""
    parameters: list[Parameter] = []


class Dry(Struct, frozen=True, gc=False):
    """A token that extends a repeat of n tokens loses `multiplier * base ** (n - allowed_length)`."""

    multiplier: Annotated[float, Meta(gt=0)]
    base: Annotated[float, Meta(ge=1)] = 1.75
    allowed_length: Annotated[int, Meta(ge=1, lt=2**32)] = 2  # A shorter repeat costs nothing.


class Xtc(Struct, frozen=True, gc=False):
    """With this `probability`, a draw drops the tokens that reach `threshold`, but for the least likely one."""

    probability: Annotated[float, Meta(gt=0, le=1)]
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.1


class Sampler(Struct, frozen=True, gc=False):
    """The settings of a draw. The defaults switch each off. Temperature 0 is greedy.

    The order is: bias, penalties, DRY, the constraint, top-n-sigma, the first five fields, and XTC.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biased: int = 0  # how many tokens have a bias
    constraint: str | None = None  # "mask", "regex", "json_schema", "grammar" or "choices"
    dry: Dry | None = None
    top_n_sigma: float = 0.0
    xtc: Xtc | None = None


class Distribution(Struct, frozen=True, gc=False):
    """The likeliest tokens under the model's own softmax, not renormalised. Entropy is in nats."""

    ids: list[int]
    probs: list[float]
    entropy: float
    log_total: float | None = None  # a token's logit is this plus the logarithm of its probability

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.probs):
            raise ValueError("a distribution needs a probability for each token")


class Operand(Struct, frozen=True, gc=False):
    """Logits that went into a formula: what follows the first `length` tokens of a context.

    With a `layer`, they come from that layer's hidden state there; without a context, from some other vector.
    """

    name: str
    model: str
    context: int | None
    length: int
    layer: int | None
    distribution: Distribution
    probs: list[float]  # that it gives the likeliest tokens of the result


class Shaped(Struct, frozen=True, gc=False):
    """The likeliest tokens after bias, penalties and the constraint, with their `probs` at that point."""

    ids: list[int]
    probs: list[float]
    logprobs: list[float]  # the model's own
    sampler_probs: list[float]
    allowed: int | None  # how many tokens the constraint left

    def __post_init__(self) -> None:
        if not len(self.ids) == len(self.probs) == len(self.logprobs) == len(self.sampler_probs):
            raise ValueError("a shaped distribution needs each value for each token")


class Choice(Struct, frozen=True, gc=False):
    """A token picked from a distribution. `logprob` and `rank` (from 1) are the model's own."""

    token: int
    logprob: float
    rank: int
    distribution: Distribution
    sampler: Sampler | None = None  # None: the token was given, not drawn
    sampler_prob: float | None = None
    sampler_probs: list[float] = []  # for `distribution.ids`; 0 where a filter removed the token
    masked: tuple[int, ...] = ()  # those of `distribution.ids` that the constraint forbade
    removed: dict[Stage, list[int]] = {}  # the recorded tokens that could not be drawn, by what removed them
    shaped: Shaped | None = None

    @property
    def ids(self) -> list[int]:
        """Every token that it names."""
        return [self.token, *self.distribution.ids, *(self.shaped.ids if self.shaped else ())]


def check_text(text: str, what: str = "text", limit: int = MAX_MESSAGE) -> None:
    if len(text) > limit:
        raise ValueError(f"the {what} has {len(text):,} characters; the limit is {limit:,}")
