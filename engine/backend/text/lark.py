"""Writes parts of Lark grammars, and fits the markers that a grammar names to one vocabulary.

A marker is written bare, as `</think>`, or as a JSON string in angle brackets, as `<"[TOOL_CALLS]">`.
It may stand in a rule, but not in a terminal. Literals, regexes and JSON never match a special token.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import llguidance

from engine.backend.text import schemas
from engine.backend.text.tokenizer import Tokenizer

_Lexeme = tuple[str, str]  # a kind, which is a group of `_LEXEME`, and its text

_STRING = r'"(?:\\.|[^"\\\n])*"'
_COLON = ("other", ":")
_LEXEME = re.compile(
    rf"""(?P<blank>[ \t]+|(?://|\#)[^\n]*)
    |(?P<text>{_STRING}i?|/(?:\\.|[^/\\])+/[imslux]*|_?[A-Z][A-Z0-9_-]*\b)
    |(?P<ids><\[[\d,*^ -]+\]>)
    |(?P<marker><{_STRING}>|<[^<>\s]+>)
    |(?P<directive>%\w+\s*(?=\{{))
    |(?P<repeat>[*+?]|\{{[\d, ]+\}}|~\s*\d+(?:\.\.\d+)?)
    |(?P<negation>~)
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
    """Returns the Lark for one line of JSON that fits the schema. Raises ValueError if it cannot."""
    whole = {"allOf": [schema]} if isinstance(schema, bool) else {"allOf": [True], **schema}
    enforced = schemas.on_one_line(_enforced(whole))
    if message := llguidance.LLMatcher.validate_grammar(
        json.dumps({"grammars": [{"json_schema": enforced}]})
    ):
        raise schemas.refusal(message)
    return f"%json {json.dumps(enforced)}"


def _enforced(schema: Any) -> schemas.Schema:
    enforced, unique = schemas.rewritten(schemas.unwrapped(schema))
    if unique:
        raise schemas.Unenforceable("only json_schema enforces uniqueItems, and minProperties above 1")
    return enforced


def _lexemes(grammar: str) -> Iterator[_Lexeme]:
    """Yields each lexeme's kind and text. A directive includes its JSON."""
    at = 0
    while match := _LEXEME.match(grammar, at):
        end = match.end()
        if match.lastgroup == "directive":
            end = json.JSONDecoder().raw_decode(grammar, end)[1]
        yield match.lastgroup or "", grammar[at:end]
        at = end


def _negating_only_text(lexemes: Iterator[_Lexeme]) -> Iterator[_Lexeme]:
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


def for_vocabulary(grammar: str, tokenizer: Tokenizer) -> str:
    """Replaces each marker with the ids of its tokens, or with a literal where the vocabulary has none."""
    lexemes = list(_negating_only_text(_lexemes(grammar)))
    aliases = _aliases(lexemes)
    written: list[_Lexeme] = []
    rules: list[str] = []
    for at, (kind, text) in enumerate(lexemes):
        if [kind for kind, _ in aliases.get(text, ())] == ["marker"] and _COLON not in lexemes[
            at + 1 : at + 3
        ]:
            ((kind, text),) = aliases[text]
        if kind == "directive" and text.startswith("%json"):
            text = f"%json {json.dumps(_enforced(json.loads(text.removeprefix('%json'))))}"
        elif kind == "marker":
            first, *rest = _parts(json.loads(text[1:-1]) if text[1] == '"' else text, tokenizer)
            if first.startswith('"') and first != '""' and (free := _take_free_text(written, aliases)):
                # llguidance's lexer is greedy, so free text would swallow the plain text that begins a marker.
                name = f"UP_TO_MARKER_{len(rules)}" if rest else f"up_to_marker_{len(rules)}"
                rules.append(f"\n{name}{'' if rest else '[lazy]'}: ({free}) {first}")
                first = name
            text = f" ({' '.join([first, *rest])})"
        written.append((kind, text))
    return _joined(written) + "".join(rules)


def _joined(lexemes: list[_Lexeme]) -> str:
    return "".join(text for _, text in lexemes)


def _aliases(lexemes: list[_Lexeme]) -> dict[str, list[_Lexeme]]:
    """Returns the body of each rule that has one line and no options, by its name."""
    solid = (each for each in lexemes if each[0] != "blank")
    lines = [
        list(line) for ends, line in itertools.groupby(solid, lambda each: each[1] in "\r\n") if not ends
    ]
    return {
        line[0][1]: line[2:]
        for line, following in itertools.zip_longest(lines, lines[1:])
        if line[0][0] == "other" and line[1:2] == [_COLON] and not (following and following[0][1] == "|")
    }


def _take_free_text(written: list[_Lexeme], aliases: dict[str, list[_Lexeme]]) -> str:
    """Takes the last item off `written`, if it has a regex or a terminal and is nothing but text."""
    depth, start = 0, len(written)
    while start and (depth or start == len(written) or written[start][0] in ("blank", "repeat")):
        start -= 1
        depth += (written[start][1] == ")") - (written[start][1] == "(")
        if depth < 0:
            return ""
    item: list[_Lexeme] = []
    for kind, text in written[start:]:
        if kind != "blank":
            item += [("other", "("), *aliases[text], ("other", ")")] if text in aliases else [(kind, text)]
    is_text = all(kind in ("text", "repeat") or text in "()|&~" for kind, text in item)
    if not (is_text and any(kind == "text" and text[0] != '"' for kind, text in item)):
        return ""
    del written[start:]
    return " ".join(text for _, text in item)


def _parts(text: str, tokenizer: Tokenizer) -> list[str]:
    parts = tokenizer.split_added(text)
    return [literal(part) if isinstance(part, str) else f"<[{part}]>" for part in parts] or ['""']
