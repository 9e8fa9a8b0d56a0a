"""Confidence intervals, against published tables and worked examples."""

import math
import statistics

import pytest

from engine.protocol import events
from workbench.figures.ranges import range_of
from workbench.state.analysis.means import Mean, student
from workbench.state.analysis.results_chart import chart_of
from workbench.state.analysis.results_table import Sheet, View
from workbench.state.session.session import Session


def interval(values, kind):
    mean = Mean()
    for value in values:
        mean.add(value)
    return mean.interval(kind)


def grouped(rows, *groups, filter=""):
    session, sheet = Session(), Sheet()
    session.apply([events.RunStarted("job.py", "", [], 1, launch=7, run=1, time=100)])
    session.apply([events.Logged(row, [], None, run=1) for row in rows])
    sheet.update([session.live[1]], View(filter, groups))
    return sheet


def test_students_quantiles_equal_the_printed_table_and_the_closed_forms():
    table = {3: 3.182, 4: 2.776, 5: 2.571, 10: 2.228, 29: 2.045, 100: 1.984, 120: 1.980, 10**9: 1.960}
    assert {freedom: student(freedom) for freedom in table} == pytest.approx(table, abs=5e-4)
    assert student(1) == pytest.approx(math.tan(0.475 * math.pi))
    assert student(2) == pytest.approx(0.95 * math.sqrt(2 / (1 - 0.95**2)))


@pytest.mark.parametrize("freedom", [7, 100, 101, 5000])
def test_students_density_holds_95_percent_within_the_quantile(freedom):
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    step = student(freedom) / 5000
    heights = ((1 + ((n + 0.5) * step) ** 2 / freedom) ** -((freedom + 1) / 2) for n in range(5000))
    assert 2 * scale * step * sum(heights) == pytest.approx(0.95, abs=1e-8)


@pytest.mark.parametrize(
    ("hits", "count", "ends"),
    [
        (81, 263, (0.2553, 0.3662)),
        (15, 148, (0.0624, 0.1605)),
        (0, 20, (0, 0.1611)),
        (1, 29, (0.0061, 0.1718)),
    ],
)
def test_a_rate_has_wilsons_interval(hits, count, ends):
    """These are the examples of Newcombe, Two-sided confidence intervals for the single proportion (1998)."""
    values = [1] * hits + [0] * (count - hits)
    assert interval(values, "rate") == pytest.approx(ends, abs=5e-5)
    assert interval([1 - each for each in values], "rate") == pytest.approx(
        (1 - ends[1], 1 - ends[0]), abs=5e-5
    )


def test_a_rates_interval_holds_its_mean_and_stays_from_zero_to_one():
    for count in range(1, 40):
        for hits in range(count + 1):
            low, high = interval([1] * hits + [0] * (count - hits), "rate")
            assert 0 <= low <= hits / count <= high <= 1


def test_an_amount_has_students_interval_even_far_from_zero():
    sleep = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]  # These are Student's own data, of 1908.
    assert interval(sleep, "amount") == pytest.approx((0.7001142, 2.4598858))
    far = interval([1e9 + each for each in sleep], "amount")
    assert [end - 1e9 for end in far] == pytest.approx((0.7001142, 2.4598858), abs=1e-5)
    assert interval([3], "amount") is interval([1e300, -1e300], "amount") is None


def test_a_columns_values_choose_its_interval_whatever_the_filter_leaves():
    rows = [
        {"k": "a", "right": False, "score": 0.1, "gain": 0, "text": "1"},
        {"k": "a", "right": False, "score": 0.3, "gain": 1, "text": "0"},
        {"k": "b", "right": True, "score": 0.9, "gain": 7, "text": ""},
    ]
    sheet = grouped(rows, "k", filter="k=a")
    half = 12.7062 * statistics.stdev([0, 1]) / math.sqrt(2)
    (line,) = sheet.lines
    assert line.intervals["mean right"] == pytest.approx((0, 3.8415 / (2 + 3.8415)), abs=1e-4)
    assert line.intervals["mean text"] == pytest.approx((0.0945, 0.9055), abs=1e-4)
    assert line.intervals["mean score"] == (0, 1)
    assert line.intervals["mean gain"] == pytest.approx((0.5 - half, 0.5 + half), abs=1e-4)
    exported, columns = sheet.exported()
    assert columns[: len(sheet.columns) + 2] == [*sheet.columns, "mean right low", "mean right high"]
    assert exported[0]["mean gain high"] == pytest.approx(0.5 + half, abs=1e-4)
    assert list(grouped(rows, "k").lines[1].intervals) == ["mean right"]  # One value has no deviation.


def test_the_axis_of_an_accuracy_runs_from_zero_to_one_and_no_margin_crosses_zero():
    rows = [
        {"n": n, "right": False, "loss": 0.001 * (n + each), "gain": n - each}
        for n in (0, 2)
        for each in (0, 1)
    ]

    def axis(sheet, up):
        chart = chart_of(sheet, sheet.lines, "n", up, None)
        return range_of(chart.y, [each.extent for each in chart.series])

    assert axis(grouped(rows, "n"), "mean right") == (0, 1)
    assert axis(grouped(rows), "loss") == pytest.approx((0, 0.00315))
    low, high = axis(grouped(rows, "n"), "mean gain")
    assert low < -0.5 - 6.353 < 1.5 + 6.353 < high
