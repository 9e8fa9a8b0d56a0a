"""Spells the table of means that ends a sweep."""

from collections import Counter
from dataclasses import dataclass, field

from workbench.client.settings import Setting

_WIDEST = 40
_MOST_LISTED = 20  # A sweep over a table lists its single settings only up to this count.


@dataclass
class Tally:
    setting: Setting
    status: str = "stopped"
    rows: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)


def summary(tallies: list[Tally], numeric: list[str]) -> str:
    """Gives each setting a line. With a table, each choice of the other values gets a line for all its rows."""
    first, tables = tallies[0].setting, []
    if not first.columns or len(tallies) <= _MOST_LISTED:
        tables.append(_table(list(first.values), [[each] for each in tallies], numeric))
    if first.columns:
        groups: dict[str, list[Tally]] = {}
        for tally in tallies:
            groups.setdefault(repr(tally.setting.listed), []).append(tally)
        tables.append(_table(list(first.listed), list(groups.values()), numeric))
    return "\n\n".join(tables)


def _table(swept: list[str], groups: list[list[Tally]], numeric: list[str]) -> str:
    troubled = any(tally.status != "finished" for group in groups for tally in group)
    lines = [[*swept, "rows", *(f"mean {name}" for name in numeric), "status" * troubled]]
    for group in groups:
        values = [str(group[0].setting.values[name]) for name in swept]
        means = [_mean(group, name) for name in numeric]
        statuses = Counter(tally.status for tally in group)
        status = ", ".join(f"{n:,} {name}" for name, n in statuses.items()) if group[1:] else group[0].status
        lines.append([*values, str(sum(tally.rows for tally in group)), *means, status * troubled])
    cells = [list(map(_short, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in cells)


def _mean(group: list[Tally], name: str) -> str:
    count = sum(tally.counts[name] for tally in group)
    return f"{sum(tally.sums.get(name, 0) for tally in group) / count:.6g}" if count else ""


def _short(text: str) -> str:
    text = text if text.isprintable() else repr(text)[1:-1]
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST // 2]}…{text[1 - _WIDEST // 2 :]}"
