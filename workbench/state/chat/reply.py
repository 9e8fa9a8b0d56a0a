"""Folds the run of a chat program into the turn that it writes."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from workbench.client.chat import Answer
from workbench.state.chat.picks import Candidate, Pick, Places, pack, tokens_so_far, tokens_with, unpack
from workbench.state.chat.tree import Ending, Origin, Speed, Turn, new_id
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Branch, Token


def with_rival(turn: Turn, index: int, rival: Candidate) -> Turn:
    """Returns the beginning of an alternative, which has `rival` in the place of the turn's token `index`."""
    picks = unpack(turn.picks)
    old, places = picks[index], Places(picks, turn.reasoning, turn.content)
    logprob = math.log(rival.probability) if rival.probability else None
    picks[index:] = [Pick(rival.id, rival.piece, logprob, old.rivals, yours=True)]

    def before(text: str, owners: Sequence[int | None]) -> str:
        later = (at for at, owner in enumerate(owners) if owner is not None and owner >= index)
        return text[: next(later, len(text))]

    reasoning, content = before(turn.reasoning, places.reasoning), before(turn.content, places.content)
    return Turn(
        parent=turn.parent,
        role="assistant",
        content=content * (reasoning == turn.reasoning),
        reasoning=reasoning,
        origin=turn.origin,
        ids=[pick.id for pick in picks],
        picks=pack(picks),
    )


def spelled_rival(turn: Turn, index: int, rival: Candidate) -> Turn:
    """Returns the same beginning as `with_rival`, but as text."""
    begun = replace(with_rival(turn, index, rival), ids=[], picks=b"")
    text = rival.piece.decode(errors="ignore")
    if begun.reasoning != turn.reasoning:
        return replace(begun, reasoning=begun.reasoning + text)
    return replace(begun, content=begun.content + text)


def successor(turn: Turn) -> Turn:
    """Returns a copy to go on with. It has an id of its own, since two windows may continue one turn."""
    return replace(turn, id=new_id(), note="")


class Reply:
    """An answer that is being written. It goes on from `beginning`, which is empty for a new answer."""

    def __init__(self, beginning: Turn) -> None:
        self.beginning = replace(beginning, ending="unfinished")
        self._original = beginning
        self.answer = Answer()
        self.run: RunState | None = None
        self.tokens: list[Token] = []
        self._given = unpack(beginning.picks)
        self._picks: dict[Token, Pick] = {}
        self._seen = 0, 0

    def begin(self, origin: Origin, spelled: Turn | None = None) -> None:
        """Notes how the run will generate.

        The tokens of another model or template are dropped. Their text stays, or that of `spelled`.
        """
        if (old := self.beginning.origin) and not old.shares_tokens_with(origin):
            text, self._given = spelled or self.beginning, []
            self.beginning = replace(
                self.beginning, content=text.content, reasoning=text.reasoning, ids=[], picks=b""
            )
        self.beginning = replace(self.beginning, origin=origin)

    def progress(self) -> Turn | None:
        """Returns the turn as it stands, or None if it has not grown since the last call."""
        seen = len(self.answer.parts), self.run.tree.generated if self.run else 0
        if not self.run or seen == self._seen:
            return None
        self._seen, self.tokens = seen, tokens_so_far(self.run)
        self.picks()  # The cost of listing the rivals is spread over the answer.
        return self._turn()

    def picks(self) -> list[Pick]:
        """The tokens of the beginning keep the rivals that they had when they were drawn."""
        kept = 0
        while kept < min(len(self._given), len(self.tokens)) and self._given[kept].id == self.tokens[kept].id:
            kept += 1
        for token in self.tokens[kept:]:
            if token not in self._picks:
                self._picks[token] = Pick.of(token)
        return self._given[:kept] + [self._picks[token] for token in self.tokens[kept:]] or self._given

    def with_tokens(self, turn: Turn) -> Turn:
        """Adds the tokens that spell the text of a turn from `progress`, so that it can be stored."""
        if not self.tokens:
            return turn
        picks = self.picks()
        picks = picks[: Places(picks, turn.reasoning, turn.content).needed]
        return replace(turn, ids=[pick.id for pick in picks], picks=pack(picks))

    def finished(self, problem: str = "") -> Turn:
        """Returns the turn as it is stored. Call this when the run has ended, or to stop waiting for it."""
        answer, run = self.answer, self.run
        problem = problem or answer.problem
        site, origin = (
            run and run.failure and (run.failure.module_site or run.failure.site),
            self.beginning.origin,
        )
        if site and origin and origin.program:
            problem = f"{site.file}, line {site.line}: {problem}"
        ending: Ending = "failed" if problem else answer.finish_reason or "stopped"
        if run:
            self.tokens = tokens_with(run, answer.ids) if answer.finish_reason else tokens_so_far(run)
        if answer.finish_reason:
            turn = replace(self._turn(), ids=answer.ids, picks=pack(self.picks() if self.tokens else []))
        elif self._has_added():
            turn = self.with_tokens(self._turn())
        else:  # What the turn began with is still the work of its former author.
            turn = self.beginning if self._original.empty else self._original
        note = "\n".join(filter(None, [problem, *dict.fromkeys(answer.notices)]))
        return replace(turn, ending=ending, note=note)

    def _has_added(self) -> bool:
        """Returns whether the run has gone on from the beginning's text."""
        answer, old = self.answer, self.beginning
        content, before = answer.content.strip(), old.content.strip()
        longer = len(content) > len(before) or len(answer.reasoning.strip()) > len(old.reasoning.strip())
        return bool(answer.tool_calls) or (longer and content.startswith(before) and self._has_caught_up())

    def _has_caught_up(self) -> bool:
        """The program first repeats the beginning. Until it has, the turn keeps the text that it began with."""
        answer, old = self.answer, self.beginning
        length = len(answer.reasoning.strip()) + len(answer.content.strip())
        return bool(answer.finish_reason) or length >= max(
            len(old.reasoning.strip() + old.content.strip()), 1
        )

    def _turn(self) -> Turn:
        answer = self.answer
        if not (self._has_caught_up() or answer.tool_calls):
            return self.beginning
        texts = {"reasoning": answer.reasoning, "content": answer.content, "tool_calls": answer.tool_calls}
        return replace(self.beginning, **texts, speed=self._speed(), ids=[], picks=b"")

    def _speed(self) -> Speed | None:
        drawn = [token for token in self.tokens if token.odds.distribution]
        if not (drawn and self.run):
            return None
        first, seconds, reused = drawn[0], drawn[-1].time - drawn[0].time, 0
        branch: Branch | None = first.branch
        while branch:
            reused, branch = reused + branch.reused, branch.parent
        paused = any(token.delayed for token in drawn)
        rate = (len(drawn) - 1) / seconds if seconds > 0 and not paused else 0
        wait = 0 if self.run.debugged else first.time - self.run.started
        return Speed(len(drawn), rate, wait, first.position, reused, len(self.tokens))
