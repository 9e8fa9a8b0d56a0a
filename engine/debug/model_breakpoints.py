"""Checks breakpoints on tokens, messages, pages and host calls. A check returns any reason to stop."""

import difflib
import math
from collections.abc import Callable, Collection
from typing import Any

import regex

from engine.protocol import events
from engine.protocol.debugging import Candidate, HeldMessage, ModelBreakpoint, Trigger
from engine.protocol.values import Distribution
from engine.runtime.contexts.context import Context
from engine.runtime.reporting.debug_hooks import chance_of
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel

MAX_PATTERN = 1000
MAX_REPEAT = 1000  # The regex compiler unrolls a counted repeat.
_MATCH_SECONDS = 0.1  # Patterns run on the thread that all guests share.
_TAIL = 256  # A pattern can look back this many tokens.
_RANGES = {"entropy": math.inf, "probability": 1.0, "pages": math.inf}


class TooSlow(Exception):
    """A pattern took too long and has been switched off. The text says which."""


def parse(point: ModelBreakpoint, calls: Collection[str]) -> Any:
    """Returns the breakpoint's value as a number, a text or a pattern. Raises ValueError if it is invalid."""
    trigger, value = point.trigger, point.value
    if not value or len(value) > MAX_PATTERN:
        raise ValueError(f"it needs a value of 1 to {MAX_PATTERN:,} characters")
    if trigger in _RANGES:
        try:
            number = float(value)
        except ValueError:
            raise ValueError(f"{value!r} is not a number") from None
        if not 0 <= number <= _RANGES[trigger]:
            raise ValueError(f"{value} is not {'from 0 to 1' if trigger == 'probability' else '0 or more'}")
        return number
    if trigger == "call" and value not in calls:
        close = difflib.get_close_matches(value, calls, 1, 0.4)
        raise ValueError(f"there is no host call {value!r}" + (f"; is it {close[0]}?" if close else ""))
    if trigger in ("call", "token"):
        return value
    if math.prod(max(int(count), 1) for count in regex.findall(r"\{(\d+)[,}]", value)) > MAX_REPEAT:
        raise ValueError(f"the pattern's counted repeats multiply to more than {MAX_REPEAT:,}")
    try:
        return regex.compile(value)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ValueError(f"the pattern is not valid: {error}") from None


class ModelBreakpoints:
    """Any check may raise TooSlow."""

    def __init__(self, run: Run, calls: Collection[str]) -> None:
        self._run = run
        self._calls = calls
        self._set: dict[Trigger, list[Any]] = {}
        contexts = (each for each in run.handles.values() if isinstance(each, Context))
        self._texts = {each.id: (each.model, each.tokens.tolist()) for each in contexts}
        # For each context, this has its length at the last read, and the distribution that was read.
        self._read: dict[int, tuple[int, Distribution]] = {}
        self._pages = 0

    def set(self, points: list[ModelBreakpoint]) -> None:
        self._set = {}
        for point in points:
            try:
                parsed = parse(point, self._calls)
            except ValueError as error:
                text = f"The {point.trigger} breakpoint is ignored: {error}."
                self._run.events.warn_once(repr(point), text)
            else:
                self._set.setdefault(point.trigger, []).append(parsed)

    def is_call(self, label: str) -> bool:
        return label in self._set.get("call", ())

    def of_candidate(self, candidate: Candidate) -> str | None:
        if not self._set:
            return None
        if choice := candidate.choice:
            model, tokens = self._run.engine.models[candidate.model], self._texts.get(candidate.context)
            before = tokens[1][max(candidate.length - _TAIL, 0) : candidate.length] if tokens else []
            if reason := self._of_token(model, before, choice.token, math.exp(choice.logprob)):
                return reason
        entropy = candidate.distribution.entropy
        if any(entropy > limit for limit in self._set.get("entropy", ())):
            return f"The entropy is {entropy / math.log(2):.2f} bits ({entropy:.2f} nats)."
        return None

    def of_message(self, message: HeldMessage) -> str | None:
        if message.topic is not None and (pattern := self._matching("topic", message.topic)):
            return f"The topic matches {pattern}."
        pattern = self._matching("message", message.text)
        return pattern and f"The message matches {pattern}."

    def of_event(self, event: events.Event) -> str | None:
        """Checks an event. It must see all of the run's events, since it follows the contexts by them."""
        texts = self._texts
        match event:
            case events.TokenChosen() if event.context in texts:
                texts[event.context][1].append(event.choice.token)
            case events.TokensAdded() if event.context in texts:
                return self._of_added(event)
            case events.DistributionRead() if event.context in texts:
                self._read[event.context] = event.length or len(texts[event.context][1]), event.distribution
            case events.Rewound() if event.context in texts:
                del texts[event.context][1][-event.count :]
            case events.ContextOpened():
                length = event.length
                shared = texts[event.parent][1][:length] if event.parent in texts else [0] * length
                texts[event.context] = self._run.engine.models[event.model], shared
                if event.parent in self._read:
                    self._read[event.context] = self._read[event.parent]
            case events.ContextClosed():
                texts.pop(event.context, None)
                self._read.pop(event.context, None)
            case events.PagesChanged() | events.ResourcesChanged() if "pages" in self._set:
                before, resources = self._pages, self._run.resources
                self._pages = sum(len(resources.pages_in(model)) for model in resources.models)
                if any(before <= limit < self._pages for limit in self._set["pages"]):
                    return f"The run holds {self._pages:,} pages."
        return None

    def _of_added(self, event: events.TokensAdded) -> str | None:
        """Checks appended tokens. A guest that samples for itself shows its choice only by appending it."""
        model, tokens = self._texts[event.context]
        length, (read_at, distribution) = len(tokens), self._read.get(event.context, (-1, None))
        tokens += event.tokens
        if not self._set or event.origin != "appended":
            return None
        for index in range(length, min(len(tokens), length + _TAIL)):
            chance = chance_of(tokens[index], distribution) if distribution and index == read_at else None
            if reason := self._of_token(model, tokens[max(index - _TAIL, 0) : index], tokens[index], chance):
                return reason
        return None

    def _of_token(
        self, model: ServedModel, before: list[int], token: int, chance: float | None
    ) -> str | None:
        def text(tokens: list[int]) -> str:
            return model.tokenizer.to_bytes([each for each in tokens if each >= 0]).decode(errors="ignore")

        piece = text([token])
        if any(wanted in (piece, piece.strip(" "), f"#{token}") for wanted in self._set.get("token", ())):
            return f"The token is {piece!r}."
        if chance is not None and any(chance < limit for limit in self._set.get("probability", ())):
            return f"The token {piece!r} has a probability of {chance:.3g}."
        if "text" in self._set:
            old = len(text(before))
            if pattern := self._matching("text", text([*before, token]), lambda match: match.end() > old):
                return f"With {piece!r}, the text matches {pattern}."
        return None

    def _matching(
        self, trigger: Trigger, text: str, counts: Callable[[Any], bool] = lambda _: True
    ) -> str | None:
        for pattern in self._set.get(trigger, ()):
            try:
                if any(map(counts, pattern.finditer(text, timeout=_MATCH_SECONDS))):
                    return str(pattern.pattern)
            except TimeoutError:
                self._set[trigger].remove(pattern)
                raise TooSlow(
                    f"The pattern {pattern.pattern} took more than {_MATCH_SECONDS} s, and is switched off."
                ) from None
        return None
