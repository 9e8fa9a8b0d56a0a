"""Parses GBNF, the grammar format of llama.cpp, into a tree for each rule."""

import re
from dataclasses import dataclass, field
from typing import Literal

from engine.backend.text.tokenizer import Tokenizer

Ranges = tuple[tuple[int, int], ...]  # Each is a first and a last code point. They rise and do not overlap.

_CHARACTER = r'\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[trn\\"\[\]-]|[^\\]'
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_LEXEME = re.compile(
    r"""(?:\s|\#[^\r\n]*)*+
    (?:(?P<rule>[\w-]+)[ \t]*::=
    |(?P<name>[\w-]+)
    |"(?P<literal>(?:\\.|[^"\\])*+)"
    |\[(?P<set>(?:\\.|[^\]\\])*+)\]
    |(?P<token>!?<[^>]+>)
    |(?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    |(?P<sign>.)
    |(?P<end>))""",
    re.VERBOSE | re.DOTALL,
)
_REPEATS = {"*": "0,", "+": "1,", "?": "0,1"}
_UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


@dataclass(eq=False, slots=True)
class Node:
    """One part of a rule. `text` is a rule's name, a literal's text, or the Lark for a set of tokens."""

    kind: Literal["character", "token", "name", "sequence", "choice", "repeat"]
    parts: "list[Node]" = field(default_factory=list)
    text: str = ""
    ranges: Ranges = ()
    least: int = 1
    most: int | None = 1


def parse(grammar: str, tokenizer: Tokenizer) -> dict[str, Node]:
    """Returns the rules by their names. Raises ValueError if the grammar is not valid."""
    return _Parser(grammar, tokenizer).rules()


class _Parser:
    def __init__(self, grammar: str, tokenizer: Tokenizer) -> None:
        self._grammar, self._tokenizer = grammar, tokenizer
        self._lexemes = _LEXEME.finditer(grammar)
        self._used = {"root"}
        self._advance()

    def rules(self) -> dict[str, Node]:
        rules: dict[str, Node] = {}
        while self._kind != "end":
            if self._kind != "rule":
                raise self._error(f"{self._text[:40]!r} is out of place" if rules else "expected `name ::=`")
            name = self._text
            self._advance()
            rules[name] = self._choice()
        if missing := sorted(self._used - set(rules)):
            raise ValueError(f"the rule {missing[0]} is not defined")
        return rules

    def _advance(self) -> None:
        match = next(self._lexemes)
        self._kind = kind = match.lastgroup or "end"
        self._text, self._at = match[kind], match.start(kind)

    def _takes(self, sign: str) -> bool:
        if found := (self._kind, self._text) == ("sign", sign):
            self._advance()
        return found

    def _error(self, reason: str) -> ValueError:
        line = self._grammar.count("\n", 0, self._at) + 1
        return ValueError(f"line {line}: {reason}")

    def _choice(self) -> Node:
        options = [self._sequence()]
        while self._takes("|"):
            options.append(self._sequence())
        return Node("choice", options) if len(options) > 1 else options[0]

    def _sequence(self) -> Node:
        parts = []
        while part := self._atom():
            while self._kind == "repeat":
                part = self._repeat(part)
            parts.append(part)
        return parts[0] if len(parts) == 1 else Node("sequence", parts)

    def _atom(self) -> Node | None:
        if self._takes("("):
            group = self._choice()
            if not self._takes(")"):
                raise self._error("expected `)`")
            return group
        if self._takes("."):
            return Node("character", ranges=_UNICODE)
        match self._kind:
            case "name":
                self._used.add(self._text)
                node = Node("name", text=self._text)
            case "literal":
                node = _literal("".join(chr(self._code(each)) for each in self._found(_CHARACTER)))
            case "set":
                node = Node("character", ranges=self._ranges())
            case "token":
                node = self._token()
            case _:
                return None
        self._advance()
        return node

    def _repeat(self, part: Node) -> Node:
        low, comma, high = _REPEATS.get(self._text, self._text[1:-1]).partition(",")
        least, most = int(low), int(high) if high.strip() else None if comma else int(low)
        if most is not None and most < least:
            raise self._error(f"{self._text} has its bounds the wrong way round")
        self._advance()
        return Node("sequence") if most == 0 else Node("repeat", [part], least=least, most=most)

    def _found(self, pattern: str) -> list[str]:
        """Splits the present lexeme into matches of the pattern."""
        found = re.findall(pattern, self._text)
        if "".join(found) != self._text:
            raise self._error(f"{self._text[:40]!r} has an escape that GBNF does not know")
        return found

    def _code(self, spelled: str) -> int:
        if len(spelled) <= 2:
            return ord({"\\t": "\t", "\\r": "\r", "\\n": "\n"}.get(spelled, spelled[-1]))
        code = int(spelled[2:], 16)
        if self._kind == "literal" and not any(low <= code <= high for low, high in _UNICODE):
            raise self._error(f"{spelled} is not a character")
        return code

    def _ranges(self) -> Ranges:
        self._found(_CHARACTER)
        listed = _RANGE.findall(self._text.removeprefix("^"))
        pairs = [(self._code(low), self._code(high or low)) for low, high in listed]
        others = _complement([(low, high) for low, high in pairs if low <= high])
        return others if self._text.startswith("^") else _complement(list(others))

    def _token(self) -> Node:
        """A marker that is no token of this vocabulary stands for its text."""
        spelled = self._text.removeprefix("!")
        negation = "^" * (spelled != self._text)
        if re.fullmatch(r"<\[[\d,-]+\]>", spelled):
            return Node("token", text=f"<[{negation}{spelled[2:]}")
        parts = self._tokenizer.split_added(spelled)
        if negation and (len(parts) > 1 or isinstance(parts[0], str)):
            raise self._error(f"{spelled} is not one token of this model, so it cannot follow `!`")
        nodes = [
            _literal(part) if isinstance(part, str) else Node("token", text=f"<[{negation}{part}]>")
            for part in parts
        ]
        return Node("sequence", nodes)


def _literal(text: str) -> Node:
    return Node("sequence", [Node("character", ranges=((ord(each), ord(each)),)) for each in text], text)


def _complement(pairs: list[tuple[int, int]]) -> Ranges:
    """Returns the characters that none of the pairs covers. Surrogates are not characters."""
    gaps, start = [], 0
    for low, high in sorted([*pairs, (0xD800, 0xDFFF), (0x110000, 2**32)]):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)
