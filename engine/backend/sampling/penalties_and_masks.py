"""Changes logits before the temperature applies: first bias, penalties and DRY, then a mask or a grammar."""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs

from engine.backend.sampling.dry import Repeats
from engine.backend.text.grammar import Impasse, Kind, Matcher
from engine.protocol.values import Dry, Sampler
from engine.scheduler.work import EMBEDDED, Floats, Mask

_LARGEST = 1e30  # Logits are clipped to this, so that no later step overflows single precision.
_Breakers = Annotated[list[Annotated[str, Meta(min_length=1, max_length=100)]], Meta(max_length=100)]


class Rules(Struct, frozen=True):
    bias: dict[int, float] = {}
    banned: list[int] = []
    allowed: list[int] | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: tuple[Kind, str] | None = None
    # The text may follow this grammar of tool calls in place of `grammar`. Alone, it holds once a call begins.
    calls: str | None = None
    dry: Dry | None = None
    dry_breakers: _Breakers = []

    def joined(self, sampler: Sampler) -> Sampler:
        """Returns the sampler with these rules' settings, as a draw uses and records them."""
        names = "repetition_penalty", "frequency_penalty", "presence_penalty", "dry"
        settings = {name: getattr(self, name) for name in names}
        return structs.replace(sampler, **settings, biased=len(self.bias), constraint=self.constraint)

    @property
    def constraint(self) -> str | None:
        if self.grammar:
            return self.grammar[0]
        if self.calls:
            return "grammar"
        return "mask" if self.banned or self.allowed is not None else None


class Shaper:
    """Applies the rules of one generation, a token at a time. Only one thread may draw with it."""

    def __init__(
        self, rules: Rules, pieces: list[bytes], context: Sequence[int], matcher: Matcher | None
    ) -> None:
        self.rules = rules
        # DRY lowered these tokens from these logits at the latest draw.
        self.before_dry: dict[int, float] = {}
        looks_back = rules.dry or rules.repetition_penalty != 1
        spelled = [token for token in context if token != EMBEDDED] if looks_back else []
        self._repeats = Repeats(rules.dry, rules.dry_breakers, pieces, spelled) if rules.dry else None
        self._matcher = matcher
        self._lock = threading.Lock()  # A guest can ask `is_complete` while a draw is under way.
        # If the token at this index begins with a space, that space is no part of the constrained text.
        self.spaced_at = len(context) if matcher and matcher.spaced else None
        self._seen = set(spelled) if rules.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()  # Only this generation's own tokens are counted.
        self._allowed: Mask | None = None
        self._latest: int | None = None  # This token counts only at the next draw, so it can be replaced.
        self._choice: Mask | None = None  # These tokens were allowed at the latest draw.
        if rules.banned or rules.allowed is not None:
            self._allowed = np.full(len(pieces), rules.allowed is None)
            self._allowed[rules.allowed or []] = True
            self._allowed[rules.banned] = False

    def apply(self, logits: Floats) -> tuple[Floats, Mask | None]:
        """Returns the logits after the rules, and the allowed tokens. Raises Impasse if there are none."""
        with self._lock:
            self._count_latest()
            shaped = self._changed(logits)
            allowed = self._matcher.allowed() if self._matcher else self._allowed
        if allowed is None:
            return shaped, None
        if self._allowed is not None:
            allowed = allowed & self._allowed
        if not allowed.any():
            raise Impasse("allowed, logit_bias and the grammar together leave no token that may come next")
        self._choice = allowed
        return np.where(allowed, shaped, -np.inf), allowed

    def is_complete(self, stop_ids: Sequence[int]) -> bool:
        """Returns whether the grammar allows nothing but the end. That takes no logits."""
        if not self._matcher:
            return False
        with self._lock:
            self._count_latest()
            try:
                allowed = self._matcher.allowed()
            except Impasse:
                return False
        return bool(0 < np.count_nonzero(allowed) == np.count_nonzero(allowed[list({*stop_ids})]))

    def _changed(self, logits: Floats) -> Floats:
        rules = self.rules
        penalised = rules.frequency_penalty or rules.presence_penalty or rules.repetition_penalty != 1
        if not (rules.bias or penalised or self._repeats):
            return logits
        shaped = logits.copy()

        def change(tokens: Iterable[int], factor: float, amounts: object) -> None:
            ids = np.fromiter(tokens, np.intp)
            old = shaped[ids].astype(np.float64)
            new = np.where(old > 0, old / factor, old * factor) + np.asarray(amounts)
            shaped[ids] = np.where(np.isfinite(old), new.clip(-_LARGEST, _LARGEST), old)

        with np.errstate(all="ignore"):
            change(rules.bias, 1, list(rules.bias.values()))
            if rules.repetition_penalty != 1:
                change(self._seen, rules.repetition_penalty, 0)
            counts = np.fromiter(self._counts.values(), np.float64)
            change(self._counts, 1, -(counts * rules.frequency_penalty + rules.presence_penalty))
            if self._repeats:
                tokens, amounts = self._repeats.penalties()
                self.before_dry = dict(zip(tokens, shaped[tokens].tolist(), strict=True))
                change(tokens, 1, -amounts)
        return shaped

    def lists_out(self, token: int) -> bool:
        """Returns whether the `allowed` or `banned` list bars the token, whatever the grammar says."""
        return self._allowed is not None and not self._allowed[token]

    def consume(self, token: int) -> None:
        """Notes the token drawn after `apply`. A second call replaces it. Raises ValueError if barred."""
        if self._choice is not None and not self._choice[token]:
            raise ValueError(f"the generation's {self.rules.constraint} does not allow that token here")
        self._latest = token

    def _count_latest(self) -> None:
        token, self._latest = self._latest, None
        if token is not None:
            self._seen.add(token)
            self._counts[token] += 1
            if self._repeats:
                self._repeats.add(token)
            if self._matcher:
                self._matcher.consume(token)
