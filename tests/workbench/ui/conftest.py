import asyncio
from contextlib import ExitStack

import psutil
import pytest
import qasync
import shiboken6
from PySide6.QtCore import QCoreApplication, QEvent, QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QHelpEvent, QTextDocumentFragment
from PySide6.QtWidgets import QFileDialog, QLineEdit, QMessageBox, QToolTip

from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from tests.support import PATIENCE, alive
from tests.workbench.server.support import Server
from workbench.remote.addresses import Target
from workbench.ui.panels.console import ConsolePanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.shell.window import Window

OPTIONS = ModelOptions(kv_tokens=2048, kv_type="f32")


def cells(table, title):
    """What a column shows."""
    column = [each.title for each in table.columns].index(title)
    return [table.model().index(row, column).data() for row in range(len(table.rows))]


def text_of(tokens):
    return b"".join(token.piece for token in tokens).decode(errors="replace")


class User:
    """Does things to a real window, with a real engine behind it."""

    def __init__(self, qtbot, window):
        self.qtbot = qtbot
        self.window = window
        self.session = window.hub.session
        window.show()
        window.resize(1366, 768)
        window.activateWindow()

    def wait(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=PATIENCE * 1000)
        return condition()

    @property
    def editor(self):
        return self.wait(lambda: self.window.editors.current)

    @property
    def console(self):
        return self.window.panel(ConsolePanel)

    def fill_laptop_screen(self):
        """The offscreen platform maximizes the window, to a screen of 800x800."""
        self.wait(lambda: self.editor)
        self.window.showNormal()
        self.qtbot.wait(20)
        self.window.resize(1366, 768)
        self.qtbot.wait(20)

    def banner(self, topic):
        return self.wait(lambda: self.window.banners.shown.get(topic))

    def command(self, name):
        self.window.commands.actions[name].trigger()

    def click(self, widget, point=None):
        self.qtbot.mouseClick(widget, Qt.MouseButton.LeftButton, pos=point or widget.rect().center())

    def press(self, widget, key, modifiers=Qt.KeyboardModifier.NoModifier):
        self.qtbot.keyClick(widget, key, modifiers)

    def start_run(self, source=None):
        editor, before, button = self.editor, self.window.hub.selection.run, self.window.commands.run_button
        if source:
            editor.replace_text(source)
        self.wait(button.isEnabled)
        self.click(button)
        self.wait(lambda: self.window.hub.selection.run is not before)
        return self.window.hub.selection.run

    def run(self, source=None):
        run = self.start_run(source)
        self.wait(lambda: not run.live)
        self.window.hub.changed.emit()  # without waiting for the next frame
        return run

    def point_of(self, view, token):
        """Scrolls it into view."""
        if hasattr(view, "flow"):
            view.reveal(view.flow.row_of(view.text.locate(token)))
        else:
            view.reveal(token)
        return view.rect_of(token).center()

    def click_token(self, token, view=None):
        self.window.hub.changed.emit()  # the frame that shows it may not have come yet
        view = view or self.window.panel(TokensPanel).view
        self.click(view.viewport(), self.point_of(view, token))

    def hover(self, view, token):
        """The tooltip, as it reads."""
        point = self.point_of(view, token)
        event = QHelpEvent(QEvent.Type.ToolTip, point, view.viewport().mapToGlobal(point))
        QCoreApplication.sendEvent(view.viewport(), event)
        return QTextDocumentFragment.fromHtml(QToolTip.text()).toPlainText()

    def show(self, kind):
        """Bring a panel's tab to the front."""
        panel = self.window.panel(kind)
        self.window.layouts.reveal(panel.title)
        self.wait(lambda: panel.on_screen)
        self.qtbot.wait(20)
        return panel

    def dialog(self, kind):
        return self.wait(
            lambda: next((each for each in self.window.findChildren(kind) if each.isVisible()), None)
        )

    def agree(self, button=QMessageBox.StandardButton.Yes):
        """Returns the question."""
        box = self.dialog(QMessageBox)
        text = box.text()
        self.click(box.button(button))
        return text

    def choose_file(self, path):
        dialog = self.dialog(QFileDialog)
        dialog.selectFile(str(path))
        dialog.findChild(QLineEdit, "fileNameEdit").setText(str(path))
        dialog.accept()

    def drop(self, widget, path):
        """As the system does it: the drag goes up to the first widget that takes it."""
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(str(path))])
        how = Qt.DropAction.CopyAction, data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
        for kind in (QDragEnterEvent, QDropEvent):
            QCoreApplication.sendEvent(widget, kind(QPointF(5, 5), *how))

    def save(self, command, path):
        self.command(command)
        self.choose_file(path)
        self.wait(path.exists)
        return path.read_bytes()

    def click_row(self, table, index, column=0):
        cell = table.model().index(index, column)
        table.scrollTo(cell)
        self.click(table.viewport(), table.visualRect(cell).center())

    def pick(self, combo, text):
        combo.setCurrentText(text)
        assert combo.currentText() == text
        combo.activated.emit(combo.currentIndex())


@pytest.fixture
def qt_loop(qapp):
    """pytest-qt spins Qt's loop, and asyncio rides on it."""
    loop = qasync.QEventLoop(qapp, already_running=True)
    asyncio.set_event_loop(loop)
    asyncio._set_running_loop(loop)
    yield loop
    loop._QEventLoop__is_running = False  # stop() would make Qt's application exit
    loop.close()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.MetaCall)  # A thread's last call needs the timer.
    # qasync leaves the Qt timers of cancelled calls running. If another thread happened to collect their
    # owner, Qt would crash when they fire.
    shiboken6.delete(loop._timer)
    asyncio._set_running_loop(None)
    asyncio.set_event_loop(None)


@pytest.fixture
def open_window(qtbot, qt_loop, home):
    before = set(psutil.Process().children())
    windows = []

    def open_window(model=None, files=(), flags=None, second=None, place=None):
        loads = [LoadModel(str(each)) for each in (model, second) if each]
        windows.append(Window([str(file) for file in files], loads, flags or OPTIONS, (), place))
        return User(qtbot, windows[-1])

    yield open_window
    for window in windows:
        window.quit()
    QCoreApplication.processEvents()  # what other threads have posted
    qtbot.waitUntil(lambda: not asyncio.all_tasks(qt_loop))
    for window in windows:
        window.deleteLater()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert not any(map(alive, set(psutil.Process().children()) - before)), "the window left a process"


@pytest.fixture
def serve(open_window):
    """Starts `pie-workbench serve` with a model, and the options of the tests' windows."""
    with ExitStack() as stack:
        options = "--kv-tokens", OPTIONS.kv_tokens, "--kv-type", OPTIONS.kv_type
        yield lambda model, *more: stack.enter_context(Server("--model", model, *options, *more))


@pytest.fixture(params=["built-in", pytest.param("served", marks=pytest.mark.slow)])
def on_either_engine(request, open_window, serve, exact_gguf):
    """A window with the exact model."""
    if request.param == "built-in":
        return open_window(exact_gguf)
    return open_window(place=Target(serve(exact_gguf).url))


def inspecting(user):
    """At the Inspect layout of a laptop's screen."""
    user.fill_laptop_screen()
    user.command("View: Inspect layout")
    return user


@pytest.fixture
def user(open_window, exact_gguf):
    return inspecting(open_window(exact_gguf))
