"""Adds the tokens of one generation to its context: drawn, drafted, healed or forced."""

import json
from collections.abc import Mapping
from typing import Any

from wit_world.imports import contexts

from inferlet import _checks, _drafts, _host, _loop
from inferlet._options import Options
from inferlet._random import Stream
from inferlet._sequence import Caller, Chosen, Sequence


class Drawer:
    def __init__(self, sequence: Sequence, options: Options, caller: Caller) -> None:
        self.healed: list[int] = []  # The first token of the text stands where these of the prompt stood.
        self._sequence, self._options, self._caller = sequence, options, caller
        self._claims = sequence.claim().open_turn(caller).claims
        self._random = sequence.random if options.seed is None else Stream("seed", options.seed)
        self._first = len(sequence.tokens)  # This is the index of the text's first token.
        self._shaped = False
        self._repeats = False  # The engine's last `sample` had the present rules.
        self._drafted: tuple[_drafts.Tree, list[int], list[int]] | None = None

    def check_untouched(self) -> None:
        self._sequence.check_free()
        if self._sequence.claims != self._claims:
            raise RuntimeError("this context was used while it was streaming; use a fork() of it for that")

    def shape(self, rules: Mapping[str, Any], healed: list[int] | None = None) -> None:
        """Sets the rules for the next draws. The text drawn must begin with that of the `healed` tokens."""
        self._shaped, self._repeats = bool(rules or healed), False
        if self._shaped:
            self.check_untouched()
            _host.call(contexts.shape, self._sequence.handle, json.dumps(rules), healed or [])

    async def draw(self, stride: int, left: int, drafting: bool = True) -> Chosen:
        """Draws up to `stride` tokens, or as many of the `left` as the drafter has guessed."""
        self.check_untouched()
        sequence, options, caller = self._sequence, self._options, self._caller
        chosen: Chosen
        if drafting and options.drafter is not None:
            chosen = await self._speculate(left)
        else:
            uniforms = self._random.peek(min(stride, left))
            again = None
            if stride == 1 and self._repeats:
                again = _loop.directly(contexts.sample_again, sequence.handle, uniforms[0])
            if isinstance(again, list):
                chosen = again
            else:
                settings = options.sampler, self._shaped, uniforms, min(left, _checks.U32)
                ticket = await sequence.ticket(contexts.sample, *settings, caller)
                chosen = await sequence.growth(ticket, caller, keep_unseen=stride > 1)
                self._repeats = True
        sequence.mirror(chosen)
        self._random.consume(len(chosen))
        return chosen

    async def review(self) -> None:
        """Tells the drafter how its last guesses did."""
        drafted, self._drafted = self._drafted, None
        if drafted:
            await _drafts.review(self._options.drafter, *drafted)

    def take_back(self, count: int, unseen: int = 0) -> None:
        """Removes the last tokens. The last `unseen` of them decided nothing, so their numbers serve again."""
        sequence = self._sequence
        self._random.put_back(unseen)
        if count:
            self._truncate(len(sequence.tokens) - count)
        if self.healed and len(sequence.tokens) <= self._first:
            healed, self.healed = self.healed, []
            sequence.append(healed, self._caller)

    async def force(self, text: str, most: int = _checks.U32) -> Chosen:
        """Adds raw text, in `most` tokens at most."""
        self.check_untouched()
        tokens = _host.call(contexts.tokenize_next, self._sequence.handle, text)[:most] if text else []
        return await self._sequence.force(tokens, self._caller) if tokens else []

    def skip(self, count: int) -> None:
        """Uses up the random numbers of so many draws."""
        self._random.peek(count)
        self._random.consume(count)

    async def heal(self, rules: Mapping[str, Any], count: int, size: int) -> Chosen:
        """Draws the last `count` tokens again, which spell `size` bytes. It leaves `rules` set.

        Returns the token that reaches past those bytes, if one does, with only its new bytes.
        """
        sequence, has_grammar = self._sequence, "grammar" in rules
        keep = len(sequence.tokens) - count
        removed, owed = sequence.tokens[keep:], size
        self._truncate(keep)
        try:
            while owed > 0:
                # A grammar takes the text as its own start, and so it is set only once.
                if (done := len(sequence.tokens) - keep) == 0 or not has_grammar:
                    self.shape(rules, removed[done:])
                ((token, logprob, piece),) = await self.draw(1, 1, drafting=False)
                owed -= len(piece)
        except BaseException:  # Neither an error nor a cancellation may cost the prompt its end.
            if not sequence.closed:
                self._truncate(keep)
                sequence.append(removed, self._caller)
            raise
        if not has_grammar:
            self.shape(rules)
        self._repeats = False
        if not owed:
            return []
        self._first = len(sequence.tokens) - 1
        covered = piece[:owed].encode("latin-1").decode(errors="ignore")
        is_same_path = sequence.tokens[keep:-1] == removed[:done]
        self.healed = removed[done:] if is_same_path else sequence.model.tokenize(covered, continues=True)
        return [(token, logprob, piece[owed:])]

    def _truncate(self, length: int) -> None:
        """Where a template opens an answer without a token, a rewind to its start also takes back its opening."""
        self._sequence.truncate(length, self._caller)
        self._sequence.open_turn(self._caller)

    async def _speculate(self, left: int) -> Chosen:
        sequence, options, random, caller = self._sequence, self._options, self._random, self._caller
        drafts = await _drafts.ask(options.drafter, sequence.spelled(), sequence.model.vocab_size)
        self.check_untouched()
        tree, settings = _drafts.Tree(drafts, left - 1), (options.sampler, self._shaped)
        try:
            nodes = tree.tokens, tree.parents
            ticket = _host.call(
                contexts.verify, sequence.handle, *settings, random.peek(tree.depth + 1), nodes, caller
            )
        except _host.Shortfall:  # guesses are not worth waiting for
            tree = _drafts.Tree(drafts, 0)
            ticket = await sequence.ticket(contexts.verify, *settings, random.peek(1), ([], []), caller)
        outcome: tuple[Chosen, list[int]] = await sequence.growth(ticket, caller, keep_unseen=False)
        chosen, predictions = outcome
        self._drafted = tree, [each[0] for each in chosen], predictions
        return chosen
