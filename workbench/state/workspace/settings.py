"""Stores the window's settings and unsaved text between starts. docs/window.md gives the format."""

import itertools
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from filelock import BaseFileLock, FileLock, Timeout
from msgspec import Meta, Struct, field

from engine.protocol.home import config_dir, replacing
from engine.protocol.values import MAX_GPU_LAYERS, MAX_KV_TOKENS, MAX_THREADS, KvType, LoraFile
from workbench.figures.page import Format, Page
from workbench.remote.addresses import Target
from workbench.state.workspace.breakpoints import Rule, Spot
from workbench.state.workspace.launch_form import LaunchForm
from workbench.state.workspace.samplers import Chosen

FORMAT_VERSION = 1
_KEPT_FORMS = 200

ThemeName = Literal["system", "light", "dark"]
Role = Literal["system", "user", "assistant"]


def new_tab_id() -> str:
    return secrets.token_hex(8)


class SavedTab(Struct):
    """A tab shows a file, an example or neither. `text` is there only while it is unsaved."""

    path: str | None = None
    example: str | None = None
    text: str | None = None
    digest: str = ""  # This is the digest of the file that the edits began from.
    breakpoints: list[Spot] = []
    launch_form: LaunchForm | None = None  # Only an untitled tab keeps its form here.
    id: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")] = field(default_factory=new_tab_id)
    number: int = 1  # It tells untitled tabs apart.


class Play(Struct):
    """What the Playground of the first release held. The Text panel and the chats take it over."""

    chat: bool = False
    text: str = "The capital of France is"
    turns: list[tuple[Role, str]] = field(default_factory=lambda: [("user", "Why is the sky blue?")])
    max_tokens: int = 48
    temperature: float = 0.8
    top_p: float = 0.95
    seed: int = 0  # With 0, each run gets a new seed.

    @property
    def samplers(self) -> Chosen:
        """The settings that the user had changed."""
        names, usual = ("max_tokens", "temperature", "top_p", "seed"), Play()
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(usual, name)}


class SavedText(Struct):
    """What the Text panel holds."""

    text: str
    samplers: Chosen = {}
    cut_off: bool = False


class ModelSettings(Struct, frozen=True, omit_defaults=True):
    """How one model is loaded. None leaves the engine's default."""

    kv_tokens: Annotated[int, Meta(ge=1, le=MAX_KV_TOKENS)] | None = None
    kv_type: KvType | None = None
    threads: Annotated[int, Meta(ge=1, le=MAX_THREADS)] | None = None
    gpu_layers: Annotated[int, Meta(ge=0, le=MAX_GPU_LAYERS)] | None = None
    chat_template: str | None = None
    loras: tuple[LoraFile, ...] | None = None


class SavedServer(Struct, omit_defaults=True):
    """A server that the window has connected to. Its token is never saved."""

    url: str
    user: str | None = None
    key: str | None = None
    authority: str | None = None

    @classmethod
    def of(cls, target: Target) -> "SavedServer":
        paths = target.key, target.authority
        key, authority = (str(path.expanduser().absolute()) if path else None for path in paths)
        return cls(target.url, target.user, key, authority)


class Settings(Struct):
    version: int = FORMAT_VERSION
    theme: ThemeName = "system"
    editor_zoom: int = 0  # The points that are added to the size of the editor font.
    geometry: bytes = b""
    colour_by: str = "Probability"  # Tokens are coloured by this measure.
    layout: str = "Write"
    docks: dict[str, bytes] = {}  # The key is a layout's name.
    # For a layout, these are the panels that the user has closed there. A click does not open them again.
    closed_panels: dict[str, set[str]] = {}
    models: list[str] = []  # The most recently used model comes first.
    model_settings: dict[str, ModelSettings] = {}  # The keys come from `model_key`.
    files: list[str] = []
    # These groups are expanded in the Inferlets panel.
    open_groups: list[str] = field(default_factory=lambda: ["My files", "Basics"])
    tabs: list[SavedTab] = []
    current_tab: int = 0
    launch_forms: dict[str, LaunchForm] = {}  # The key is a file's path or an example's name.
    recording_budget: int = 1024  # It is in megabytes. With 0, nothing is recorded.
    playground: Play = field(default_factory=Play)
    text: SavedText | None = None  # Without it, the Text panel starts from `playground`.
    chat: str = ""  # This is the id of the chat that is open.
    chat_colours: bool = False
    model_breakpoints: list[Rule] = []
    break_on_exceptions: bool = True
    watches: list[str] = []
    importers: dict[str, str] = {}  # A module's path has that of the program that last imported it.
    figure_page: Page = Page()  # The last figure was saved with this page and format.
    figure_format: Format = "pdf"
    servers: list[SavedServer] = []  # The most recently used server comes first.


def _read(path: Path) -> tuple[Settings, str | None]:
    """Returns the settings, and a note for the user if the file was unusable. Such a file is renamed."""
    try:
        settings = msgspec.json.decode(path.read_bytes(), type=Settings)
        if settings.version == FORMAT_VERSION:
            return settings, None
        problem = f"are in format {settings.version}, which this release does not know"
    except (FileNotFoundError, NotADirectoryError):
        return Settings(), None
    except (OSError, ValueError) as error:
        problem = f"could not be read ({error})"
    try:
        path = path.rename(path.with_name(f"window-{time.strftime('%Y%m%d-%H%M%S')}.json"))
    except OSError as error:
        problem += f" and could not be moved aside ({error.strerror})"
    return Settings(), f"Your settings {problem}, so the window starts afresh. The file is {path}."


def encode_settings(settings: Settings) -> bytes:
    return msgspec.json.format(msgspec.json.encode(settings))


class SettingsStore:
    """Each open window has a file to itself, so that none overwrites another's unsaved text.

    The first has `window.json`, and others `window.2.json` and so on. A window that starts takes over the
    unsaved text and the launch forms of those that have closed.
    """

    def __init__(self) -> None:
        self._main = self._path = config_dir() / "window.json"
        self._locks: dict[Path, BaseFileLock] = {}
        self._marks: set[Path] = set()

    def load(self) -> tuple[Settings, str | None]:
        with suppress(OSError):  # Saving will fail too, and will report the error.
            self._main.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            numbers = itertools.count(2)
            while not self._claim(self._path):
                self._path = self._main.with_suffix(f".{next(numbers)}.json")
            for path in self._main.parent.glob("window.*.json"):
                self._claim(path)
        settings, note = _read(self._main)
        if self._path != self._main:
            settings.tabs, settings.current_tab = [], 0  # The first window is showing those tabs.
        forms = list(settings.launch_forms.items())
        for path in sorted({self._path, *self._locks} - {self._main}):  # `write` will replace all of these.
            other = _read(path)[0]
            settings.tabs += [tab for tab in other.tabs if tab.text is not None]
            forms += other.launch_forms.items()
        newest = dict(sorted(forms, key=lambda each: each[1].changed))
        used = sorted((each for each in newest.items() if each[1].changed), key=lambda each: each[1].changed)
        settings.launch_forms = dict(used[-_KEPT_FORMS:])
        with suppress(OSError):
            for tab in settings.tabs:
                if (mark := self._mark(tab.id)).exists():
                    tab.text = None
                    self._marks.add(mark)
        return settings, note

    def drop_text(self, tab_id: str) -> None:
        """Marks a tab's stored text as obsolete. The mark is an empty file, which fits on a full disk."""
        with suppress(OSError):
            self._mark(tab_id).touch()
            self._marks.add(self._mark(tab_id))

    def write(self, data: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(self._path) as draft:
            draft.touch(mode=0o600)  # The file holds unsaved text, and the Text panel's.
            draft.write_bytes(data)
        for path in self._locks.keys() - {self._path}:  # This window's file now holds their text.
            path.unlink(missing_ok=True)
            self._locks.pop(path).release()
        for mark in list(self._marks):
            mark.unlink(missing_ok=True)
            self._marks.remove(mark)

    def close(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()

    def _mark(self, tab_id: str) -> Path:
        return self._main.with_name(f"tab-{tab_id}.obsolete")

    def _claim(self, path: Path) -> bool:
        if path not in self._locks:
            lock = FileLock(path.with_suffix(".lock"), thread_local=False)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                return False
            self._locks[path] = lock
        return True
