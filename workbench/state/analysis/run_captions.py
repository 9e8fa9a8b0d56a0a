"""Says in a few words what tells runs apart: their models, their prompts, and the arguments that differ."""

import functools
import itertools
import os
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.protocol.values import ModelInfo
from workbench.state.session.run_state import RunState
from workbench.state.spelling import one_line
from workbench.state.tokens.branches import Token

_READ_TOKENS = 500  # Prompts that differ only after so many tokens get the same words.
_HEAD, _SHOWN = 10, 80  # A text keeps this many characters before an ellipsis, and this many in all.
_DOCSTRING = re.compile(r'\s*(?:#.*\n\s*)*"""\s*(.*?)(?:"""|\n)')  # It takes the first line.


class Caption(NamedTuple):
    model: str
    subject: str  # This has what differs from the program's other runs, and then the prompt.


class _Gist(NamedTuple):
    arguments: tuple[tuple[str, str], ...]
    prompt: str
    source: int  # This is the hash of the program's text.
    seed: int
    purpose: str  # The docstring stands in if the run has neither a prompt nor arguments.


# A run's gist is kept with the edition of its tokens, or with None once further tokens cannot change it.
_gists: weakref.WeakKeyDictionary[RunState, tuple[int | None, _Gist]] = weakref.WeakKeyDictionary()


def captions_of(runs: Sequence[RunState]) -> dict[RunState, Caption]:
    """Captions each run. A run of a sweep, or one that another launched, is not compared with the others."""
    subjects: dict[RunState, str] = {}
    programs: dict[tuple[str, str], list[RunState]] = {}
    for run in runs:
        if run.parent or run.provenance.setting or run.request:
            subjects[run] = _alone(_gist(run))
        else:
            programs.setdefault((run.program, run.entry), []).append(run)
    for alike in programs.values():
        subjects.update(zip(alike, _tell_apart(tuple(map(_gist, alike))), strict=True))
    used = {run: models_of(run) for run in runs}
    files = {(model.name, model.description) for models in used.values() for model in models}
    names = Counter(name for name, _ in files)
    return {
        run: Caption(" + ".join([model_title(each, names[each.name] > 1) for each in models]), subjects[run])
        for run, models in used.items()
    }


def models_of(run: RunState) -> list[ModelInfo]:
    """Returns the models of the run's tokens. If it has none, they are those that were loaded when it began."""
    return [each.model for each in run.tree.vocabularies.values() if each.model] or run.models


def model_title(model: ModelInfo, full: bool = True) -> str:
    """The `full` title has the model's precision, since two quantizations can have one name."""
    return _plain(f"{model.name} ({model.description})" if full else model.name)


_plain = functools.lru_cache(256)(one_line)


def _gist(run: RunState) -> _Gist:
    known = _gists.get(run)
    if not known or known[0] not in (None, run.tree.edition):
        first = next((branch.tokens for branch in run.tree.branches if branch.tokens), [])
        given = list(itertools.takewhile(lambda token: token.kind != "generated", first))
        if len(given) <= 1:  # A text that is scored from its start has only its first token as a prompt.
            scored = (
                [token for token in each.tokens if token.origin == "scored"] for each in run.tree.branches
            )
            given += next(filter(None, scored), [])
        settled = len(given) < len(first) or bool(given and run.tree.generated)
        arguments, docstring = _named(run.arguments), _DOCSTRING.match(run.source or "")
        if not run.component:  # The form spells a name as Python does.
            arguments = tuple((name.replace("-", "_"), value) for name, value in arguments)
        gist = _Gist(arguments, _prompt(given), hash(run.source), run.seed, docstring[1] if docstring else "")
        known = _gists[run] = None if settled else run.tree.edition, gist
    return known[1]


def _prompt(given: Sequence[Token]) -> str:
    """Returns the last message, or else the first filled-in text. A chat's runs all begin with the same turns."""
    stretches = [
        (origin, list(tokens))
        for (kind, origin), tokens in itertools.groupby(given, lambda token: (token.kind, token.origin))
        if kind == "prompt" or origin == "scored"
    ]
    messages = [tokens for origin, tokens in stretches if origin == "message"]
    if not messages and any(token.special and token.origin == "appended" for token in given[1:]):
        return ""  # In a chat that is given as ids, nothing tells the messages from the template's text.
    tokens = messages[-1] if messages else [token for _, each in stretches for token in each]
    return " ".join(b"".join(token.piece for token in tokens[:_READ_TOKENS]).decode(errors="replace").split())


def _named(arguments: list[str]) -> tuple[tuple[str, str], ...]:
    """Pairs each option with its values. A flag has none, and what precedes all options has no name."""
    values: dict[str, list[str]] = {}
    name = ""
    for argument in arguments:
        if argument.startswith("--"):
            name, _, argument = argument[2:].partition("=")
        values.setdefault(name, []).extend(argument.split())
    return tuple((name, " ".join(words)) for name, words in values.items())


def _spelled(name: str, value: str) -> str:
    return f"{name}={value}" if name and value else name or value


def _joined(parts: Iterable[str]) -> str:
    return one_line(" · ".join(part[:_SHOWN] + "…" * (len(part) > _SHOWN) for part in parts if part))


@functools.lru_cache(1024)
def _alone(gist: _Gist) -> str:
    parts = [gist.prompt] if gist.prompt else itertools.starmap(_spelled, gist.arguments)
    return _joined(parts) or _joined([gist.purpose])


@functools.lru_cache(64)
def _tell_apart(gists: tuple[_Gist, ...]) -> list[str]:
    """Returns the subjects of one program's runs. Short values come first, since a narrow list cuts the rest."""
    given = [dict(gist.arguments) for gist in gists]
    names = dict.fromkeys(name for arguments in given for name in arguments)
    values = {name: {arguments.get(name) for arguments in given} for name in names}
    varying = {name: _shortened(filter(None, found)) for name, found in values.items() if len(found) > 1}
    prompts, seeds = _shortened(gist.prompt for gist in gists), Counter(gist[:3] for gist in set(gists))
    subjects = []
    for gist, own in zip(gists, given, strict=True):
        prompt, parts = prompts[gist.prompt], []
        for name, short in varying.items():
            if own.get(name) == gist.prompt != "":
                prompt = short[gist.prompt]
            elif name in own:
                parts.append(_spelled(name, short.get(own[name], "")))
        rest = [] if prompt else [_spelled(*each) for each in gist.arguments if each[0] not in varying]
        seed = f"seed {gist.seed}" * (seeds[gist[:3]] > 1)
        purpose = gist.purpose * (not prompt and not own)
        subjects.append(_joined([seed, *sorted(parts, key=len), prompt, *rest, purpose]))
    return subjects


def _shortened(texts: Iterable[str]) -> dict[str, str]:
    """Skips most of a long start that a text shares with another, so that their difference comes early."""
    ordered = ["", *sorted(set(texts)), ""]
    shared = [len(os.path.commonprefix(pair)) for pair in itertools.pairwise(ordered)]  # noqa: RUF071
    short = {}
    for text, lengths in zip(ordered[1:-1], itertools.pairwise(shared), strict=True):
        same = min(max(lengths), len(text) - 1)
        start = max(text.rfind(" ", 0, same) + 1, text.rfind("/", 0, same) + 1, same - _HEAD)
        short[text] = f"{text[:_HEAD].rstrip()}…{text[start:]}" if start > 2 * _HEAD else text
    return short
