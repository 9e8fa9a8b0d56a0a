"""Writes a run's coloured text as HTML: a self-contained file, or a fragment for a notebook."""

from collections.abc import Iterable, Iterator
from html import escape

from workbench.state.analysis.colour_scales import Scale, scale_of
from workbench.state.colours import LIGHT, Colours, level_colour, level_opacity
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted
from workbench.state.tokens.branches import Token
from workbench.state.tokens.descriptions import description, heading, stretches

SHOWN_TOKENS = 2000  # A fragment has at most so many, since a notebook stores it.
_SHOWN_RUNS = 20
_LEAST_SHARE = 50  # A context that is shown at all gets room for so many tokens.

# The letters take their colour from the surroundings, and backgrounds are translucent. So any theme will do.
_STYLE = """<style>
.pie-tokens p {{ font: 14px/1.9 monospace; overflow-wrap: anywhere; margin: 0; text-align: left }}
.pie-tokens .note {{ font: 13px/1.5 sans-serif; opacity: .7; margin: .8em 0 .2em }}
.pie-tokens .title {{ font: bold 14px/1.5 sans-serif; margin-top: .8em }}
.pie-tokens p span {{ margin-right: 1px; padding: 2px 0; white-space: pre; background: {muted}1a }}
.pie-tokens i {{ font-style: normal; opacity: .55 }}
.pie-tokens .prompt {{ font-style: italic }} .pie-tokens p .template {{ color: {middling}; background: none }}
.pie-tokens .forced {{ outline: 1px dotted }} .pie-tokens .pale {{ opacity: .35 }}
.pie-tokens .struck {{ text-decoration: line-through }}
.pie-tokens p .scale {{ display: inline-block; width: 5em; height: .6em; padding: 0;
  background: linear-gradient(to right, {unlikely}, {middling}, {likely}) }}
</style>"""
_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ background: {base}; color: {text}; font: 15px sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }}
h1 {{ font-size: 1.2em }}
</style>
{style}</head><body class="pie-tokens">
<h1>{title}</h1>
{body}
</body></html>
"""
# Jupyter's own styles make the class `hidden` invisible, so two kinds have classes of other names.
_CLASSES = {kind: kind for kind in ("prompt", "template", "generated", "forced")}
_CLASSES |= {"hidden": "pale", "removed": "struck"}


def page(run: RunState, scale: Scale, colours: Colours) -> bytes:
    body = "\n".join([*_contexts(run, scale, colours), _legend(scale)])
    title, style = escape(f"{run.program}, seed {run.seed}"), _STYLE.format(**vars(colours))
    return _PAGE.format(title=title, style=style, body=body, **vars(colours)).encode(errors="replace")


def fragment(runs: list[tuple[str, RunState]]) -> str:
    """Shows each run under its title, coloured by probability. The runs share `SHOWN_TOKENS`."""
    shown, parts = runs[:_SHOWN_RUNS], []
    scale = scale_of("Probability", runs[0][1])
    for title, run in shown:
        parts.append(f'<p class="title">{escape(title)}</p>')
        parts += _contexts(run, scale, LIGHT, SHOWN_TOKENS // len(shown))
    if left := len(runs) - len(shown):
        parts.append(_note(f"… and {counted(left, 'more run')}"))
    body = "\n".join([_STYLE.format(**vars(LIGHT)), *parts, _legend(scale)])
    # A dollar sign would start a formula, if these classes did not keep MathJax away.
    text = f'<div class="pie-tokens tex2jax_ignore mathjax_ignore">{body}</div>'
    return text.encode(errors="replace").decode()


def _contexts(run: RunState, scale: Scale, colours: Colours, room: int | None = None) -> Iterator[str]:
    """With too little `room`, a long context loses its middle, and the last contexts are left out."""
    branches = [each for each in run.tree.branches[:] if each.tokens]
    sizes = [len(each.tokens) for each in branches]
    if room is not None and sum(sizes) > room:
        sizes = _shares(sizes[: room // _LEAST_SHARE], room)

    def spans(tokens: Iterable[Token]) -> str:
        return "".join(_span(token, scale, colours) for token in tokens)

    for branch, size in zip(branches, sizes, strict=False):
        yield _note(heading(branch))
        tokens = branch.tokens[:]
        if room is None or (left := len(tokens) - size) <= 0:
            yield f"<p>{spans(tokens)}</p>"
        else:
            gap = f"<i> … {counted(left, 'more token')} … </i>"
            yield f"<p>{spans(tokens[: size // 2])}{gap}{spans(tokens[size // 2 + left :])}</p>"
    if left := len(branches) - len(sizes):
        yield _note(f"… and {counted(left, 'more context')}")


def _shares(sizes: list[int], room: int) -> list[int]:
    """Divides the room evenly. What a short context does not need goes to the longer ones."""
    shares = sizes[:]
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], room // (len(sizes) - done))
        room -= shares[index]
    return shares


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _legend(scale: Scale) -> str:
    kinds = " ".join(f'<span class="{style}">{kind}</span>' for kind, style in _CLASSES.items())
    ends = f'{scale.name} {scale.low} <span class="scale"></span> {scale.high}'
    return f'<p class="note">{ends}. Point at a token for its rivals.</p><p>{kinds}</p>'


def _span(token: Token, scale: Scale, colours: Colours) -> str:
    classes = " ".join([token.kind, *["pale"] * token.hidden, *["struck"] * token.rewound])
    style = ""
    if (level := scale.level(token)) is not None:
        colour, opacity = level_colour(colours, level), round(255 * level_opacity(level, scale.steep))
        bar = f"linear-gradient({colour} 0 0) 0 100%/{level:.0%} 2px no-repeat"
        style = f' style="background:{bar},{colour}{opacity:02x}"'
    text = "".join(f"<i>{escape(text)}</i>" if mark else escape(text) for text, mark in stretches(token))
    end = "<br>" if b"\n" in token.piece else "<wbr>"
    return f'<span class="{classes}"{style} title="{escape(description(token))}">{text}</span>{end}'
