"""Finds the place in the manual for a panel, or for a name of the SDK."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from workbench.manual.pages import Place, Section, first_cells, line_anchor, linked, plain, sections

if TYPE_CHECKING:
    from markdown_it.token import Token

TUTORIAL, KEYS, SDK = Place("docs/tutorial.md"), Place("docs/keys.md"), Place("docs/sdk.md")
WINDOW, EDITOR, CHAT = Place("docs/window.md"), Place("docs/editor.md"), Place("docs/chat.md")

# Each link, which is relative to `docs/`, is followed by the titles of the panels that it describes.
_PANELS = {
    "window.md#the-gallery": ("Inferlets",),
    "window.md#runs": ("Runs",),
    "window.md#launch": ("Launch",),
    "window.md#console": ("Console",),
    "window.md#plots": ("Plots",),
    "results.md#the-table": ("Results",),
    "inspector.md#tokens": ("Tokens",),
    "inspector.md#distribution": ("Distribution",),
    "inspector.md#curves": ("Curves",),
    "inspector.md#branches": ("Branches",),
    "inspector.md#attention-and-lens": ("Attention", "Lens"),
    "inspector.md#compare": ("Compare",),
    "inspector.md#text": ("Text",),
    "why.md": ("Why",),
    "traffic.md#timeline": ("Timeline",),
    "traffic.md#queues": ("Queues", "Passes"),
    "traffic.md#pages-and-shared": ("Pages", "Shared"),
    "traffic.md#messages": ("Messages",),
    "traffic.md#metrics": ("Metrics",),
    "traffic.md#findings": ("Findings",),
    "recordings.md": ("Recordings",),
    "endpoint.md#in-the-window": ("Request",),
    "debugger.md#looking-inside": ("Stack", "Variables", "Evaluate", "Host calls"),
    "debugger.md#breakpoints-on-lines": ("Breakpoints",),
    "debugger.md#breaking-on-the-model": ("Intervene",),
    "chat.md#saving-searching-and-exporting": ("Chats",),
    "chat.md#settings": ("Chat settings",),
}
PANEL_PLACES = {title: linked(WINDOW.page, link) for link, titles in _PANELS.items() for title in titles}

_REFERENCE = (SDK.page, "docs/arrays.md")


class _Block(NamedTuple):
    """A heading, a paragraph or a table's row."""

    place: Place
    subject: str  # This is the code in a heading or in a row's first cell, which the block defines.
    code: str  # This is all the code in the block.
    about: str  # These are the titles of its section and of those above, and its table's heading.


def _code(*inlines: Token) -> str:
    spans = (span for each in inlines for span in each.children or () if span.type == "code_inline")
    return "\n".join(span.content for span in spans)


def _blocks_of(section: Section, titles: str) -> Iterator[_Block]:
    heading, cells, header = section.tokens[1], list(first_cells(section)), ""
    yield _Block(section.place, section.title, _code(heading), titles)
    inlines = [each for each in section.tokens[3:] if each.type == "inline"]
    for anchor, group in groupby(inlines, line_anchor):
        first, *others = group
        place, is_row = Place(section.place.page, anchor), any(first is cell for cell in cells)
        if is_row and section.tokens[section.tokens.index(first) - 1].type == "th_open":
            header = plain(first)
        else:
            yield _Block(place, _code(first) * is_row, _code(first, *others), f"{titles} {header * is_row}")


@cache
def _reference() -> list[_Block]:
    blocks: list[_Block] = []
    for page in _REFERENCE:
        titles: list[str] = []
        for section in sections(page):
            titles[section.level - 1 :] = [section.title]
            blocks += _blocks_of(section, " ".join(titles))
    return blocks


def place_of_name(qualified: str) -> Place | None:
    """Returns the block that best describes a name such as "Context.generate.temperature"."""
    *owners, name = qualified.split(".")
    word = re.compile(rf"\b{re.escape(name)}\b")
    defined = re.compile(rf"^(await |with |async with )?(\w*\.)*{word.pattern}", re.MULTILINE)

    def fit(block: _Block) -> int:
        # An owner loses its last letter, so that "generate" finds the section "Generating".
        near = sum(each[:-1].lower() in f"{block.about} {block.code}".lower() for each in owners)
        return 5 * near + 2 * bool(defined.search(block.subject)) + 2 * bool(word.search(block.subject))

    if found := [each for each in _reference() if word.search(each.code) or each.subject == name]:
        return max(found, key=fit).place
    return place_of_name(".".join(owners)) if owners else None
