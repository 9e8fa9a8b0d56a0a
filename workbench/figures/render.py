"""Draws a figure as PDF, SVG or PNG. Importing this module takes a second, so the window does it on a thread."""

import io
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib as mpl
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from matplotlib.transforms import Bbox

from workbench.figures.blocks import Block, caption, gap
from workbench.figures.colours import INK
from workbench.figures.data import ColouredText, Diagram, Figure, Plot
from workbench.figures.grid import grid_block
from workbench.figures.lettering import Fonts, Lettering
from workbench.figures.page import FONT_SIZES, LONGEST, POINTS_PER_MM, FigureError, Format, Page
from workbench.figures.text import diagram_blocks, text_blocks

MOST_PIXELS, MOST_CHARACTERS = 100_000_000, 400_000
_MARGIN = 2  # These are points. A document puts its own margins around a figure.
_UNDATED: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_DRAWING = threading.Lock()  # matplotlib's settings are global.


def render(figure: Figure, page: Page, format: Format, most_pixels: int | None = None) -> bytes:
    """Raises FigureError. With `most_pixels`, a PNG has a lower resolution if it would have more of them."""
    texts = list(_texts(figure))
    if sum(map(len, texts)) > MOST_CHARACTERS:
        raise FigureError("The text is too long for one figure. Select a part of it.")
    with _DRAWING, mpl.rc_context():
        mpl.rcdefaults()  # The user's own settings could have TeX read the labels.
        fonts = Fonts(set("".join(texts)))
        parts = _with_texts(
            [part if page.titles else part._replace(title="") for part in figure], fonts.spelled
        )
        canvas = _draw(parts, page, fonts)
        area, dpi = math.prod(canvas.get_size_inches()), float(page.dpi)
        if most_pixels:
            dpi = min(dpi, math.sqrt(most_pixels / area))
        elif format == "png" and area * dpi**2 > MOST_PIXELS:
            raise FigureError(
                f"A PNG of this size can have {math.sqrt(MOST_PIXELS / area) // 1:.0f} dpi at most."
            )
        dpi = min(dpi, math.sqrt(MOST_PIXELS / area))
        canvas.savefig(file := io.BytesIO(), format=format, dpi=dpi, metadata=_UNDATED[format])
    return file.getvalue()


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _texts(each)


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, tuple | list):
        items = [_with_texts(each, change) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


def _draw(parts: Figure, page: Page, fonts: Fonts) -> Canvas:
    """If the figure does not fit a page of a given height, its font shrinks until it does."""
    width, size = page.width * POINTS_PER_MM - 2 * _MARGIN, page.font_size
    room = (page.height or LONGEST) * POINTS_PER_MM - 2 * _MARGIN
    while True:
        mpl.rcParams.update(_style(fonts, size))
        blocks = _blocks(parts, Lettering(fonts, size), width)
        if (least := sum(block.least or block.height for block in blocks)) <= room:
            break
        if size <= FONT_SIZES[0] or not page.height:
            needed = math.ceil((least + 2 * _MARGIN) / POINTS_PER_MM)
            advice = "a greater height" if needed <= LONGEST else "a wider page, or select less"
            raise FigureError(f"The figure needs a height of {needed:,} mm. Choose {advice}.")
        size = max(size - 0.5, FONT_SIZES[0])
    best = sum(block.height for block in blocks)
    room = room if page.height else min(best, room)
    share = (room - least) / (best - least) if best > least else 0
    canvas = Canvas(((width + 2 * _MARGIN) / 72, (room + 2 * _MARGIN) / 72), dpi=72)
    FigureCanvasAgg(canvas)
    top = room + _MARGIN
    for block in blocks:
        height = block.height if block.least is None else block.least + share * (block.height - block.least)
        if height:
            block.draw(canvas, Bbox.from_bounds(_MARGIN, top := top - height, width, height))
    return canvas


def _blocks(parts: Figure, letters: Lettering, width: float) -> list[Block]:
    sections = list[list[Block]]()
    for plotted, group in itertools.groupby(parts, lambda part: isinstance(part, Plot)):
        neighbours = list(group)
        if plotted:
            sections.append(
                [grid_block([each for each in neighbours if isinstance(each, Plot)], letters, width)]
            )
            continue
        for part in neighbours:
            sections.append([caption(part.title, letters, width)])
            if isinstance(part, ColouredText):
                sections[-1] += text_blocks(part, letters, width)
            elif isinstance(part, Diagram):
                sections[-1] += diagram_blocks(part, letters, width)
    return [block for section in sections for block in (gap(letters.size), *section)][1:]


def _style(fonts: Fonts, size: float) -> Any:
    thin = size / 14
    return {
        "font.family": fonts.families(),
        "font.size": size,
        "text.parse_math": False,
        "text.hinting": "no_hinting",  # Text then has the same width at every resolution.
        "pdf.fonttype": 42 if fonts.truetype else 3,  # Publishers ask for 42, which holds only TrueType.
        "svg.fonttype": "path" if fonts.others else "none",  # A reader may lack the other fonts.
        "svg.hashsalt": "figure",  # The same figure then gives the same file.
        "axes.axisbelow": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "legend.borderpad": 0,
        "legend.borderaxespad": 0,
        "legend.labelspacing": 0.3,
        "legend.columnspacing": 1.2,
        "legend.handletextpad": 0.5,
        **dict.fromkeys(
            ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK
        ),
        **dict.fromkeys(("axes.linewidth", "grid.linewidth", "xtick.major.width", "ytick.major.width"), thin),
        **dict.fromkeys(
            ("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), size / 3
        ),
    }
