"""Completions, signatures, docstrings and definitions."""

import builtins
import inspect
import keyword
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Token, is_token_subtype

from workbench.assist.messages import Answer, Name, Place, Question, SignatureHelp
from workbench.assist.modules import SDK, Modules, sdk_exports
from workbench.assist.sandbox import script

_Kind = inspect.Parameter
_AWAITABLE = re.compile(r"Coroutine\[Any, Any, (.*)\]")
_MODULE_NEXT = re.compile(r"(.*[;:])?\s*(import\s.*|from\s+[\w.]*)")
_RELATIVE = re.compile(r"^\s*from\s+\.", re.MULTILINE)
_MOST_TYPED = 8  # with more parameters than this, only the current one shows its type
_NOT_FOR_INFERLETS = {"runner_app"}


def answer(question: Question, modules: Modules) -> Answer:
    source, offset, folders = question.source, question.offset, modules.folders
    match question.about:
        case "names":
            _completions.cache_clear()  # A module may have changed. The cache serves only the details.
            importing, found = _module_next(source, offset), _completions(source, offset, folders).items()
            return Answer([Name(name, "module" if importing else each.type) for name, each in found])
        case "details":
            return Answer(help=_help(_completions(source, offset, folders)[question.name]))
        case "call":
            calls = script(source, folders).get_signatures(*_position(source, offset))
            call = next((call for call in calls if call.index is not None), calls[0] if calls else None)
            return Answer(help=call and _signature(call, call.index))
    meant = _definitions(source, offset, folders, question.path)
    if question.about == "hover":
        return Answer(help=_help(meant[0]) if meant else None)
    if question.about == "sdk name":
        return Answer(sdk_name=next(filter(None, map(_sdk_name, meant)), None))
    return Answer(place=next(filter(None, (_place(each, modules) for each in meant)), None))


def _position(source: str, offset: int) -> tuple[int, int]:
    return source.count("\n", 0, offset) + 1, offset - source.rfind("\n", 0, offset) - 1


def _in_prose(source: str, offset: int) -> bool:
    """Whether a letter typed here would be in a comment or a string, where jedi offers the host's files."""
    tokens = PythonLexer().get_tokens_unprocessed(source[:offset] + "x\n")
    kind = next(kind for start, kind, text in tokens if start + len(text) > offset)
    return is_token_subtype(kind, Token.Comment) or is_token_subtype(kind, Token.String)


def _module_next(source: str, offset: int) -> bool:
    """If so, only names may be asked of jedi. For anything more it reads the whole standard library."""
    return bool(_MODULE_NEXT.fullmatch(source[:offset].rpartition("\n")[2]))


def _definitions(source: str, offset: int, folders: tuple[Path, ...], path: str) -> list[Any]:
    if _in_prose(source, offset):
        return []
    # Only relative imports need the path. With it, jedi caches this text as if it were the file's.
    found = script(source, folders, path if _RELATIVE.search(source) else None).goto(
        *_position(source, offset), follow_imports=True
    )
    return [definition for definition in found if definition.type != "keyword"]


def _place(definition: Any, modules: Modules) -> Place | None:
    line, column = definition.line or 1, definition.column or 0
    if not definition.module_path:
        return Place("", line, column) if definition.module_name == "__main__" else None
    own = modules.original(definition.module_path)
    return Place(str(own or definition.module_path), line, column, library=not own)


def _sdk_name(definition: Any) -> str | None:
    if not definition.module_path or not definition.module_path.is_relative_to(SDK):
        return None
    names: list[str] = []
    is_keyword = False
    while definition.type != "module":
        # A constructor's keyword belongs to its class, and so does an attribute that a method has set.
        sets_attribute = definition.type == "function" and names and not is_keyword
        is_keyword = definition.type == "param"
        if definition.name not in ("__init__", "__new__") and not sets_attribute:
            names.insert(0, definition.name)
        definition = definition.parent()
    public = names and names[0] in sdk_exports() and not any(name.startswith("_") for name in names)
    return ".".join(names) if public else None


@lru_cache(1)
def _completions(source: str, offset: int, folders: tuple[Path, ...]) -> dict[str, Any]:
    """Keyword arguments come first, and Python's own names last."""
    if _in_prose(source, offset):
        return {}
    # On a blank line jedi would take the cursor to be outside the function, so there is always a word.
    worded = source if source[offset : offset + 1].isidentifier() else f"{source[:offset]}x{source[offset:]}"
    found = script(worded, folders).complete(*_position(source, offset))
    if not _module_next(source, offset):
        found = [each for each in found if source[offset - 1 : offset] == "." or not _only_in_stubs(each)]
        found = [each for each in found if not _unexported(each)]
        found.sort(key=lambda each: (not each.name.endswith("="), each.module_name == "builtins"))
    return {each.name: each for each in found if each.name not in _NOT_FOR_INFERLETS}


def _only_in_stubs(completion: Any) -> bool:
    """jedi offers what the stub of the builtins has imported for its own use."""
    name = completion.name
    real = hasattr(builtins, name) or keyword.iskeyword(name) or name.endswith("=")
    return completion.module_name == "builtins" and not real


def _unexported(completion: Any) -> bool:
    """Whether it is something that the SDK has imported for its own use, such as `sys`."""
    if completion.module_name != "inferlet" or completion.name.startswith("_"):
        return False
    return completion.name not in sdk_exports() and completion.parent().type == "module"


def _help(definition: Any) -> SignatureHelp:
    name = definition.name.removesuffix("=")
    if definition.type == "keyword":
        return SignatureHelp("", "")
    if definition.type == "module":
        return SignatureHelp(f"module {name}", definition.docstring(raw=True))
    if definition.type in ("function", "class") and (signatures := definition.get_signatures()):
        return SignatureHelp(_signature(signatures[0]).signature, definition.docstring(raw=True))
    if definition.type == "param" and ":" in definition.description:
        return SignatureHelp(_spaced(definition.description.removeprefix("param ")), "")
    values = definition.infer()
    if definition.type == "property":
        hint = definition.get_type_hint().rpartition(" -> ")[2]
    else:
        hint = " | ".join(sorted({value.name for value in values}))
    doc = definition.docstring(raw=True)
    if not doc and len(values) == 1 and not values[0].in_builtin_module():
        doc = values[0].docstring(raw=True)
    return SignatureHelp(f"{name}: {hint}" if hint else name, doc)


def _spaced(parameter: str) -> str:
    return re.sub(r"^(\w+: [^=]*?) ?= ?", r"\1 = ", parameter)


def _signature(signature: Any, current: int | None = None) -> SignatureHelp:
    """What must be awaited reads `async`, whether it is written so or returns a coroutine."""
    result = signature.to_string().partition(") -> ")[2]
    awaitable = _AWAITABLE.fullmatch(result)
    is_async = awaitable or signature.get_line_code().lstrip().startswith("async def")
    text, marked, starred = f"{'async ' if is_async else ''}{signature.name}(", (0, 0), False
    parameters = signature.params
    for index, parameter in enumerate(parameters):
        text += ", " * bool(index)
        if parameter.kind == _Kind.KEYWORD_ONLY and not starred:
            text += "*, "
        starred = starred or parameter.kind in (_Kind.KEYWORD_ONLY, _Kind.VAR_POSITIONAL)
        code = parameter.to_string()
        typed = index == current or len(parameters) <= _MOST_TYPED
        start, text = len(text), text + (_spaced(code) if typed else re.sub(r"^(\**\w+): [^=]*", r"\1", code))
        if index == current:
            marked = start, len(text)
    result = awaitable[1] if awaitable else result
    text += f") -> {result}" if result else ")"
    return SignatureHelp(text, signature.docstring(raw=True), marked)
