"""Command-line flags as values for `main`. (argparse would add milliseconds to every launch.)"""

import difflib
import json
import re
from collections.abc import Callable
from typing import Any

import inferlet
from inferlet._runner import shapes
from inferlet._runner.signature import Parameter

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_FROM_FILES = "file", "json", "array"


class ArgumentError(Exception):
    pass


def parse(parameters: list[Parameter], arguments: list[str]) -> dict[str, Any]:
    by_flag = {parameter.flag: parameter for parameter in parameters}
    values: dict[str, Any] = {}
    for flag, words in _groups(arguments, list(by_flag)):
        negated = by_flag.get("--" + flag.removeprefix("--no-"))
        if parameter := by_flag.get(flag):
            value = _value(parameter, words)
            if parameter.many and values.get(parameter.name):
                values[parameter.name] += value
            else:
                values[parameter.name] = value
        elif negated and (negated.nullable or _is_switch(negated)):
            if words:
                raise ArgumentError(f"{flag} takes no value, but got {words[0]!r}")
            values[negated.name] = False if _is_switch(negated) else None
        else:
            close = difflib.get_close_matches(flag, by_flag, 1, 0.75)
            raise ArgumentError(
                f"unknown argument {flag}; {f'did you mean {close[0]}?' if close else _known(by_flag)}"
            )
    if missing := [
        parameter.flag for parameter in parameters if parameter.required and parameter.name not in values
    ]:
        raise ArgumentError(f"missing {', '.join(missing)}")
    return values


def replace_files(parameters: list[Parameter], values: dict[str, Any], find: Callable[[str], Any]) -> None:
    """Put what `find` gives in place of each word that stands for a file."""
    _replace(
        parameters, values, _FROM_FILES, lambda _, value: find(value) if isinstance(value, str) else value
    )


def load_data(parameters: list[Parameter], values: dict[str, Any]) -> None:
    """Makes the arrays, and reads the files that stand for lists and dicts. Call it after `replace_files`."""
    _replace(parameters, values, ("json", "array"), _loaded)


def _replace(
    parameters: list[Parameter],
    values: dict[str, Any],
    kinds: tuple[str, ...],
    change: Callable[[Parameter, Any], Any],
) -> None:
    for parameter in parameters:
        if parameter.kind in kinds and (value := values.get(parameter.name)) is not None:
            changed = [change(parameter, each) for each in (value if parameter.many else [value])]
            values[parameter.name] = changed if parameter.many else changed[0]


def _loaded(parameter: Parameter, value: Any) -> Any:
    try:
        if not isinstance(value, inferlet.File):
            return inferlet.Array(value) if parameter.kind == "array" else value
        name = value.name.lower()
        if parameter.kind == "array":
            return inferlet.Array(_json(value)) if name.endswith(".json") else inferlet.Array.load(value)
        whole = name.endswith(".json") and not re.match(r"list\[dict\b", parameter.shape)
        return _fitted(parameter, _json(value) if whole else value.rows(), name.endswith((".csv", ".tsv")))
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"{parameter.flag}: {error}") from None


def _json(file: inferlet.File) -> Any:
    try:
        return json.loads(file.text())
    except json.JSONDecodeError as error:
        raise ValueError(f"{file.name} is not JSON: {error}") from None


def _fitted(parameter: Parameter, value: Any, from_text: bool = False) -> Any:
    try:
        return shapes.fit(parameter.shape or "list", value, from_text)
    except shapes.Misfit as misfit:
        raise ArgumentError(f"{parameter.name}{misfit.place} {misfit}") from None


def _is_switch(parameter: Parameter) -> bool:
    return parameter.kind == "bool" and not parameter.many


def _known(flags: Any) -> str:
    return f"main takes {', '.join(flags)}" if flags else "main takes no arguments"


def _groups(arguments: list[str], flags: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words that follow it."""
    groups: list[tuple[str, list[str]]] = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag.startswith("--") and flag[2:].replace("-", "_").isidentifier():
            groups.append(("--" + flag[2:].replace("_", "-"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(argument)
        else:
            raise ArgumentError(f"{argument!r} needs a flag before it; {_known(flags)}")
    return groups


def _value(parameter: Parameter, words: list[str]) -> Any:
    if parameter.many:
        if parameter.kind not in ("str", *_FROM_FILES):
            words = [part.strip() for word in words for part in word.split(",")]
        return [_item(parameter, word) for word in words]
    if not words and _is_switch(parameter):
        return True
    if not words:
        raise ArgumentError(f"{parameter.flag} needs a value")
    if len(words) > 1:
        raise ArgumentError(
            f"{parameter.flag} takes one value, but got {len(words)}; quote text that has spaces"
        )
    return _item(parameter, words[0])


def _item(parameter: Parameter, word: str) -> Any:
    if parameter.choices is not None:
        choices = {str(choice): choice for choice in parameter.choices}
        if word not in choices:
            raise ArgumentError(f"{parameter.flag} must be one of {', '.join(choices)}, not {word!r}")
        return choices[word]
    if parameter.kind in ("json", "array") and word.lstrip().startswith(
        ("[", "{")
    ):  # Any other word is a path.
        try:
            return _fitted(parameter, json.loads(word))
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"{parameter.flag} is not JSON: {error}") from None
    try:
        match parameter.kind:
            case "int":
                return int(word)
            case "float":
                return float(word)
            case "bool":
                return _TRUTH[word.lower()]
    except (ValueError, KeyError):
        wanted = {"int": "a whole number", "float": "a number", "bool": "true or false"}[parameter.kind]
        raise ArgumentError(f"{parameter.flag} must be {wanted}, not {word!r}") from None
    return word
