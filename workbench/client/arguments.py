"""Checks a value against a parameter of `main`, and spells it as arguments."""

import difflib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from engine.protocol.errors import EngineError
from engine.protocol.values import Parameter, Signature
from workbench.client.plain_values import plain

DATA_KINDS = "file", "json", "array"  # A word for such a parameter can name a file.

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WANTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "file": "a path"}
_WANTED |= {"json": "a list, a dict or a path", "array": "an array or a path"}


def find_parameter(signature: Signature | None, name: str) -> Parameter:
    if signature is None:
        raise EngineError(f"A component has no named parameters, such as {name}.")
    known = {parameter.name: parameter for parameter in signature.parameters}
    if name not in known:
        close = difflib.get_close_matches(name, known, 1, 0.75)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known) or 'none'}."
        raise EngineError(f"main has no parameter {name}; {hint}")
    return known[name]


def typed(parameter: Parameter, value: Any) -> Any:
    """Returns a value as `main` will get it, but a file as its path. Raises EngineError if it is unfit."""
    try:
        value = plain(value)
    except ValueError as error:
        raise EngineError(f"{parameter.name} cannot be passed: {error}.") from None
    if value is None and parameter.nullable:
        return None
    if not parameter.many:
        return _item(parameter, value)
    if not isinstance(value, list):
        raise EngineError(f"{parameter.name} must be a list, not {value!r:.80}.")
    return [_item(parameter, each) for each in value]


def as_arguments(parameter: Parameter, value: Any) -> list[str]:
    """Spells a result of `typed` as arguments. It uses `=`, so that a text can begin with `--`."""
    if value is not None:
        items = value if parameter.many else [value]
        words = (json.dumps(item) if isinstance(item, list | dict) else item for item in items)
        return [f"{parameter.flag}={word}" for word in words] or [parameter.flag]
    if parameter.kind != "bool" or parameter.many:
        return ["--no-" + parameter.flag[2:]]
    if parameter.required or parameter.default is not None or parameter.default_code:
        raise EngineError(f"{parameter.name} is a switch, which can be None only by default.")
    return []


def _item(parameter: Parameter, value: Any) -> Any:
    if parameter.choices is not None:
        if value not in parameter.choices:
            choices = ", ".join(map(str, parameter.choices))
            raise EngineError(f"{parameter.name} must be one of {choices}, not {value!r:.80}.")
        return parameter.choices[parameter.choices.index(value)]
    match parameter.kind, value:
        case (
            ("bool", bool())
            | ("str" | "file" | "json" | "array", str())
            | ("json" | "array", list() | dict())
        ):
            return value
        case _, bool():
            pass
        case "float", int() | float():
            return float(value)
        case "int", int() | float() if value % 1 == 0:
            return int(value)
    text = f"{parameter.name} must be {_WANTED.get(parameter.kind, 'a text')}, not {value!r:.80}."
    if parameter.kind == "str" and not parameter.many and value is not None:  # It may lack an annotation.
        inner = f"[{type(value[0]).__name__}]" if isinstance(value, list) and value else ""
        text += f" To pass that, annotate it as `{parameter.name}: {type(value).__name__}{inner}`."
    raise EngineError(text)


def read_word(parameter: Parameter, word: str, quoted: bool) -> Any:
    """Parses one value of a sweep. What cannot be parsed stays text, which `typed` then refuses."""

    def item(text: str) -> Any:
        if parameter.choices is not None:
            return {str(choice): choice for choice in parameter.choices}.get(text, text)
        if parameter.kind == "bool":
            return _TRUTH.get(text.lower(), text)
        try:
            if parameter.kind in ("json", "array") and text.startswith(("[", "{")):
                return json.loads(text)
            return {"int": int, "float": float}.get(parameter.kind, str)(text)
        except (ValueError, RecursionError):
            return text

    if parameter.nullable and not quoted and word.lower() == "none" and word not in (parameter.choices or ()):
        return None
    return [item(part.strip()) for part in word.split(",") if word] if parameter.many else item(word)


def without(swept: Iterable[Parameter], arguments: Sequence[str], signature: Signature) -> list[str]:
    """Returns the arguments that do not belong to the `swept` parameters."""
    flags = {each.flag for each in swept}
    flags |= {"--no-" + flag[2:] for flag in flags} - {each.flag for each in signature.parameters}
    kept, keeping = [], True
    for word in arguments:
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag[2:].replace("-", "_").isidentifier():
            keeping = flag.replace("_", "-") not in flags
        if keeping:
            kept.append(word)
    return kept
