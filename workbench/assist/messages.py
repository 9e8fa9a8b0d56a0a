"""Questions about a place in the source, and their answers. Each travels as a line of JSON."""

from typing import Literal

from msgspec import Struct

About = Literal["names", "details", "call", "hover", "definition", "sdk name", "problems"]


class Question(Struct, frozen=True):
    """`offset` counts characters. `name` is the completion whose "details" are wanted.

    `path` is the source's file, if it has one. `unsaved` maps the paths of other files to their edited text.
    """

    about: About
    source: str
    offset: int = 0
    name: str = ""
    path: str = ""
    unsaved: dict[str, str] = {}


class Name(Struct, frozen=True):
    """`kind` is jedi's: "function", "class", "module", "keyword" and so on."""

    text: str
    kind: str


class SignatureHelp(Struct, frozen=True):
    """`marked` is the start and end, within `signature`, of the parameter that is being typed."""

    signature: str
    doc: str
    marked: tuple[int, int] = (0, 0)


class Place(Struct, frozen=True):
    """`path` is empty for the source that was asked about. Lines count from 1, and columns from 0."""

    path: str
    line: int
    column: int
    library: bool = False  # The file belongs to the SDK or the standard library.


class Problem(Struct, frozen=True, order=True):
    """`start` and `end` count the characters of the source."""

    start: int
    end: int
    message: str


class Answer(Struct, frozen=True):
    names: list[Name] = []
    help: SignatureHelp | None = None
    place: Place | None = None
    sdk_name: str | None = None
    problems: list[Problem] | None = None  # None means that the source was not checked.
