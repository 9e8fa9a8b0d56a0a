"""Describes tokens as the coloured text of a figure."""

import codecs
from collections.abc import Callable, Iterable
from typing import Literal

from workbench.figures.data import ColourBar, Span
from workbench.state.analysis.colour_scales import Scale
from workbench.state.tokens.branches import Token

_TITLES = {
    "Probability": "Probability of the token",
    "Surprise": "Probability of the token, on a logarithmic scale",
    "Entropy": "Entropy of the prediction",
    "Rank": "Rank of the token, on a logarithmic scale",
    "Latency": "Latency, on a logarithmic scale",
}
_BETWEEN = {
    "Probability": ((0.25, "0.25"), (0.5, "0.5"), (0.75, "0.75")),
    "Surprise": ((0.5, "0.01%"),),
    "Entropy": ((0.5, "3"),),
    "Rank": ((0.5, "10"),),
}


def bar_of(scale: Scale) -> ColourBar:
    """Returns the legend for the values of `scale.level`."""
    ticks = (0, scale.low), *_BETWEEN.get(scale.name, ()), (1, scale.high)
    return ColourBar(_TITLES[scale.name], "level", ticks=ticks)


def style_of(token: Token) -> Literal["plain", "prompt", "template", "hidden", "removed"]:
    if token.rewound or token.hidden:
        return "removed" if token.rewound else "hidden"
    if token.special or token.kind == "template":
        return "template"
    return "prompt" if token.kind == "prompt" else "plain"


def spans_of(tokens: Iterable[Token], value: Callable[[Token], float | None]) -> list[Span]:
    """Returns a span for each token. A character of several tokens is in the last one's span."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    spans = [Span(decoder.decode(token.piece), value(token), style_of(token)) for token in tokens]
    if rest := decoder.decode(b"", final=True):
        spans[-1] = spans[-1]._replace(text=spans[-1].text + rest)
    return spans
