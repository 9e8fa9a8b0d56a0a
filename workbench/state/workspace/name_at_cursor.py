"""Finds the name under the pointer and its function, without parsing, because the text may be broken."""

import keyword
import re

_PROSE = re.compile(r"""#.*|(?<![fF])("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""")
_CHAIN = re.compile(r"(?<![\w.])[^\W\d]\w*(?:\.[^\W\d]\w*)*")
_DEFINITION = re.compile(r"\s*(async\s+)?def\s")


def name_at(line: str, column: int) -> str:
    """Returns the dotted name up to the word at `column`. It has no call, so evaluating it runs none."""
    code = _PROSE.sub(lambda found: " " * len(found[0]), line)
    for chain in _CHAIN.finditer(code):
        if chain.start() <= column <= chain.end():
            end = code.find(".", column, chain.end())
            name = code[chain.start() : chain.end() if end < 0 else end]
            return "" if keyword.iskeyword(name) else name
    return ""


def function_at(source: str, line: int) -> int | None:
    """Returns the first line of the innermost function around `line`."""
    depth = None
    for number, text in reversed(list(enumerate(source.split("\n")[:line], 1))):
        code = text.lstrip()
        if not code or code[0] in "#)":  # A bracket may close a signature of several lines.
            continue
        if depth is None or len(text) - len(code) < depth:
            depth = len(text) - len(code)
            if _DEFINITION.match(text):
                return number
    return None
