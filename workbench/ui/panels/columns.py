"""Builds the kinds of table column that several panels use."""

from collections.abc import Callable
from typing import Any, TypeVar

from engine.protocol.spaces import Name
from workbench.state.run_info import RunInfo
from workbench.state.spelling import one_line
from workbench.ui.style.theme import Theme
from workbench.ui.widgets.table import Column

_Row = TypeVar("_Row")
_BRIEF = 6  # characters, which have room only for a run's number


def title_of(run: RunInfo) -> str:
    return f"#{run.number} {run.name or (run.program if run.entry == 'main' else run.entry + '()')}"


def spelled(name: Name, viewer: str | None) -> str:
    """Spells a key, a topic or an export. One in another user's space follows that user's name."""
    return one_line(name.text if name.user in ("", viewer) else f"({name.user}) {name.text}")


def run_column(
    theme: Theme,
    run_of: Callable[[_Row], RunInfo | None],
    nobody: str = "",
    characters: int = 16,
    title: str = "Run",
    grows: bool = False,
) -> Column[_Row]:
    """Returns a column that names each row's run, beside a mark in the run's colour."""

    def text(row: _Row) -> str:
        if not (run := run_of(row)):
            return nobody
        return title_of(run) if characters > _BRIEF else f"#{run.number}"

    return Column(
        title,
        "",
        text,
        characters,
        lambda row: run.number if (run := run_of(row)) else 0,
        grows=grows,
        words=True,
        colour=lambda row: theme.run_colour(run.number) if (run := run_of(row)) else None,
    )


def text_column(
    title: str, help: str, text: Callable[[_Row], str], characters: int, grows: bool = False
) -> Column[_Row]:
    return Column(title, help, text, characters, grows=grows, words=True)


def number_column(
    title: str,
    help: str,
    value: Callable[[_Row], Any],
    spell: Callable[[Any], str],
    characters: int,
    spare: int = 0,
) -> Column[_Row]:
    """Returns a column that shows `spell(value(row))`, and sorts by the value itself."""
    return Column(title, help, lambda row: spell(value(row)), characters, value, spare=spare)


def count_column(
    title: str, help: str, count: Callable[[_Row], int], characters: int = 6, spare: int = 0
) -> Column[_Row]:
    return Column(title, help, lambda row: f"{count(row):,}", characters, count, spare=spare)
