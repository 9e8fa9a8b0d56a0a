"""Runs a panel's question to the model in the background, one question at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from PySide6.QtWidgets import QToolButton

from engine.protocol.errors import EngineError
from workbench.state.analysis.recipes import Unrepeatable
from workbench.ui.hub import Action, Hub
from workbench.ui.widgets.basic import configure, no_mnemonic

_T = TypeVar("_T")
_PATIENCE = 0.3  # For this many seconds after a new question, a panel may keep showing the last answer.


class Unavailable(Exception):
    """Says why a question has no answer. `action` is a button that would help, if there is one."""

    def __init__(self, text: str, action: Action | None = None) -> None:
        super().__init__(text)
        self.action = action


class Inquiry(Generic[_T]):
    def __init__(self, hub: Hub) -> None:
        self.answer: _T | None = None
        self.problem: Unavailable | None = None
        self._hub = hub
        self._asked: object = None
        self._since = 0.0
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._task is not None

    @property
    def just_asked(self) -> bool:
        return self.busy and time.monotonic() - self._since < _PATIENCE

    def ask(self, key: object, work: Callable[[], Awaitable[_T]]) -> None:
        """Starts `work` if `key` is new. A failed question is asked again once the loaded models change."""
        models = self._hub.session.loads, len(self._hub.session.models)
        if self._asked == (key, models) or (self.answer is not None and self._asked == (key,)):
            return
        since = self._since if self.busy else time.monotonic()
        self.cancel()
        self._asked, self._since = (key, models), since
        self._task = self._hub.spawn(self._await(key, work))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self.answer = self.problem = self._asked = self._task = None

    async def _await(self, key: object, work: Callable[[], Awaitable[_T]]) -> None:
        timer = asyncio.get_running_loop().call_later(_PATIENCE, self._hub.touch)
        try:
            self.answer, self._asked = await work(), (key,)
        except Unavailable as problem:
            self.problem = problem
        except (EngineError, Unrepeatable) as error:
            self.problem = Unavailable(str(error))
        finally:
            timer.cancel()
            if self._task is asyncio.current_task():
                self._task = None
        self._hub.changed.emit()


class Remedy(QToolButton):
    """A button that offers the action of an inquiry's problem. It is hidden while there is none."""

    def __init__(self, inquiry: Inquiry[Any]) -> None:
        super().__init__()
        configure(self, objectName="small")
        self._inquiry = inquiry
        self.clicked.connect(lambda: self._action[1]() if self._action else None)

    @property
    def _action(self) -> Action | None:
        return self._inquiry.problem.action if self._inquiry.problem else None

    def refresh(self) -> None:
        self.setVisible(self._action is not None)
        self.setText(no_mnemonic(self._action[0]) if self._action else "")
