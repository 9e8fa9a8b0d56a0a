"""Translates an Ollama model's template, which is in Go's template language, into a Jinja chat template.

Only templates of one turn are translated. They print .System, .Prompt and .Response, under conditions.
"""

import json
import re
from collections.abc import Iterator

_ACTION = re.compile(r"\{\{(-\s)?\s*(.*?)\s*(\s-)?\}\}", re.DOTALL)
_SPACE = " \t\r\n"
_FIELDS = {".System": "turn.system", ".Prompt": "turn.user", ".Response": "turn.assistant"}
_FIELDS |= dict.fromkeys((".First", ".Suffix", ".Tools"), "''")  # Ollama gives these no value in a chat.
_RESPONSE = "{{ turn.assistant }}"
_END = "{% endif %}"

# As in Ollama, a turn is a system message, a user's message and an answer. Messages of one role are joined.
_CHAT = """\
{% set turn = namespace(system=SYSTEM, user='', assistant='', role='') %}
{% macro finished_turn() %}FINISHED{% endmacro %}
{% macro open_turn() %}OPEN{% endmacro %}
{% for message in messages + [{'role': 'user', 'content': ''}] * (add_generation_prompt and (not messages or messages[-1].role == 'assistant')) %}
  {% if message.role not in ('system', 'user', 'assistant') %}
    {{- raise_exception("Ollama's template of this model has no place for a message of the role " ~ message.role) -}}
  {% endif %}
  {% if (turn.role, message.role) in (('assistant', 'user'), ('assistant', 'system'), ('user', 'system')) %}
    {{- finished_turn() -}}
    {% set turn.system = '' %}{% set turn.user = '' %}{% set turn.assistant = '' %}
  {% endif %}
  {% set text = (turn[message.role] ~ '\\n\\n' if message.role == turn.role else '') ~ message.content %}
  {% if message.role == 'system' %}{% set turn.system = text %}
  {% elif message.role == 'user' %}{% set turn.user = text %}
  {% else %}{% set turn.assistant = text %}{% endif %}
  {% set turn.role = message.role %}
{% endfor %}
{% if turn.role == 'assistant' %}{{ finished_turn() }}{% elif turn.role == 'user' or add_generation_prompt %}{{ open_turn() }}{% endif %}"""


def to_jinja(source: str, system: str) -> str | None:
    """Returns None if the template cannot be translated. `system` is for chats that bring no system message."""
    try:
        parts = list(_parts(source))
    except (KeyError, ValueError):
        return None
    if _open_conditions(parts):
        return None
    if _RESPONSE not in parts:
        parts.append(_RESPONSE)
    head = parts[: parts.index(_RESPONSE)]  # The model goes on from here.
    fillings = {
        "SYSTEM": _literal(system),
        "FINISHED": "".join(parts),
        "OPEN": "".join(head) + _END * _open_conditions(head),
    }
    return re.sub("|".join(fillings), lambda found: fillings[found[0]], _CHAT)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _open_conditions(parts: list[str]) -> int:
    return sum(part.startswith("{% if ") for part in parts) - parts.count(_END)


def _parts(source: str) -> Iterator[str]:
    """Yields Jinja's tags. Text is printed as literals, which Jinja's rules for whitespace leave alone."""
    pieces = [None, *_ACTION.split(source), None, None]
    for start in range(0, len(pieces), 4):
        trim_start, text, trim_end, action = pieces[start : start + 4]
        text = (text or "").lstrip(_SPACE if trim_start else "").rstrip(_SPACE if trim_end else "")
        if "{{" in text:
            raise ValueError("an action is not closed")
        if text:
            yield f"{{{{ {_literal(text)} }}}}"
        if action is not None and not action.startswith("/*"):
            yield _tag(action.split())


def _tag(words: list[str]) -> str:
    match words:
        case ["if", *condition]:
            return f"{{% if {_condition(condition)} %}}"
        case ["else", "if", *condition]:
            return f"{{% elif {_condition(condition)} %}}"
        case ["else"]:
            return "{% else %}"
        case ["end"]:
            return _END
    return f"{{{{ {_FIELDS[' '.join(words)]} }}}}"


def _condition(words: list[str]) -> str:
    match words:
        case ["not", field]:
            return f"not {_FIELDS[field]}"
        case ["and" | "or" as operator, _, *_]:
            return f" {operator} ".join(_FIELDS[field] for field in words[1:])
    return _FIELDS[" ".join(words)]
