"""Exports a run's coloured text as one self-contained HTML file."""

from collections.abc import Callable
from html import escape

from PySide6.QtGui import QColor

from workbench.state.analysis.colour_scales import Scale
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token
from workbench.ui.style.theme import Colours
from workbench.ui.text.token_painter import Look, description, stretches
from workbench.ui.text.wrapping import Section

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ background: {base}; color: {text}; font: 15px sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }}
h1 {{ font-size: 1.2em }} h2, footer {{ font-size: .9em; font-weight: normal; color: {muted}; margin-top: 1.5em }}
p {{ font: 14px/1.9 monospace; overflow-wrap: anywhere }}
p span {{ margin-right: 1px; padding: 2px 0; white-space: pre; background: {muted}1a }}
p i {{ font-style: normal; color: {muted} }}
.prompt {{ font-style: italic }} p .template {{ color: {keyword}; background: none }}
.forced {{ outline: 1px dotted }} .hidden {{ opacity: .35 }} .removed {{ text-decoration: line-through }}
.scale {{ display: inline-block; width: 5em; height: .6em; background: linear-gradient(to right, {stops}) }}
</style></head><body>
<h1>{title}</h1>
{sections}
<footer>{name} {low} <span class="scale"></span> {high}. Point at a token for its rivals.
<p>{kinds}</p></footer>
</body></html>
"""
_KINDS = ("prompt", "template", "generated", "forced", "hidden", "removed")


def _rgba(colour: QColor, opacity: float) -> str:
    return f"{colour.name()}{round(255 * opacity):02x}"


def _span(token: Token, look: Look) -> str:
    classes = " ".join([look.kind, *["hidden"] * look.pale, *["removed"] * look.struck])
    style = ""
    if shade := look.shade:
        bar = f"linear-gradient({shade.colour.name()} 0 0) 0 100%/{shade.bar:.0%} 2px no-repeat"
        style = f' style="background:{bar},{_rgba(shade.colour, shade.opacity)}"'
    text = "".join(f"<i>{escape(text)}</i>" if mark else escape(text) for text, mark in stretches(token))
    end = "<br>" if b"\n" in token.piece else "<wbr>"
    return f'<span class="{classes}"{style} title="{escape(description(token))}">{text}</span>{end}'


def page(
    run: RunState, sections: list[Section], look: Callable[[Token], Look], scale: Scale, colours: Colours
) -> bytes:
    parts = (
        f"<h2>{escape(section.heading)}</h2>\n<p>{''.join(_span(token, look(token)) for token in section.tokens[:])}</p>"
        for section in sections
        if section.tokens
    )
    return _PAGE.format(
        title=escape(f"{run.program}, seed {run.seed}"),
        sections="\n".join(parts),
        stops=", ".join([colours.unlikely, colours.middling, colours.likely]),
        kinds=" ".join(f'<span class="{kind}">{kind}</span>' for kind in _KINDS),
        **scale._asdict(),
        **vars(colours),
    ).encode(errors="replace")
