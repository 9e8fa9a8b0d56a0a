"""The colours of figures. They suit white paper, and people with any kind of colour blindness."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LinearSegmentedColormap, Normalize
from numpy.typing import ArrayLike

from workbench.figures.data import ColourBar

INK, MUTED, FAINT = "#1a1a1a", "#666666", "#e4e4e4"
SERIES = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7d3cc0", "#8c6d31"

# Black letters can be read on every one of these colours.
_STOPS = {
    "amount": ("#ffffff", "#fdd9a8", "#f9a04a", "#e3621b"),
    "signed": ("#3d86c9", "#a6cbea", "#ffffff", "#fbc384", "#e8701f"),
    "level": ("#f7a24a", "#dcbbe8", "#b3d6fa"),
}


def scale(bar: ColourBar, values: ArrayLike) -> ScalarMappable:
    known = (numbers := np.asarray(values, float))[np.isfinite(numbers)]
    low, high = (0, 1) if bar.kind == "level" else (known.min(initial=0), known.max(initial=0))
    if bar.kind == "signed":
        high = max(high, -low) or 1
        low = -high
    low, high = low if bar.low is None else bar.low, high if bar.high is None else bar.high
    colours = LinearSegmentedColormap.from_list(bar.kind, _STOPS[bar.kind]).with_extremes(bad=FAINT)
    # The colour bar ends in a point on a side where values lie beyond it.
    beyond = ("neither", "min", "max", "both")[int((known < low).any()) + 2 * int((known > high).any())]
    colours.colorbar_extend = beyond  # type: ignore[assignment]
    return ScalarMappable(Normalize(low, high if high > low else low + 1), colours)


def draw_bar(axes: Axes, bar: ColourBar, colours: ScalarMappable, upright: bool) -> Colorbar:
    drawn = Colorbar(axes, colours, orientation="vertical" if upright else "horizontal")
    if bar.ticks:
        drawn.set_ticks([place for place, _ in bar.ticks], labels=[name for _, name in bar.ticks])
    elif not upright:
        axes.locator_params(axis="x", nbins=4)
    if drawn.solids:
        drawn.solids.set(rasterized=False, edgecolor="face")  # Viewers show seams between bare patches.
    return drawn
