"""Finds the manual's files, and splits each page into sections."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import assets

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

# A wheel has its copy of the files among the assets. In a checkout, they are the project's own files.
CODE_ROOT = Path(assets.__file__).parents[1]
_PACKED = CODE_ROOT / "assets" / "manual"
ROOT = _PACKED if _PACKED.is_dir() else CODE_ROOT
OVERVIEW = "README.md"


class Place(NamedTuple):
    page: str  # This is the file's path below `ROOT`, such as "docs/sdk.md".
    anchor: str = ""  # It is a heading's slug, or the result of `line_anchor`.


class Section(NamedTuple):
    place: Place
    level: int
    title: str
    tokens: list[Token]  # They begin with the heading, and end before the next heading of any level.

    @property
    def text(self) -> str:
        blocks = (plain(each) if each.children else each.content for each in self.tokens[3:])
        return " ".join(" ".join(blocks).split())


def parser() -> MarkdownIt:
    from markdown_it import MarkdownIt  # The window starts sooner without this import.

    return MarkdownIt("commonmark", {"html": False}).enable("table")


def plain(inline: Token) -> str:
    """Returns a line's text without its markup and pictures."""
    parts = (each for each in inline.children or () if each.type != "image")
    return "".join(" " if each.type == "softbreak" else each.content for each in parts)


def line_anchor(token: Token) -> str:
    """Returns the anchor of the block that starts on this token's line, such as a table's row."""
    return f"line-{token.map[0]}" if token.map else ""


def linked(page: str, target: str) -> Place:
    """Returns the place that a relative link on `page` leads to."""
    name, _, anchor = target.partition("#")
    return Place(posixpath.normpath(posixpath.join(posixpath.dirname(page), name)) if name else page, anchor)


@cache
def sections(page: str) -> list[Section]:
    tokens = parser().parse((ROOT / page).read_text("utf-8"))
    starts = [index for index, token in enumerate(tokens) if token.type == "heading_open"]
    found, slugs = [], list[str]()
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        title = plain(tokens[start + 1])
        # The slugs are GitHub's, so that one link works both there and here.
        slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        place = Place(page, f"{slug}-{slugs.count(slug)}" if slug in slugs else slug)
        slugs.append(slug)
        found.append(Section(place, int(tokens[start].tag[1]), title, tokens[start:end]))
    return found


def first_cells(section: Section) -> Iterator[Token]:
    """Yields the first cell of each table row in the section."""
    tokens = section.tokens
    return (tokens[index + 2] for index, token in enumerate(tokens) if token.type == "tr_open")


@cache
def contents() -> dict[str, str]:
    """Returns each page with its name, in the order of the README's table of pages."""
    names = {OVERVIEW: "Overview"}
    for section in sections(OVERVIEW):
        for cell in first_cells(section):
            for link in cell.children or ():
                if link.type == "link_open":
                    names[linked(OVERVIEW, str(link.attrs["href"])).page] = plain(cell)
    return names
