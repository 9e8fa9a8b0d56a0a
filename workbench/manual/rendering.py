"""Turns a page of the manual into the subset of HTML that Qt's text browser shows."""

from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict

from workbench.manual.pages import Place, line_anchor, linked, parser, sections

PAGE_SCHEME, PROGRAM_SCHEME = "manual", "program"
Highlight = Callable[[str], str]  # It turns Python source into HTML.


class Rendered(NamedTuple):
    html: str
    programs: list[str]  # The link "program:2" stands for the third of these.


def address_of(place: Place) -> str:
    return f"{PAGE_SCHEME}:/{place.page}" + f"#{place.anchor}" * bool(place.anchor)


def _address(page: str, target: str) -> str:
    return target if ":" in target else address_of(linked(page, target))


class _Renderer(RendererHTML):
    """markdown-it calls the method that is named after a token's type."""

    def __init__(self, page: str, highlight: Highlight) -> None:
        super().__init__()
        self._page, self._highlight = page, highlight
        self.programs: list[str] = []
        self.anchor = ""

    def heading_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return f'<{tokens[idx].tag}><a name="{self.anchor}"></a>'

    def paragraph_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return self.renderToken(tokens, idx, options, env) + f'<a name="{line_anchor(tokens[idx])}"></a>'

    def table_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return '<table class="grid" width="100%">'

    def td_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        first = tokens[idx - 1].type == "tr_open"
        return '<td class="cell">' + f'<a name="{line_anchor(tokens[idx + 1])}"></a>' * first

    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return f'<a href="{escape(_address(self._page, str(tokens[idx].attrs["href"])))}">'

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        source = escape(_address(self._page, str(tokens[idx].attrs["src"])))
        return f'<img src="{source}" alt="{escape(tokens[idx].content)}" style="max-width: 100%">'

    def fence(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        code, language = tokens[idx].content, tokens[idx].info.strip()
        shown = (self._highlight if language in ("python", "py") else escape)(code.rstrip("\n"))
        offer = ""
        if language == "python":  # The manual keeps this language for whole inferlets.
            offer = (
                f'<p class="offer"><a href="{PROGRAM_SCHEME}:{len(self.programs)}">Open in the editor</a></p>'
            )
            self.programs.append(code)
        return f'<table class="code" width="100%"><tr><td class="code"><pre>{shown}</pre>{offer}</td></tr></table>'


def render(page: str, highlight: Highlight) -> Rendered:
    renderer, options, parts = _Renderer(page, highlight), parser().options, []
    for section in sections(page):
        renderer.anchor = section.place.anchor
        parts.append(renderer.render(section.tokens, options, {}))
    return Rendered("".join(parts), renderer.programs)
