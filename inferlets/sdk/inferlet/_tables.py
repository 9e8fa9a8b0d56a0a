"""Text and tables, as people save them. docs/tables.md gives the rules."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from inferlet._headers import Misfit, Record, check_titles, find_header, sample, without_footer

Row = dict[str, Any]

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_NO_SEPARATOR = "\0"  # Text never holds this character.
_SAVE_AS = (
    "Code pages such as Windows-1252, workbooks (.xlsx) and archives are not read. Save it as UTF-8 text"
)


def decode(name: str, data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before, bad = str(error.object[: error.start], error.encoding), error.object[error.start : error.end]
        problem = f"the bytes {bad.hex(' ')} are not {error.encoding.upper()}"
        raise _error(name, _line_at(before, len(before)), f"{problem}. {_SAVE_AS}") from None
    if (at := text.find("\0")) >= 0:
        raise _error(name, _line_at(text, at), f"it has a zero byte. {_SAVE_AS}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def rows(name: str, text: str, header_line: int | None = None) -> list[Row]:
    if text.startswith("```"):  # The table was copied from Markdown, with its fences.
        text = re.sub(r"\A.*|(?<=\n)```\s*\Z", "", text)
    suffix = name.rpartition(".")[2].lower()
    if suffix in ("csv", "tsv"):
        return _table(name, text, "," if suffix == "csv" else "\t", header_line)
    if suffix in ("json", "jsonl", "ndjson"):
        return _json(name, text, suffix != "json")
    problem = "its name does not end in .csv, .tsv, .json, .jsonl or .ndjson"
    raise ValueError(f"{name} has no rows: {problem}. Rename it, or read it with text()")


def _error(name: str, line: int, problem: str) -> ValueError:
    return ValueError(f"{name}, line {line}: {problem}")


def _line_at(text: str, at: int) -> int:
    return 1 + text.count("\n", 0, at) + text.count("\r", 0, at) - text.count("\r\n", 0, at)


# JSON


def _object(pairs: list[tuple[str, Any]]) -> Row:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {_repeated([key for key, _ in pairs])!r} twice. Rename one")
    return found


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", int: "a number", float: "a number"}
    return kinds.get(type(value)) or json.dumps(value)


def _json(name: str, text: str, by_lines: bool) -> list[Row]:
    """Reads a list of objects, or objects in a row. It goes item by item, so that a problem has a line."""
    decoder, blank = json.JSONDecoder(object_pairs_hook=_object), re.compile(r"[\s\ufeff]*")

    def skip(at: int) -> int:  # Files that were joined have a BOM each.
        return space.end() if (space := blank.match(text, at)) else at

    listed, found = text.startswith("[", at := skip(0)), list[Row]()
    at = skip(at + listed)
    try:
        while not text.startswith("]", at) if listed else at < len(text):
            item, end = decoder.raw_decode(text, at)
            if not (listed or by_lines or found or skip(end) < len(text)):
                keys = [key for key in item if isinstance(item[key], list)] if isinstance(item, dict) else []
                advice = f"Use json.loads(file.text()){f'[{keys[0]!r}]' if keys else ''} instead"
                raise ValueError(f"it holds {_kind(item)}, but rows are a list of objects. {advice}")
            if not isinstance(item, dict):
                raise ValueError(f"item {len(found) + 1} is {_kind(item)}. Make each row an object")
            found.append(item)
            if text.startswith(",", at := skip(end)):
                at = skip(at + 1)
            elif listed and not text.startswith("]", at):
                raise ValueError("a comma or ] must come next")
        if (at := skip(at + listed)) < len(text):
            raise ValueError("there is more after the end of the list. Put all rows in one list")
    except json.JSONDecodeError as error:
        problem = f"it is not JSON at column {error.colno}: {re.sub('( starting)? at$', '', error.msg)}"
        advice = f"Correct the row that begins on line {_line_at(text, at)}"
        raise _error(name, error.lineno, f"{problem}. {advice}") from None
    except (ValueError, RecursionError) as error:
        raise _error(name, _line_at(text, at), str(error)) from None
    return found


# CSV and TSV


class _Layout(NamedTuple):
    """How the text fares with one separator."""

    separator: str
    header: Record
    misfit: Misfit | None


def _table(name: str, text: str, usual: str, header_line: int | None) -> list[Row]:
    limit = csv.field_size_limit(max(len(text) + 1, csv.field_size_limit()))
    try:
        separators, sure = [each for each in _SEPARATORS if each in text], header_line is not None
        if stated := re.match(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n]|$)', text, re.IGNORECASE):
            text, separators = text[stated.end() :], [stated[1]]
        if header_line is not None:
            above = header_line - 1
            text = "".join(text.split("\n", above)[above:])
            if not text.partition("\n")[0].strip():
                raise Misfit(header_line, "it has no header. Correct header_line, which counts from 1")
            text = "\n" * above + text
        layouts = [layout for each in separators if (layout := _try(text, each, sure))]
        separator, header, _ = _choose(layouts, usual) if layouts else _column(text, separators, sure)
        found = list(_rows(_records(text, separator), header))
    except Misfit as misfit:
        raise _error(name, *misfit.args) from None
    finally:
        csv.field_size_limit(limit)
    if not any(row.get("", "").strip() for row in found):  # The first column is a margin, and not an index.
        for row in found:
            row.pop("", None)
    return found


def _records(text: str, separator: str) -> Iterator[Record]:
    """Those that are not blank. A `separator` with a space after it takes the spaces with it."""
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # splitlines would also break at U+2028.
    reader = csv.reader(lines, delimiter=separator[0], skipinitialspace=len(separator) > 1, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        where = f" on line {reader.line_num}" * (reader.line_num > line)
        problem = "is never closed" if "end of data" in str(error) else f"closes{where} before the cell ends"
        advice = 'Put the whole cell in quotes, and write each quote in it as ""'
        raise Misfit(line, f"a quote opens a cell and {problem}. {advice}") from None


def _try(text: str, separator: str, sure: bool) -> _Layout | None:
    """Returns None if the separator is only part of some cells. If `sure`, the first line is the header."""
    records, header, titles = _records(text, separator), None, list[Record]()
    try:
        for record in records:
            if record.is_divided:
                header = record
                break
            titles[1:] = [record]
        if not header or (titles and sure):
            return None
        if not sure:
            named = titles and titles[0].known > header.known and titles[0].cells[0].islower()
            if (named and header.is_prose) or (header.is_note and _is_rare(text, separator)):
                return None
            below = sample(records)
            check_titles(titles, header, below)
            header = find_header([header, *(each for each in below if each.is_divided)])
        if header.is_prose and len(separator) == 1:
            return _try(text, separator + " ", sure)
        for _ in _rows(_records(text, separator), header):
            pass
    except Misfit as misfit:
        if not header or (titles and _is_rare(text, separator)):
            return None
        return _Layout(separator, header, misfit)
    return _Layout(separator, header, None)


def _is_rare(text: str, separator: str) -> bool:
    """Most lines lack it."""
    try:
        return sum(1 if len(record.cells) > 1 else -1 for record in _records(text, separator)) < 0
    except Misfit:
        return False


def _choose(layouts: list[_Layout], usual: str) -> _Layout:
    layouts.sort(key=lambda each: (each.header.line, -each.header.width))
    first, fitting = layouts[0], [each for each in layouts if not each.misfit]
    # A title that holds another separator fails as a header at once. A header that fails later is no title.
    if first.misfit and not (fitting and fitting[0].header.line in (first.header.line, first.misfit.args[0])):
        raise first.misfit
    rivals = {each.separator[0]: each for each in fitting if each.header.line == fitting[0].header.line}
    if usual == "\t" and usual in rivals:
        return rivals[usual]
    if len(rivals) > 1:
        both = " and ".join(_SEPARATORS[each] for each in rivals)
        advice = "Say which with a first line of sep= and that character"
        raise Misfit(fitting[0].header.line, f"{both} each divide every line evenly. {advice}")
    return fitting[0]


def _rows(records: Iterator[Record], header: Record) -> Iterator[Row]:
    names = [cell.strip() for cell in header.cells[: header.width]]
    if twice := _repeated([name for name in names if name]):
        raise Misfit(header.line, f"two columns are named {twice[:40]!r}. Rename one")
    kept = [(at, name) for at, name in enumerate(names) if name or not at]
    unnamed = [at for at, name in enumerate(names) if at and not name]
    for record in itertools.dropwhile(lambda record: record.line <= header.line, without_footer(records)):
        cells = record.cells
        if (short := len(cells) < len(names)) or record.width > len(names):
            count = len(cells) if short else record.width
            advice = "Give empty cells their separators" if short else "Name every column"
            raise Misfit(
                record.line,
                f"it has {count} cell{'s' * (count > 1)}, but the header on line {header.line} has {len(names)}. "
                f"{advice}, quote cells that hold a separator or a line end, and delete titles and notes",
            )
        for at in unnamed:
            if cells[at].strip():
                problem = f"column {at + 1} has no name, but has a value on line {record.line}"
                raise Misfit(header.line, f"{problem}. Name it, or delete it")
        yield {name: cells[at] for at, name in kept}


def _column(text: str, separators: list[str], sure: bool) -> _Layout:
    """Each line is one cell, unless the header has empty columns beside it."""
    separator, misfits = _NO_SEPARATOR, []
    for each in separators:
        try:
            widths = [len(record.cells) for record in _records(text, each)]
        except Misfit as misfit:
            misfits.append(misfit)
        else:
            separator = each if not widths or widths[0] > 1 else separator
    if misfits and separator == _NO_SEPARATOR:
        raise max(misfits, key=lambda misfit: misfit.args[0])
    first = sample(_records(text, separator)) or [Record(0, [])]
    return _Layout(separator, first[0] if sure else find_header(first), None)
