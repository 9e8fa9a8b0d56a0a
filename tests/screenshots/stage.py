"""Opens windows with fresh settings, and keeps the list of scenes."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import qasync
import shiboken6
from PySide6.QtCore import QCoreApplication, QEvent, qInstallMessageHandler
from PySide6.QtWidgets import QApplication
from pytestqt.qt_compat import qt_api
from pytestqt.qtbot import QtBot

from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from tests.conftest import SHARED_HOME
from tests.model_stores import move_home
from tests.support import MODEL
from tests.workbench.ui.conftest import User
from workbench.client.programs import examples
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.shell.window import Window

HERE = Path(__file__).parent
OPTIONS = ModelOptions(threads=1)  # More threads wait for each other on a busy machine.
# The tests' other converted models have temporary names, which the model manager would list.
_SHARED_CACHES = ("runners", "kernels", "llama-converter", "jedi", "models/v1/hub")


class Scene(NamedTuple):
    set_up: Callable
    play: Callable


SCENES = {}


def scene(set_up):
    """Lists a function as the scene of its name. Neighbours with one `set_up` share its window and runs."""

    def add(play):
        SCENES[play.__name__.replace("_", "-")] = Scene(set_up, play)
        return play

    return add


def _print_for_qt(kind, context, text):
    if not text.startswith("This plugin does not support"):  # Offscreen, Qt says so for every window.
        print(text, file=sys.stderr)


@contextmanager
def application():
    """Starts Qt with asyncio riding on it, as pytest-qt and the `qt_loop` fixture do for the tests."""
    qt_api.set_qt_api("pyside6")
    qInstallMessageHandler(_print_for_qt)
    # The default screen is smaller than the window, and popups would be moved into it.
    os.environ["QT_QPA_PLATFORM"] = f"offscreen:configfile={os.path.relpath(HERE / 'screen.json')}"
    loop = qasync.QEventLoop(QApplication([]), already_running=True)
    asyncio.set_event_loop(loop)
    asyncio._set_running_loop(loop)
    yield QtBot(None)
    loop._QEventLoop__is_running = False
    loop.close()
    shiboken6.delete(loop._timer)
    asyncio._set_running_loop(None)
    qInstallMessageHandler(None)


class Stage:
    """A temporary home for one window. `stack` ends all that was started in it."""

    def __init__(self, qtbot, stack):
        self.qtbot, self.stack = qtbot, stack
        self.home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        move_home(stack.enter_context(pytest.MonkeyPatch.context()), self.home)
        for name in _SHARED_CACHES:
            shared, own = SHARED_HOME / "cache" / name, self.home / "pie" / "cache" / name
            shared.mkdir(parents=True, exist_ok=True)
            own.parent.mkdir(parents=True, exist_ok=True)
            own.symlink_to(shared)

    def program(self, name):
        """Returns the path of a copy of one of the scenes' programs, which lies beside the others."""
        return shutil.copytree(HERE / "programs", self.home / "programs", dirs_exist_ok=True) / name

    def open(self, layout, model=MODEL, files=(), place=None, options=OPTIONS):
        window = Window([*map(str, files)], [LoadModel(model)] if model else [], options, (), place)
        self.stack.callback(self._close, window)
        user = User(self.qtbot, window)
        user.fill_laptop_screen()
        user.wait(lambda: user.session.models and not window.banners.shown)
        user.command(f"View: {layout} layout")
        user.command("View: Reset this layout")  # The first layout was made for a larger window.
        return user

    def _close(self, window):
        window.quit()
        QCoreApplication.processEvents()
        self.qtbot.waitUntil(lambda: not asyncio.all_tasks())
        window.deleteLater()
        QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)


def open_file(user, path):
    user.window.hub.open_requested.emit(path)
    user.wait(lambda: user.editor.name == path.name)


def fill_form(user, example, seed=1):
    """Opens an example, and returns the launch form once that shows it."""
    open_file(user, path := examples()[example])
    form = user.window.panel(LaunchPanel)
    user.wait(lambda: form.detail.text() == path.name)
    form.seed.setText(str(seed))
    return form


def start_example(user, example, seed=1):
    fill_form(user, example, seed)
    return user.start_run()


def finish(user):
    """Waits for all runs, none of which may fail."""
    window = user.window
    user.wait(lambda: not (window.launcher.starting or window.hub.sweeps or user.session.live))
    window.hub.changed.emit()
    assert not (failures := [run.failure for run in user.session.runs if run.failure]), failures


def run_example(user, example, seed=1):
    run = start_example(user, example, seed)
    finish(user)
    return run


def scroll_to(user, token, above=2, view=None):
    """Scrolls a text until so many lines are above the token's."""
    view = view or user.window.panel(TokensPanel).view
    user.qtbot.wait(100)  # The view first scrolls to the selection by itself.
    view.verticalScrollBar().setValue(view.flow.row_of(view.text.locate(token)) - above)


def generated(run, branch=0):
    return [
        token
        for token in run.tree.branches[branch].tokens
        if token.origin != "template" and token.distribution
    ]


def token_of(run, text, branch=0):
    """Returns the last token with this text."""
    return [token for token in run.tree.branches[branch].tokens if token.piece == text.encode()][-1]
