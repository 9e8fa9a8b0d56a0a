"""Finds the mistakes that would stop a run: unknown names, members and keywords, and a missing `await`.

ty reports much more than that. Code that is merely loosely typed runs well, so the rest is left out.
"""

import difflib
import re
from collections.abc import Iterable
from functools import cache

import parso

from workbench.assist.awaits import Calls
from workbench.assist.messages import Problem
from workbench.assist.modules import SDK, Modules, sdk_exports
from workbench.assist.type_checker import Diagnostic, check

_MOST = 100
_QUOTED = re.compile(r"`([^`]*)`")


def find_problems(source: str, modules: Modules) -> list[Problem]:
    calls = Calls(source)
    diagnostics, probes = check([source, calls.probed_source()], modules)
    if any(each.rule == "invalid-syntax" for each in diagnostics):
        return []  # The sandbox's Python reports the syntax error, and anything else may follow from it.
    found = {*filter(None, (_problem(each, source) for each in diagnostics))}
    return sorted(found | {*calls.unawaited(diagnostics, probes)})[:_MOST]


def _problem(diagnostic: Diagnostic, source: str) -> Problem | None:
    rule, start, end, message = diagnostic
    quoted = _QUOTED.findall(message)
    match rule:
        case "unresolved-reference":
            name = source[start:end]
            # ty cannot follow these two ways of making a name.
            if re.search(rf"\bglobal\b.*\b{name}\b|\bglobals\(\)", source):
                return None
            known = set(re.findall(r"[^\W\d]\w*", source)) - {name}
            advice = f". Did you mean inferlet.{name}?" if name in sdk_exports() else _guess(name, known)
            return Problem(start, end, f"{name} is not defined{advice}")
        case "missing-attribute" | "missing-module-member" if len(quoted) == 2:
            return _missing_member(diagnostic, source, *quoted)
        case "unknown-argument":
            keyword, function = quoted[0], quoted[1].removesuffix(".__init__") if quoted[1:] else ""
            advice = _guess(keyword, _sdk_names().get(function, ()))
            return Problem(
                start, start + len(keyword), f"{function or 'This call'} takes no argument {keyword}{advice}"
            )
        case "import-not-found" if quoted and quoted[0].startswith("inferlet."):
            return Problem(start, end, f"The SDK has no module {quoted[0]}")
        case "invalid-await" if quoted and "|" not in quoted[0] and quoted[0] in ("None", *sdk_exports()):
            return Problem(start, end, f"This gives {quoted[0]}, which cannot be awaited")
    return None


def _missing_member(diagnostic: Diagnostic, source: str, owner: str, member: str) -> Problem | None:
    """Only modules and the SDK's classes are judged, since the user's objects may gain members anywhere."""
    owner = owner.removesuffix(" | None")
    if not (diagnostic.message.startswith("Module") or owner in sdk_exports()):
        return None
    if re.search(rf"""\.{member}\s*(:[^=\n]+)?=(?!=)|attr\(.*["']{member}["']|\bclass {owner}\b""", source):
        return None
    known = sdk_exports() if owner == "inferlet" else _sdk_names().get(owner, ())
    start = max(source.rfind(member, diagnostic.start, diagnostic.end), diagnostic.start)
    return Problem(start, start + len(member), f"{owner} has no member {member}{_guess(member, known)}")


def _guess(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    swapped = [each for each in names if sorted(each) == sorted(name)]  # difflib misses these in short names.
    close = swapped or difflib.get_close_matches(name, names, 1, 0.75)
    return f". Did you mean {close[0]}?" if close else ""


@cache
def _sdk_names() -> dict[str, list[str]]:
    """Returns the methods of each class in the SDK, and the parameters of each function and method."""
    names: dict[str, list[str]] = {}
    for file in (SDK / "inferlet").glob("*.py"):
        text = file.read_text("utf-8")
        if not any(re.search(rf"^(class|def|async def) {name}\b", text, re.M) for name in sdk_exports()):
            continue
        module = parso.parse(text, version="3.14")
        for scope in (module, *module.iter_classdefs()):
            prefix = "" if scope is module else f"{scope.name.value}."
            for function in scope.iter_funcdefs():
                names[prefix + function.name.value] = [each.name.value for each in function.get_params()]
                names.setdefault(prefix.rstrip("."), []).append(function.name.value)
    return names
