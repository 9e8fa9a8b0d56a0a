"""Writes parts of Lark grammars, and fits the markers that a grammar names to one vocabulary.

A marker is written bare, as `</think>`, or as a JSON string in angle brackets, as `<"[TOOL_CALLS]">`.
It may stand in a rule, but not in a terminal. Literals, regexes and JSON never match a special token.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from engine.backend.text.schemas import for_grammar
from engine.backend.text.tokenizer import Tokenizer

_STRING = r'"(?:\\.|[^"\\\n])*"'
_LEXEME = re.compile(
    rf"""(?P<blank>[ \t]+|(?://|\#)[^\n]*)
    |(?P<text>{_STRING}i?|/(?:\\.|[^/\\])+/[imslux]*|_?[A-Z][A-Z0-9_-]*\b)
    |(?P<ids><\[[\d,*^ -]+\]>)
    |(?P<marker><{_STRING}>|<[^<>\s]+>)
    |(?P<directive>%\w+\s*(?=\{{))
    |(?P<negation>~(?!\s*\d))
    |(?P<other>[\w-]+|.)""",
    re.VERBOSE | re.DOTALL,
)


def literal(text: str) -> str:
    """Returns the Lark for exactly this text, in ordinary tokens."""
    # DEL is the one control character that JSON does not escape.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def marker(text: str) -> str:
    """Returns the Lark for exactly this text, in which each special or added token is that token."""
    return f"<{literal(text)}>"


def json_value(schema: Mapping[str, Any] | bool) -> str:
    """Returns the Lark for one line of JSON that fits the schema. Raises ValueError for a bad schema."""
    return f"%json {json.dumps(for_grammar(schema))}"


def _lexemes(grammar: str) -> Iterator[tuple[str, str]]:
    """Yields each lexeme's kind and text. A directive includes its JSON."""
    at = 0
    while match := _LEXEME.match(grammar, at):
        end = match.end()
        if match.lastgroup == "directive":
            end = json.JSONDecoder().raw_decode(grammar, end)[1]
        yield match.lastgroup or "", grammar[at:end]
        at = end


def _negating_only_text(lexemes: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Confines each `~` to valid text. By itself it also matches the bytes that stand for special tokens."""
    depth, negated_at = 0, []
    for kind, text in lexemes:
        if kind == "negation":
            negated_at.append(depth)
            yield "other", "(/(?s:.*)/ & "
        yield kind, text
        depth += (text == "(") - (text == ")")
        while (kind == "text" or text == ")") and negated_at[-1:] == [depth]:
            negated_at.pop()
            yield "other", ")"


def with_markers(grammar: str, tokenizer: Tokenizer) -> str:
    """Replaces each marker with the ids of its tokens, or with a literal where the vocabulary has none."""
    lexemes = list(_negating_only_text(_lexemes(grammar)))
    bare = "".join(text for kind, text in lexemes if kind != "blank")
    aliases = dict(re.findall(r"(?m)^([a-z_][\w-]*):(/.+/[a-z]*|[A-Z_][A-Z0-9_-]*)$(?!\n+\|)", bare))
    written: list[str] = []
    rules: list[str] = []
    free: tuple[int, str] | None = None  # This is the place and the text of a terminal just before.
    for kind, text in lexemes:
        if kind == "marker":
            first, *rest = _parts(json.loads(text[1:-1]) if text[1] == '"' else text, tokenizer)
            if free and first.startswith('"'):
                # llguidance's lexer is greedy, so free text would swallow a marker that is only text.
                written[free[0]] = ""
                rules.append(f"\nup_to_marker_{len(rules)}[lazy]: {free[1]} {first}")
                first = f"up_to_marker_{len(rules) - 1}"
            text = f"({' '.join([first, *rest])})"
        if kind != "blank":
            terminal = text if kind == "text" and text[0] != '"' else aliases.get(text)
            free = (len(written), terminal) if terminal else None
        written.append(text)
    return "".join(written + rules)


def _parts(text: str, tokenizer: Tokenizer) -> list[str]:
    parts = tokenizer.split_added(text)
    return [literal(part) if isinstance(part, str) else f"<[{part}]>" for part in parts] or ['""']
