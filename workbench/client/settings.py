"""Turns values into an inferlet's arguments, expands sweeps, and spells the command that repeats a run."""

import difflib
import itertools
import json
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from engine.protocol.errors import EngineError
from engine.protocol.values import Parameter, Signature
from workbench.client.plain_values import plain

MAX_SETTINGS = 1000

_VALUE = re.compile(r"""\s*(?:"((?:[^"]|"")*)"|'((?:[^']|'')*)'|([^,"'\s][^,]*?|))\s*(,|\Z)""")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WANTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "file": "a path"}
_WANTED |= {"json": "a list, a dict or a path", "array": "an array or a path"}


class Axis(NamedTuple):
    """A parameter's name, and its values as they were typed: `A,B,...`."""

    name: str
    text: str

    def __str__(self) -> str:
        return f"{self.name}={self.text}"

    def words(self) -> list[tuple[str, bool]]:
        """Returns each value, and whether it was quoted. A quote within quotes is written twice."""
        words, place = [], 0
        while match := _VALUE.match(self.text, place):
            double, single, bare, comma = match.groups()
            if bare == "":
                raise EngineError(f'The sweep of {self.name} lacks a value; an empty text is written "".')
            text = double.replace('""', '"') if double is not None else (single or "").replace("''", "'")
            words.append((bare or text, bare is None))
            if not comma:
                return words
            place = match.end()
        raise EngineError(f"In the sweep of {self.name}, a quote must close just before a comma or the end.")


class Setting(NamedTuple):
    """One run of a sweep: the swept values by their parameters' names, and all of its arguments."""

    values: dict[str, Any]
    arguments: list[str]

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.values.items())


def parse_sweep(text: str) -> Axis:
    name, equals, values = text.partition("=")
    sweep = Axis(name.strip().removeprefix("--").replace("-", "_"), values)
    if not (equals and sweep.name.isidentifier()):
        raise EngineError(f"A sweep is written NAME=A,B,..., not {text!r}.")
    sweep.words()
    return sweep


def find_parameter(signature: Signature | None, name: str) -> Parameter:
    if signature is None:
        raise EngineError(f"A component has no named parameters, such as {name}.")
    known = {parameter.name: parameter for parameter in signature.parameters}
    if name not in known:
        close = difflib.get_close_matches(name, known, 1, 0.75)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known) or 'none'}."
        raise EngineError(f"main has no parameter {name}; {hint}")
    return known[name]


def settings(signature: Signature | None, sweeps: Iterable[Axis], arguments: Sequence[str]) -> list[Setting]:
    """Parses the user's sweeps and returns their cross product. Without any, there is one setting."""
    values: dict[str, list[Any]] = {}
    for sweep in sweeps:
        if sweep.name in values:
            raise EngineError(f"{sweep.name} is swept twice; list all its values in one sweep.")
        parameter = find_parameter(signature, sweep.name)
        values[sweep.name] = [_read(parameter, *word) for word in sweep.words()]
    return cross(signature, values, arguments)


def cross(
    signature: Signature | None, values: Mapping[str, Sequence[Any]], arguments: Sequence[str]
) -> list[Setting]:
    """Returns all combinations, with the last name changing fastest. Swept values override `arguments`."""
    parameters = [find_parameter(signature, name) for name in values]
    if not 0 < (count := math.prod(map(len, values.values()))) <= MAX_SETTINGS:
        raise EngineError(f"A sweep can have from 1 to {MAX_SETTINGS:,} settings, and this has {count:,}.")
    fixed = _without(parameters, arguments, signature) if signature else list(arguments)
    columns = [[typed(each, value) for value in values[each.name]] for each in parameters]
    product = []
    for chosen in itertools.product(*columns):
        swept = itertools.chain(*map(as_arguments, parameters, chosen))
        product.append(Setting(dict(zip(values, chosen, strict=True)), [*fixed, *swept]))
    return product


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


def _read(parameter: Parameter, word: str, quoted: bool) -> Any:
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


def _without(swept: list[Parameter], arguments: Sequence[str], signature: Signature) -> list[str]:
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


def command_line(
    program: str,
    arguments: Sequence[str] = (),
    *,
    seed: int | None = None,
    models: Iterable[str] = (),
    tools: str | None = None,
    sweeps: Iterable[Axis] = (),
    options: Iterable[str] = (),
) -> str:
    """Spells a `run` command for this system's shell. Each model is `[ALIAS=]M`. `options` are appended."""
    words = ["pie-workbench", "run", f"./{program}" if program.startswith("-") else program]
    named = [*(("--model", each) for each in models), ("--seed", seed), ("--tools", tools)]
    for flag, value in (*named, *(("--sweep", each) for each in sweeps)):
        if value is not None:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    words += [*options, *(["--", *arguments] if arguments else [])]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
