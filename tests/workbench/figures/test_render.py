"""Figures as files, which are read back as a viewer would read them."""

import io
import math
import re
import warnings
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image

from workbench.figures.data import (
    Axis,
    Band,
    Bars,
    Chart,
    ColourBar,
    ColouredText,
    Diagram,
    HeatMap,
    Label,
    Link,
    Passage,
    Series,
    Span,
    Stretches,
)
from workbench.figures.page import FigureError, Page
from workbench.figures.render import render

ODD = "$x$ <b> & \\alpha"


def texts_in(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def pixels(figure, page):
    return np.array(Image.open(io.BytesIO(render(figure, page, "png"))).convert("RGB"), int)


def chart(text):
    series = [Series([1, 2], [0.0, 0.5], name, "line", [0, 0.2], [0.3, 0.8]) for name in (f"_{text}", "two")]
    return Chart(series, Axis(f"x {text}"), Axis(f"y {text}", 0, 1), f"legend {text}", f"title {text}")


def parts(text):
    bar = ColourBar(f"colour {text}", "signed")
    return {
        "chart": chart(text),
        "map": HeatMap([[1, -2], [math.nan, 0]], "x", "y", bar, [text, "b"], texts=[["a", "b"], ["c", "d"]]),
        "bars": Bars([text, "b"], [("one", [0.9, 0.1]), ("two", [1, math.nan])], Axis("x", 0), "y"),
        "stretches": Stretches([text], [Band("busy", [(0, 1, 2)])], Axis("x")),
        "text": ColouredText([Passage([Span(text, 1), Span(" so", -1, "prompt")], "heading")], bar),
        "diagram": Diagram([Label(1, 0, 2, Span(text, 1))], [Link([(0, 1), (9, 1)], True)], bar),
    }


def test_each_format_has_the_size_that_was_asked_for_and_the_same_bytes_each_time():
    figure, page = [chart("a")], Page(127, 50.8, dpi=100)  # That is 5 by 2 inches.
    pdf = render(figure, page, "pdf")
    assert list(map(float, re.search(rb"/MediaBox \[(.*?)\]", pdf)[1].split())) == pytest.approx(
        [0, 0, 360, 144]
    )
    assert b"/FontFile2" in pdf  # Publishers refuse Type 3 fonts.
    assert b"/Subtype /Image" not in pdf
    svg = render(figure, page, "svg")
    assert [ElementTree.fromstring(svg).get(side) for side in ("width", "height")] == ["360pt", "144pt"]
    image = Image.open(io.BytesIO(render(figure, page, "png")))
    assert (image.size, round(image.info["dpi"][0])) == ((500, 200), 100)
    assert (render(figure, page, "pdf"), render(figure, page, "svg")) == (pdf, svg)


@pytest.mark.parametrize("kind", parts(""))
def test_labels_stay_text_and_nothing_is_cut_off_at_the_edge(kind):
    figure = [parts(ODD)[kind]]
    with mpl.rc_context({"text.usetex": True}):
        assert any(ODD in text for text in texts_in(render(figure, Page(), "svg")))
    with warnings.catch_warnings(action="error"):  # matplotlib warns of a character that it draws as a box.
        image = pixels([parts("中文 🦜 \0\udc80 " + "wide " * 9)[kind]], Page(82, dpi=100))
    assert image.min() < 100
    assert all((edge == 255).all() for edge in (image[0], image[-1], image[:, 0], image[:, -1]))


def test_a_chart_has_its_titles_and_legend_and_an_axis_within_its_bounds():
    found = texts_in(render([chart("a")], Page(), "svg"))
    assert {"x a", "y a", "legend a", "title a", "_a", "two", "0.0", "1.0"} <= set(found)
    assert not [text for text in found if text.startswith(("−", "-", "1.2"))]
    assert "title a" not in texts_in(render([chart("a")], Page(titles=False), "svg"))


def test_a_signed_map_is_orange_above_zero_and_blue_below_and_can_rise():
    for rising in (False, True):
        image = pixels(
            [HeatMap([[3], [-3]], "x", "y", ColourBar("c", "signed"), rising=rising)], Page(dpi=200)
        )
        middle = image[:, image.shape[1] // 3]
        warmth = middle[:, 0] - middle[:, 2]
        assert ((warmth > 100).argmax() > (warmth < -100).argmax() > 0) == rising
        assert (warmth > 100).sum() == pytest.approx((warmth < -100).sum(), rel=0.05)


def test_long_text_wraps_with_every_word_and_is_refused_where_it_cannot_fit():
    words = [f" w{number}" for number in range(300)]
    figure = [ColouredText([Passage([Span(word, 0.5) for word in words])], ColourBar("c", "level"))]
    rows = [text for text in texts_in(render(figure, Page(82), "svg")) if "w" in text]
    assert (" ".join(rows).split(), len(rows) > 20) == ("".join(words).split(), True)
    with pytest.raises(FigureError, match=r"needs a height of \d+ mm"):
        render(figure, Page(82, 30), "pdf")
    with pytest.raises(FigureError, match="dpi at most"):
        render(figure, Page(1000, 1000, dpi=1200), "png")


def test_a_character_that_no_font_has_is_spelled_out():
    figure = [ColouredText([Passage([Span("a\U000e0fff\x07", 1)])], ColourBar("c"))]
    assert "a‹U+E0FFF›‹U+0007›" in texts_in(render(figure, Page(), "svg"))


@pytest.mark.parametrize("ys", [[math.nan, math.nan], [0, 0], [5, math.inf], [-1e140, 1e140], [1e-30, 2e-30]])
def test_odd_numbers_are_drawn_without_a_complaint(ys):
    figure = [
        Chart([Series([3, 3], ys)], Axis("x"), Axis("y")),
        HeatMap([ys], "x", "y", ColourBar("c", "signed")),
    ]
    with warnings.catch_warnings(action="error"):
        assert render(figure, Page(), "pdf").startswith(b"%PDF")


def test_arabic_that_is_split_into_tokens_looks_as_the_whole_word_does():
    def inked(*texts):
        return pixels([ColouredText([Passage([Span(text) for text in texts])], None)], Page()).sum(2) < 380

    whole = inked("الظلام")
    for texts in (("ال", "ظ", "لام"), ("الظل", "ام")):  # The second is split within a ligature.
        assert (inked(*texts) != whole).sum() < whole.sum() / 5
