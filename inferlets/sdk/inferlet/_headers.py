"""Tells a table's header from the titles and notes above it. docs/tables.md gives the rules."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_NUMBER = r"\W*\d[\W\dTZ]*"  # It also matches dates, times and amounts.
_MISSING = r"(?i)\W*|n/?a|nan|null|none|unknown"
_NOTE = (
    r"(?i)#+ (?!of\b)[^\t]*$|\W*(source|note|title|date|author)s?: *[^\t]+$"
    r"|\W*(exported|generated|created|downloaded|printed|updated)(( on| at)?\W+\d[^\t]*$| (by|from|on) \w)"
)
_USUAL_NAME = (
    r"(?i)(id|name|text|prompt|question|answer|input|output|label|sentence|word|query|response|completion"
    r"|instruction|context|content|target|score|value|type|category|description|country)s?"
)


class Misfit(Exception):
    """The text is no table with this separator. The arguments are the line and the reason."""


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1].strip()), 0)

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_divided(self) -> bool:
        """It fills two cells, or it leaves the first one empty as pandas does above its index."""
        return len(self.filled) > 1 or (not self.cells[0].strip() and self.width == len(self.cells))

    @property
    def is_prose(self) -> bool:
        """A space follows each separator, as in a sentence."""
        return self.width > 1 and all(cell.startswith(" ") for cell in self.cells[1 : self.width])

    @property
    def is_note(self) -> bool:
        return bool(re.match(_NOTE, (" " if self.is_prose else "\t").join(self.filled)))

    @property
    def known(self) -> int:
        """How many of its cells are usual names of columns."""
        return sum(bool(re.fullmatch(_USUAL_NAME, cell)) for cell in self.filled)


def sample(records: Iterator[Record]) -> list[Record]:
    """Returns enough records to judge by. A broken one ends them, and is reported when the rows are read."""
    found, left = list[Record](), 100
    with suppress(Misfit):
        while left and (record := next(records, None)):
            found.append(record)
            left -= not record.is_note
    return found


def without_footer(records: Iterator[Record]) -> Iterator[Record]:
    """Leaves out notes of one cell at the end, if a blank line sets them off."""
    footer, end = list[Record](), 0
    for record in records:
        if (footer or record.line > end + 1 > 1) and len(record.filled) == 1 and record.is_note:
            footer.append(record)
        else:
            yield from (*footer, record)
            footer, end = [], record.line + sum(cell.count("\n") for cell in record.cells)


def check_titles(titles: list[Record], header: Record, below: list[Record]) -> None:
    """Refuses a line of one cell that may be the header: of one column, or of columns that lack names."""
    last = titles[-1] if titles else header
    a_word = header.line == last.line + 1 and len(last.cells) > 1 and len(last.cells[0].split()) == 1
    if a_word and not (header.known or last.is_note) and (last.known or not _are_names(header)):
        problem = f"it may be a title above a header on line {header.line}, or a header that lacks names"
        raise Misfit(last.line, f"{problem}. Delete it if it is a title. Otherwise, name every column")
    if titles and len((title := titles[0]).cells) == 1 and not title.is_note:
        a_name = len(title.cells[0].split()) == 1 and header.line == titles[-1].line + 1
        a_header = header.known > title.known or _stands_out(header, below)
        if (a_name and not a_header) or not below or header.is_prose or _is_number(header.filled[0]):
            raise _doubt(title, header)


def find_header(records: list[Record]) -> Record:
    """Returns the first record, unless signs point to a later one. Two signs raise a doubt; three decide."""
    first, cells = records[0], records[0].filled
    notes = next((at for at, record in enumerate(records) if not record.is_note), len(records) - 1)
    dated = (
        sum(bool(re.search(r"(?i)\b\d{4}\b|^v(ersion )?\d|:$", cell)) or _is_number(cell) for cell in cells)
        == 1
    )
    dated = dated and len(cells) < 4 and not _is_number(cells[0])
    titled = dated if len(cells) > 1 else any(" " in cell and not cell.islower() for cell in cells)
    titled = titled and not (notes or first.known or any(cell.endswith("?") for cell in cells))
    for at, record in list(enumerate(records))[notes or 1 : notes + 6]:
        below, names = records[at + 1 :], _are_names(record)
        noted = at == notes and (notes > 1 or not _is_number(record.filled[0]))
        usual = names and first.known < record.known >= len(record.filled) / 2
        known = min(record.known, 2) if usual and sum(r.known for r in records[1:]) == record.known else 0
        signs = titled + 2 * noted + known
        if at == (notes or 1) and not first.known:
            gap = bool(below) and record.line - records[at - 1].line > 1 == below[0].line - record.line
            amount = _is_number(record.filled[0]) and not re.fullmatch(r"\d{4}", record.filled[0])
            signs += _stands_out(record, below) + (gap and (names or (len(cells) == 1 and not amount)))
            signs += 2 * (names and first.is_prose and not record.is_prose)
        if signs > 2 and (known or noted):
            return record
        if signs > 1:
            raise _doubt(first, record)
        if len(" ".join(record.filled).split()) == 1:  # A single word is no second line of a title.
            break
    return first


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(_NUMBER, cell))


def _is_value(cell: str) -> bool:
    """Numbers and sentences are seldom the names of columns."""
    return _is_number(cell) or cell.endswith(tuple("?.!")) or len(cell.split()) > 2


def _are_names(record: Record) -> bool:
    cells = record.filled
    return len(set(cells)) == len(cells) and not any(_is_value(c) or re.fullmatch(_MISSING, c) for c in cells)


def _stands_out(record: Record, below: list[Record]) -> bool:
    """It has names above a column of numbers or sentences, or it alone is in lower case."""
    columns = [
        [cell.strip() for cell in column if not re.fullmatch(_MISSING, cell.strip())]
        for name, *column in zip(record.cells, *(each.cells for each in below), strict=False)
        if name.strip()
    ]
    if not _are_names(record) or len(below) < 2:
        return False
    capitals = "".join(record.filled).islower() and not any(c[0].islower() for each in columns for c in each)
    return capitals or any(len(column) > 1 and all(map(_is_value, column)) for column in columns)


def _doubt(first: Record, other: Record) -> Misfit:
    problem = f"{', '.join(first.filled)[:40]!r} may be the header, or a title above a header on line"
    advice = f"If it is a title, delete all above that line. Otherwise, call rows(header_line={first.line})"
    return Misfit(first.line, f"{problem} {other.line}. {advice}")
