"""Launches the runs that continue and score a passage, one at a time, and follows them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from PySide6.QtCore import QObject, Signal

from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import ModelInfo, Program
from workbench.state.plain_text import programs
from workbench.state.plain_text.attempt import Attempt
from workbench.state.plain_text.passage import Passage
from workbench.state.tokens.branches import Token
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Hub
from workbench.ui.services.inspector import Inspector


class _Request(NamedTuple):
    scores: bool = False
    debug: bool = False
    cut: int | None = None  # The text is first cut before the token at this position.
    rival: int | None = None  # This token comes first.


class PassageRunner(QObject):
    began = Signal(bool)  # A run is about to change the passage. The flag is set if it generates.
    advanced = Signal(bool)  # The passage may have changed. The flag is set if its earlier tokens have too.
    changed = Signal()  # `busy`, `live` or `last` has changed.

    def __init__(
        self,
        hub: Hub,
        inspector: Inspector,
        debugger: Debugger,
        passage: Passage,
        arguments: Callable[[], dict[str, Any]],
    ) -> None:
        """`arguments` gives those of `generate`, for the model that is loaded."""
        super().__init__(hub)
        self._hub, self._inspector, self._debugger = hub, inspector, debugger
        self._passage, self._arguments = passage, arguments
        self.busy = False  # A run is waiting for its model, or is live.
        self.writing = False  # The run has its prompt, so the user must not edit the passage.
        self.live: Attempt | None = None
        self.last: Attempt | None = None  # This is the last run, until the text is edited.
        self._next: _Request | None = None  # This waits for the live run to stop.
        self._missed = 0
        hub.changed.connect(self._follow)

    @property
    def model(self) -> ModelInfo | None:
        return next(iter(self._hub.session.models.values()), None)

    @property
    def can_retry(self) -> bool:
        return bool(self.last and self.last.given and not self.last.scores)

    def continue_or_stop(self) -> None:
        if self.live:
            self._hub.stop_requested.emit(self.live.run)
        else:
            self._start(_Request())

    def debug(self) -> None:
        self._start(_Request(debug=True))

    def score(self) -> None:
        self._start(_Request(scores=True))

    def retry(self) -> None:
        if self.last and self.can_retry:
            self._start(_Request(cut=self.last.given, rival=self.last.prompt.rival))

    def go_on_from(self, token: Token, rival: int) -> bool:
        """Puts `rival` in the place of a token, and continues. Returns false if the text lacks that token."""
        if not (token.position and self._passage.span_of(token)):
            return False
        request = _Request(cut=token.position, rival=rival)
        if self.live:
            self._next = request
            self._hub.stop_requested.emit(self.live.run)
        else:
            self._start(request)
        return True

    def source(self) -> str:
        """Returns the latest run's program. After an edit, it returns the one that would continue the text."""
        if known := self.live or self.last:
            return known.run.source
        return programs.continuing(self._passage.prompt(self.model), self._arguments())

    def note_edit(self) -> None:
        self.last = None
        self.changed.emit()

    def _start(self, request: _Request) -> None:
        if not self.busy:
            self._hub.notice_ended.emit("run")
            self.busy, self.last = True, None
            self.changed.emit()
            self._hub.spawn(self._launch(request))

    async def _launch(self, request: _Request) -> None:
        text = self._passage.text
        try:
            if not text and request.cut is None:
                raise EngineError("Type some text first.")
            loaded, now = await self._inspector.models.ensure(), self._passage.text
            # The user can go on typing while a model loads. A position then no longer holds.
            if loaded and (now == text or (now and request.cut is None)):
                await self._run(request)
        except EngineDied:
            pass
        except EngineError as error:
            self._hub.complain("run", str(error))
        finally:
            self.busy = self.writing = self.live is not None
            self.changed.emit()

    async def _run(self, request: _Request) -> None:
        self.writing, self._missed = True, self._hub.session.missed
        self.began.emit(not request.scores)
        if request.cut is not None:
            self._passage.cut(request.cut)
        prompt, arguments = self._passage.prompt(self.model, request.rival), self._arguments()
        self._passage.cut_off &= request.scores
        self.advanced.emit(False)
        self.changed.emit()
        source = programs.scoring(prompt) if request.scores else programs.continuing(prompt, arguments)
        program = Program("score.py" if request.scores else "text.py", source.encode())
        breakpoints = self._debugger.breakpoints.of(None, source) if request.debug else None
        run = await self._inspector.launch(program, [], breakpoints)
        self.live = Attempt(run, self._passage, prompt, request.scores)
        if request.debug:
            self._debugger.wanted.emit()
        self._hub.select(run)

    def _follow(self) -> None:
        if not (attempt := self.live):
            return
        replaced = attempt.update()
        if attempt.run.live:
            self.advanced.emit(replaced)
            return
        attempt.finish(missed := self._hub.session.missed != self._missed)
        request, self._next = self._next, None
        self.busy, self.writing, self.live, self.last = False, False, None, attempt
        self.advanced.emit(replaced or missed)
        self.changed.emit()
        if attempt.run.failure:
            self._hub.complain("run", attempt.run.failure.message)
        elif request and not missed:
            self._start(request)
