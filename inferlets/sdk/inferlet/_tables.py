"""Text and tables, as people save them. docs/tables.md gives the rules."""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

Row = dict[str, Any]

_MARKS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTAINERS = {
    b"PK\x03\x04": "a workbook (.xlsx, .ods) or another ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook or another Office file",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
}
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_NO_SEPARATOR = "\0"  # text has none
_SAMPLE = 4096  # bytes that tell UTF-16 from other data
_LINE = r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+"  # str.splitlines would also break at U+2028, within a value
_NUMBER = r"[-+]?\d[\d.,]*"


def decode(name: str, data: bytes) -> str:
    for start, what in _CONTAINERS.items():
        if data.startswith(start):
            raise ValueError(f"{name} is not text: it is {what}. Save it as CSV UTF-8")
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark) or _unmarked(data[:_SAMPLE])
    try:
        text = str(memoryview(data)[len(mark) :], encoding)
    except UnicodeDecodeError as error:
        before = str(error.object[: error.start], encoding)
        bad = error.object[error.start : error.end]
        problem = f"the bytes {bad.hex(' ')} are not {encoding.upper()}"
        if encoding == "utf-8":
            problem += (
                f". In Windows-1252 they are {bad.decode('cp1252', 'replace')!r}, and in other code pages not"
            )
        raise _error(name, _line_at(before, len(before)), f"{problem}. Save the file as UTF-8") from None
    if (at := text.find("\0")) >= 0:
        raise _error(name, _line_at(text, at), "it has a zero byte, so it is not text. Save it as UTF-8")
    return text.lstrip("\ufeff")


def _unmarked(sample: bytes) -> str:
    """UTF-16 has a zero beside each ASCII character, and UTF-8 text has none."""
    zeros = {"utf-16-le": sample[1::2].count(0), "utf-16-be": sample[::2].count(0)}
    if zeros[encoding := max(zeros, key=zeros.__getitem__)] < 2:
        return "utf-8"
    has_lines = 0 < sample.count(b"\n") < 2 * str(sample, encoding, "replace").count("\n")
    return encoding if has_lines or zeros[encoding] > len(sample) / 4 else "utf-8"


def rows(name: str, text: str) -> list[Row]:
    match name.rpartition(".")[2].lower():
        case "csv":
            return _table(name, text, ",")
        case "tsv":
            return _table(name, text, "\t")
        case "json":
            return _json(name, text)
        case "jsonl" | "ndjson":
            return (_json if re.match(r"\s*\[", text) else _json_lines)(name, text)
    raise ValueError(f"{name} has no rows: its name does not end in .csv, .tsv, .json, .jsonl or .ndjson")


def _error(name: str, line: int, problem: str) -> ValueError:
    return ValueError(f"{name}, line {line}: {problem}")


def _line_at(text: str, at: int) -> int:
    return 1 + text.count("\n", 0, at) + text.count("\r", 0, at) - text.count("\r\n", 0, at)


def _lines(text: str) -> Iterator[str]:
    """Each ends in `\\n`, so that the line ends within a cell do not depend on the system."""
    return (line[0].rstrip("\r\n") + "\n" for line in re.finditer(_LINE, text))


# JSON


def _object(pairs: list[tuple[str, Any]]) -> Row:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {_repeated([key for key, _ in pairs])!r} twice")
    return found


def _repeated(names: list[str]) -> str | None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def _kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", int: "a number", float: "a number"}
    return kinds.get(type(value)) or json.dumps(value)


def _json(name: str, text: str) -> list[Row]:
    """A list is read item by item, so that a problem with one has a line."""
    decoder, blank = json.JSONDecoder(object_pairs_hook=_object), re.compile(r"\s*")

    def skip(at: int) -> int:
        space = blank.match(text, at)
        return space.end() if space else at

    at, found = skip(0), list[Row]()
    try:
        if text.startswith("[", at):
            at = skip(at + 1)
            while not text.startswith("]", at):
                item, end = decoder.raw_decode(text, at)
                if not isinstance(item, dict):
                    raise ValueError(f"item {len(found) + 1} is {_kind(item)}, but a row must be an object")
                found.append(item)
                if text.startswith(",", at := skip(end)):
                    at = skip(at + 1)
                elif not text.startswith("]", at):
                    raise ValueError("a comma or ] must come next")
            if (at := skip(at + 1)) < len(text):
                raise ValueError("there is more after the end of the list")
            return found
        if at == len(text):
            return []
        value, end = decoder.raw_decode(text, at)
        if skip(end) == len(text):
            keys = [key for key in value if isinstance(value[key], list)] if isinstance(value, dict) else []
            advice = f". For the list in it, use json.loads(file.text())[{keys[0]!r}]" if keys else ""
            raise ValueError(f"it holds {_kind(value)}, but rows are a list of objects{advice}")
    except json.JSONDecodeError as error:
        raise _error(name, _line_at(text, error.pos), _syntax(error)) from None
    except (ValueError, RecursionError) as error:
        raise _error(name, _line_at(text, at), str(error)) from None
    return _json_lines(name, text)  # several values: data sets often name those .json too


def _json_lines(name: str, text: str) -> list[Row]:
    decoder, found = json.JSONDecoder(object_pairs_hook=_object), list[Row]()
    for number, line in enumerate(_lines(text), 1):
        if not (line := line.lstrip("\ufeff")).isspace():  # files that were joined have a BOM each
            try:
                item = decoder.decode(line[:-1])
            except json.JSONDecodeError as error:
                raise _error(name, number, f"{_syntax(error)}. Each line must be one object") from None
            except (ValueError, RecursionError) as error:
                raise _error(name, number, str(error)) from None
            if not isinstance(item, dict):
                raise _error(name, number, f"it holds {_kind(item)}, but each line must be one object")
            found.append(item)
    return found


def _syntax(error: json.JSONDecodeError) -> str:
    return (
        f"it is not JSON at column {error.colno}: {error.msg.removesuffix(' at').removesuffix(' starting')}"
    )


# CSV and TSV


class _Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1].strip()), 0)

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_prose(self) -> bool:
        """A space follows each separator, as in a sentence."""
        return self.width > 1 and all(cell.startswith(" ") for cell in self.cells[1 : self.width])

    @property
    def has_values(self) -> bool:
        """Numbers or sentences, which are seldom the names of columns."""
        return any(re.fullmatch(_NUMBER, cell.strip()) or cell.endswith(tuple("?.!")) for cell in self.cells)


class _Misfit(Exception):
    """The text is no table with this separator. The arguments are the line and the reason."""


class _Layout(NamedTuple):
    """How the text fares with one separator."""

    separator: str
    header: _Record
    misfit: _Misfit | None


def _table(name: str, text: str, usual: str) -> list[Row]:
    limit = csv.field_size_limit(max(len(text) + 1, csv.field_size_limit()))
    try:
        separators = [each for each in _SEPARATORS if each in text]
        if stated := re.match(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n]|$)', text, re.IGNORECASE):
            text, separators = text[stated.end() :], [stated[1]]
        layouts = [layout for each in separators if (layout := _try(text, each))]
        if not layouts:
            return _column(text, separators)
        separator, header, _ = _choose(layouts, usual)
        return _tidied(_rows(_records(text, separator), header))
    except _Misfit as misfit:
        raise _error(name, *misfit.args) from None
    finally:
        csv.field_size_limit(limit)


def _records(text: str, separator: str) -> Iterator[_Record]:
    """Those that are not blank. A `separator` with a space after it takes the spaces with it."""
    reader = csv.reader(
        _lines(text), delimiter=separator[0], skipinitialspace=len(separator) > 1, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        where = f" on line {reader.line_num}" * (reader.line_num > line)
        problem = "is never closed" if "end of data" in str(error) else f"closes{where} before the cell ends"
        advice = 'Put the whole cell in quotes, and write each quote in it as ""'
        raise _Misfit(line, f"a quote opens a cell and {problem}. {advice}") from None


def _try(text: str, separator: str) -> _Layout | None:
    """The header is the first line that fills two cells. None: the separator is only part of some cells."""
    records, header, titles = _records(text, separator), None, list[_Record]()
    try:
        for record in records:
            indexed = not record.cells[0].strip() and record.width == len(record.cells)  # as pandas writes it
            if record.filled > 1 or indexed:
                header = record
                break
            titles[1:] = [record]
        if not header:
            return None
        body = list(itertools.islice(records, 1))
        _check_header(titles, header, body)
        if header.is_prose and len(separator) == 1:
            return _try(text, separator + " ")
        for _ in _rows(itertools.chain(body, records), header):
            pass
    except _Misfit as misfit:
        if not header or (titles and _is_rare(text, separator)):
            return None
        return _Layout(separator, header, misfit)
    return _Layout(separator, header, None)


def _is_rare(text: str, separator: str) -> bool:
    """Most lines lack it."""
    try:
        return sum(1 if len(record.cells) > 1 else -1 for record in _records(text, separator)) < 0
    except _Misfit:
        return False


def _check_header(titles: list[_Record], header: _Record, body: list[_Record]) -> None:
    """What looks like a title may head one column whose cells hold separators, and the other way round."""
    if titles:
        title = titles[0].cells[titles[0].width - 1]
        a_name = len(titles[0].cells) == len(title.split()) == 1 and header.line == titles[-1].line + 1
        if a_name or not body or header.is_prose or header.has_values:
            raise _Misfit(
                titles[0].line,
                f"{title[:40]!r} may be a title above a header on line {header.line}, or be the header itself. "
                "Delete it if it is a title. If the table has one column, put its cells in quotes",
            )
    elif header.is_prose and body and body[0].filled > 1 and not (body[0].is_prose or body[0].has_values):
        raise _Misfit(
            header.line,
            f"it may be the header, or a title above a header on line {body[0].line}. "
            "Delete it if it is a title, or else the spaces before its names",
        )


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
        raise _Misfit(fitting[0].header.line, f"{both} each divide every line evenly. {advice}")
    return fitting[0]


def _rows(records: Iterator[_Record], header: _Record) -> Iterator[Row]:
    names = [cell.strip() for cell in header.cells[: header.width]]
    if twice := _repeated([name for name in names if name]):
        raise _Misfit(header.line, f"two columns are named {twice[:40]!r}. Rename one")
    kept = [(at, name) for at, name in enumerate(names) if name or not at]
    unnamed = [at for at, name in enumerate(names) if at and not name]
    for record in itertools.dropwhile(lambda record: record.line <= header.line, records):
        cells = record.cells
        if (short := len(cells) < len(names)) or record.width > len(names):
            count = len(cells) if short else record.width
            advice = "Give empty cells their separators" if short else "Name every column"
            raise _Misfit(
                record.line,
                f"it has {count} cell{'s' * (count > 1)}, but the header on line {header.line} has {len(names)}. "
                f"{advice}, quote cells that hold a separator or a line end, and delete titles and notes",
            )
        for at in unnamed:
            if cells[at].strip():
                problem = f"column {at + 1} has no name, but has a value on line {record.line}"
                raise _Misfit(header.line, f"{problem}. Name it, or delete it")
        yield {name: cells[at] for at, name in kept}


def _tidied(table: Iterator[Row]) -> list[Row]:
    """A first column without a name is an index, or else only a margin."""
    found = list(table)
    if not any(row.get("", "").strip() for row in found):
        for row in found:
            row.pop("", None)
    return found


def _column(text: str, separators: list[str]) -> list[Row]:
    """Each line is one cell, unless the header has empty columns beside it."""
    separator, misfits = _NO_SEPARATOR, []
    for each in separators:
        try:
            widths = [len(record.cells) for record in _records(text, each)]
        except _Misfit as misfit:
            misfits.append(misfit)
        else:
            separator = each if not widths or widths[0] > 1 else separator
    if misfits and separator == _NO_SEPARATOR:
        raise max(misfits, key=lambda misfit: misfit.args[0])
    records: Iterator[_Record] = _records(text, separator)
    if not (header := next(records, None)):
        return []
    if len(header.cells[header.width - 1].split()) > 1 and (second := next(records, None)):
        if len(second.cells[second.width - 1].split()) == 1 and not second.has_values:
            problem = f"it may be the header of one column, or a title above a header on line {second.line}"
            raise _Misfit(header.line, f"{problem}. Delete it if it is a title, or else make it one word")
        records = itertools.chain([second], records)
    return _tidied(_rows(records, header))
