"""Holds a paused run's pending draws and messages, and lets the user change them."""

from collections import deque
from typing import Any, Literal

from engine.protocol import events
from engine.protocol.commands import Resume
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_MESSAGE
from engine.resources.pool import Exhausted
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import PendingDraw, PendingMail
from engine.runtime.runs.run import Run

_MOST_HELD = 256  # With this many items waiting, no more messages are taken, and draws lose their logits.

HeldItem = PendingDraw | PendingMail


def quote(text: str) -> str:
    return repr(text[:80]) + "…" * (len(text) > 80)


def note_intervention(
    run: Run, kind: Literal["token", "message", "variable"], text: str, token: int | None = None
) -> None:
    run.events.emit(events.Intervened(kind, text, run.tape.length, token))


class HeldItems:
    def __init__(self, run: Run) -> None:
        self.shown: HeldItem | None = None  # The run has stopped for this item.
        self.waiting: deque[HeldItem] = deque()  # These items came after it.
        self._run = run

    @property
    def crowded(self) -> bool:
        return len(self.waiting) >= _MOST_HELD

    def show(self, item: HeldItem) -> None:
        self.shown = self._kept(item)

    def add(self, item: HeldItem) -> None:
        self.waiting.append(self._kept(item))

    def first_draw(self, draw_id: int) -> PendingDraw | None:
        draws = (item for item in self.waiting if isinstance(item, PendingDraw))
        return next((draw for draw in draws if draw.draw_id == draw_id), None)

    def halt_fields(self) -> dict[str, Any]:
        if isinstance(shown := self.shown, PendingDraw):
            candidate, model = shown.candidate, self._run.resources.model(shown.candidate.model)
            self._run.events.spell_out(model, (candidate.choice or candidate.distribution).ids)
            return {"candidate": candidate}
        return {"message": shown.message} if shown else {}

    def intervene(self, move: Resume) -> None:
        """Applies the user's change to the shown item. If it raises EngineError, nothing has changed."""
        if move.force is not None:
            self._force(move.force)
        if move.drop or move.message is not None:
            self._edit(None if move.drop else move.message)

    def release_shown(self, move: Resume) -> None:
        shown, self.shown = self.shown, None
        if isinstance(shown, PendingMail) and move.drop:
            self._let_go(shown)
        elif shown:
            self.release(shown, move.message)

    def release(self, item: HeldItem, text: str | None = None, notify: bool = True) -> None:
        run = self._run
        if isinstance(item, PendingMail):
            self._let_go(item)
            try:
                item.deliver(item.text if text is None else text)
            except Exhausted as error:
                run.events.emit(events.Notice(f"A message that the debugger held is lost: {error}."))
        elif item.is_wanted():
            if item.forced and item.token is not None:
                spelled = run.resources.model(item.candidate.model).tokenizer.decode([item.token])
                fate = "forced" if item.candidate.choice else "given all the probability in a distribution"
                note_intervention(run, "token", f"The token {quote(spelled)} was {fate}.", item.token)
            run.tape.add(tape.Pick(item.draw_id, item.token, item.task, item.handle, item.forced))
            item.proceed(item)
            if notify:
                run.waiter.notify()

    def _kept(self, item: HeldItem) -> HeldItem:
        if isinstance(item, PendingDraw) and item.logits is not None and item.logits.base is not None:
            item.logits = None if self.crowded else item.logits.copy()
        elif isinstance(item, PendingMail) and item.arrivals and item.entry is None:
            item.entry = self._run.tape.length
            self._run.tape.add(tape.Held(list(item.arrivals)))
        return item

    def _let_go(self, mail: PendingMail) -> None:
        if mail.entry is not None:
            self._run.tape.add(tape.Passed(mail.entry))

    def _force(self, token: int) -> None:
        if not isinstance(draw := self.shown, PendingDraw):
            raise EngineError("The run is not holding a token. Step by token first.")
        model, differs = self._run.resources.model(draw.candidate.model), token != draw.token
        try:
            model.backend.check_tokens([token])
            draw.replace(token)
        except ValueError as error:
            raise EngineError(f"That token cannot be forced: {error}.") from None
        draw.forced |= differs
        self._run.events.spell_out(model, [token])

    def _edit(self, text: str | None) -> None:
        if not (isinstance(mail := self.shown, PendingMail) and mail.message):
            raise EngineError("The run is not holding a message. Step by message first.")
        if len(text or "") > MAX_MESSAGE:
            raise EngineError(f"A message can have at most {MAX_MESSAGE:,} characters.")
        if text != mail.text:
            what = f"The {'incoming' if mail.message.incoming else 'outgoing'} message {quote(mail.text)}"
            fate = "dropped" if text is None else f"changed to {quote(text)}"
            note_intervention(self._run, "message", f"{what} was {fate}.")
