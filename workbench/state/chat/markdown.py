"""Parses an answer's Markdown into blocks of styled text, each with its place in the source.

The result has no HTML and no address that could be fetched. Tags stay text, and so do the targets of links.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

Style = Literal["strong", "em", "s", "code", "link", "address"]
_STYLES: dict[str, Style] = {"strong": "strong", "em": "em", "s": "s", "a": "link"}
_DEEPEST = 40  # The parser would drop text that is nested deeper.
_NO_EMPHASIS = re.compile(r"(?<=[A-Za-z0-9])\*++(?=[A-Za-z0-9])|__+")


class Span(NamedTuple):
    text: str
    styles: frozenset[Style] = frozenset()
    offset: int | None = None  # The source has the same text at this index.


class Block(NamedTuple):
    kind: Literal["paragraph", "line", "heading", "code", "rule", "table"]
    spans: Sequence[Span] = ()  # Code has one for each line.
    level: int = 0  # This is a heading's level.
    language: str = ""
    depth: int = 0  # So many lists hold the block.
    quoted: int = 0  # So many quotations hold it.
    marker: str = ""  # The first block of a list item has its bullet or number.
    cells: Sequence[Sequence[Sequence[Span]]] = ()  # These are a table's rows, with the header first.


class Passage(NamedTuple):
    """A top-level part of the text, such as a paragraph or a whole list."""

    start: int
    blocks: list[Block]


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # The window starts sooner without this import.

    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": _DEEPEST})
    parser.inline.ruler.before("emphasis", "no_emphasis", _keep_marks)
    # Definitions of references would vanish, and decoded entities could hide what the model wrote.
    return parser.enable(["table", "strikethrough"]).disable(["reference", "entity", "text_join"])


def _keep_marks(state: "StateInline", silent: bool) -> bool:
    """Keeps the stars of `2*3*4` and the underscores of `__init__`, which CommonMark takes for emphasis."""
    if match := _NO_EMPHASIS.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else match[0]
        state.pos = match.end()
    return bool(match)


def verbatim(text: str, start: int = 0) -> list[Passage]:
    """Returns the text from `start` on, without styles. Each line is a passage."""
    passages = []
    for line in text[start:].split("\n"):
        passages.append(Passage(start, [Block("line", [Span(line, offset=start)])]))
        start += len(line) + 1
    return passages


def parse(text: str, start: int = 0) -> list[Passage]:
    """Parses the text from `start` on, which is 0 or the start of a passage."""
    tokens = _parser().parse(text[start:])
    if any(token.level >= _DEEPEST - 1 for token in tokens):
        return verbatim(text, start)
    return _Reader(text, start).read(tokens)


class _Reader:
    def __init__(self, text: str, start: int) -> None:
        breaks = re.compile(r"\r\n?|\n").finditer(text, start)
        self._text, self._lines = text, [start, *(each.end() for each in breaks), len(text)]
        self._at = self._end = start

    def read(self, tokens: "list[Token]") -> list[Passage]:
        passages: list[Passage] = []
        rows: list[list[list[Span]]] = []
        depth = quoted = 0
        marker = ""

        def add(block: Block) -> None:
            nonlocal marker
            passages[-1].blocks.append(block._replace(depth=depth, quoted=quoted, marker=marker))
            marker = ""

        for before, token in itertools.pairwise([*tokens[:1], *tokens]):
            if token.map:
                self._at, self._end = max(self._at, self._lines[token.map[0]]), self._lines[token.map[1]]
                if token.level == 0:
                    passages.append(Passage(self._lines[token.map[0]], []))
            match token.type:
                case "list_item_open" | "list_item_close":
                    if marker:  # The item is empty so far.
                        add(Block("paragraph"))
                    depth += token.nesting
                    if token.nesting > 0:
                        self._span(token.info + token.markup)
                        marker = token.info + token.markup if token.info else "•"
                case "blockquote_open" | "blockquote_close":
                    quoted += token.nesting
                case "inline" if before.tag in ("th", "td"):
                    rows[-1].append(list(self._inline(token.children or [])))
                case "inline":
                    level = int(before.tag[1]) if before.type == "heading_open" else 0
                    spans = list(self._inline(token.children or []))
                    add(Block("heading" if level else "paragraph", spans, level))
                case "fence" | "code_block":
                    if token.type == "fence" and token.map:
                        self._at = self._lines[token.map[0] + 1]
                    lines = token.content.removesuffix("\n").split("\n")
                    add(Block("code", list(map(self._span, lines)), language=token.info.strip()))
                case "hr":
                    add(Block("rule"))
                case "tr_open":
                    rows.append([])
                case "table_close":
                    add(Block("table", cells=rows))
                    rows = []
        return passages

    def _span(self, text: str, styles: frozenset[Style] = frozenset()) -> Span:
        """The parser gives lines but no columns, so the text is searched for in its lines."""
        if (offset := self._text.find(text, self._at, self._end)) < 0:
            return Span(text, styles)
        self._at = offset + len(text)
        return Span(text, styles, offset)

    def _inline(self, tokens: "list[Token]") -> Iterator[Span]:
        styles: list[Style] = []
        address = ""
        for token in tokens:
            if token.type == "image":
                yield self._span(token.content, frozenset(["link"]))
                yield from self._address(str(token.attrs["src"]))
            elif token.type == "code_inline":
                yield self._span(token.content, frozenset([*styles, "code"]))
            elif token.tag == "br":
                yield self._span("\n")
            elif token.nesting > 0:
                styles.append(_STYLES[token.tag])
                address = address if token.markup else str(token.attrs["href"])
            elif token.nesting < 0:
                if styles.pop() == "link" and not token.markup:
                    yield from self._address(address)
            elif token.content:
                yield self._span(token.content, frozenset(styles))

    def _address(self, address: str) -> Iterator[Span]:
        muted = frozenset[Style](["address"])
        yield from (Span(" (", muted), self._span(address, muted), Span(")", muted))
