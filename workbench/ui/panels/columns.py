"""What the traffic's tables share."""

from collections.abc import Callable
from typing import TypeVar

from workbench.state.run_info import RunInfo
from workbench.ui.style.theme import Theme
from workbench.ui.widgets.table import Column

_Row = TypeVar("_Row")
_BRIEF = 6  # characters, which have room only for a run's number


def title_of(run: RunInfo) -> str:
    return f"#{run.number} {run.name or (run.program if run.entry == 'main' else run.entry + '()')}"


def run_column(
    theme: Theme,
    run_of: Callable[[_Row], RunInfo | None],
    nobody: str = "",
    characters: int = 16,
    title: str = "Run",
    grows: bool = False,
) -> Column[_Row]:
    """With the run's colour."""
    return Column(
        title,
        "",
        lambda row: (
            (title_of(run) if characters > _BRIEF else f"#{run.number}") if (run := run_of(row)) else nobody
        ),
        characters,
        lambda row: run.number if (run := run_of(row)) else 0,
        grows=grows,
        words=True,
        colour=lambda row: theme.run_colour(run.number) if (run := run_of(row)) else None,
    )


def count_column(
    title: str, help: str, count: Callable[[_Row], int], characters: int = 6, spare: int = 0
) -> Column[_Row]:
    return Column(title, help, lambda row: f"{count(row):,}", characters, count, spare=spare)
