"""Questions about a place in the source, and their answers. Each travels as a line of JSON."""

from typing import Literal

from msgspec import Struct


class Question(Struct, frozen=True):
    """`offset` counts characters. `name` is the completion whose "details" are wanted."""

    about: Literal["names", "details", "call", "hover"]
    source: str
    offset: int
    name: str = ""


class Name(Struct, frozen=True):
    """`kind` is jedi's: "function", "class", "module", "keyword" and so on."""

    text: str
    kind: str


class SignatureHelp(Struct, frozen=True):
    """`marked` is the start and end, within `signature`, of the parameter that is being typed."""

    signature: str
    doc: str
    marked: tuple[int, int] = (0, 0)


class Answer(Struct, frozen=True):
    names: list[Name] = []
    help: SignatureHelp | None = None
