import pytest
from PySide6.QtCore import QCoreApplication, QEvent, QPoint, Qt
from PySide6.QtGui import QHelpEvent, QKeySequence, QTextDocumentFragment
from PySide6.QtWidgets import QLineEdit, QToolTip

from tests.workbench.ui.conftest import User
from workbench.ui.editor.breakpoint_form import SpotEditor
from workbench.ui.panels.debug.breakpoints import BreakpointsPanel
from workbench.ui.panels.debug.evaluate import EvaluatePanel
from workbench.ui.panels.debug.intervene import IntervenePanel
from workbench.ui.panels.debug.variables import VariablesPanel


class Debugging(User):
    """Reads what the debugger's panels show, and works them by mouse and keys."""

    def __init__(self, user):
        vars(self).update(vars(user))
        self.hub, self.debugger = self.window.hub, self.window.debugger
        self.variables, self.band = self.window.panel(VariablesPanel), self.window.strips.run
        self.fill_laptop_screen()

    @property
    def selected(self):
        return self.hub.selection.run

    def key(self, keys):
        self.window.activateWindow()
        self.wait(self.window.isActiveWindow)
        self.hub.changed.emit()
        self.qtbot.keySequence(self.window, QKeySequence(keys))

    def do(self, command):
        """Once it is enabled."""
        self.wait(self.window.commands.actions[f"Debug: {command}"].isEnabled)
        self.command(f"Debug: {command}")

    def halt_after(self, act):
        """`act` is a function, keys, or a command of the Debug menu."""
        before, runs = self.debugger.halted, self.hub.runs
        ended = [run for run in runs if not run.live]
        if callable(act):
            act()
        else:
            self.do(act) if f"Debug: {act}" in self.window.commands.actions else self.key(act)

        def arrived():
            banner = self.window.banners.shown.get("debug") or self.window.banners.shown.get("run")
            if banner or (
                not self.selected.live and self.selected not in ended and not self.debugger.seeking
            ):
                pytest.fail(banner.text.text() if banner else f"it ran to its end: {self.selected.failure}")
            return self.debugger.frames.halted not in (None, before)

        self.wait(lambda: self.selected and arrived())
        return self.settle()

    def settle(self):
        self.wait(lambda: not self.debugger.frames.reading)
        self.hub.changed.emit()
        return self.debugger.halted

    def finish(self, act="F5"):
        act() if callable(act) else self.key(act)
        self.wait(lambda: not (self.selected.live or self.debugger.seeking))
        self.hub.changed.emit()
        assert self.selected.failure is None, self.selected.failure
        return self.selected

    def write(self, source):
        """In a new tab, with no breakpoint left anywhere."""
        self.command("Debug: Remove all breakpoints")
        return self.window.editors.new(source)

    def line_of(self, code):
        return next(number for number, text in enumerate(self.editor.text.split("\n"), 1) if code in text)

    def click_gutter(self, code, button=Qt.MouseButton.LeftButton):
        self.editor.go_to(line := self.line_of(code))
        place = QPoint(10, self.editor.cursorRect().center().y())
        self.qtbot.mouseClick(self.editor.gutter, button, pos=place)
        return line

    def set_breakpoint(self, code, condition="", hits=1, log=""):
        line = self.click_gutter(code, Qt.MouseButton.RightButton)
        form = next(each for each in self.editor.findChildren(SpotEditor) if each.isVisible())
        form.condition.setText(condition)
        form.hits.setValue(hits)
        form.log.setText(log)
        self.press(form.condition, Qt.Key.Key_Return)
        return line

    def break_when(self, phrase, value):
        self.do("Break on the model…")
        panel = self.show(BreakpointsPanel)
        self.pick(panel.trigger, phrase)
        panel.value.setText(value)
        self.press(panel.value, Qt.Key.Key_Return)
        self.wait(lambda: not panel.value.text())
        return panel

    def values(self, *path):
        """The rows under a row of Variables; by default the locals."""
        if not self.variables.tree.isVisible():
            return None
        row = self.variables.tree.rows[path or ("Locals",)]
        return {row.child(index).text(0): row.child(index).text(1) for index in range(row.childCount())}

    def click_item(self, tree, item):
        tree.scrollToItem(item)
        self.click(tree.viewport(), tree.visualItemRect(item).center())

    def click_variable(self, *path):
        self.click_item(self.variables.tree, self.variables.tree.rows[path])

    def unfold(self, *path):
        self.variables.tree.rows[path].setExpanded(True)
        self.settle()
        return self.values(*path)

    def assign(self, name, expression):
        self.click_variable("Locals", name)
        self.press(self.variables.tree, Qt.Key.Key_Return)
        field = next(each for each in self.variables.tree.findChildren(QLineEdit) if each.isVisible())
        field.selectAll()
        self.qtbot.keyClicks(field, expression)
        edition = self.debugger.frames.edition
        self.press(field, Qt.Key.Key_Return)
        self.wait(lambda: self.debugger.frames.edition > edition)
        self.settle()

    def watch(self, expression):
        self.do("Add a watch…")
        self.variables.watch.setText(expression)
        self.press(self.variables.watch, Qt.Key.Key_Return)
        self.settle()

    def evaluate(self, source):
        """What the console answers."""
        panel, edition = self.show(EvaluatePanel), self.debugger.frames.edition
        panel.input.setPlainText(source)
        self.press(panel.input, Qt.Key.Key_Return)
        self.wait(lambda: self.debugger.frames.edition > edition)
        self.settle()
        return panel.log.toPlainText().rpartition(source)[2].strip()

    def point_at(self, code, name):
        """The tooltip over a name in the editor."""
        cursor = self.editor.document().find(name, self.editor.document().find(code).selectionStart())
        cursor.setPosition(cursor.position() - 1)
        point, view = self.editor.cursorRect(cursor).center(), self.editor.viewport()
        QToolTip.showText(point, "none yet")
        QCoreApplication.sendEvent(view, QHelpEvent(QEvent.Type.ToolTip, point, view.mapToGlobal(point)))
        self.wait(lambda: QToolTip.text() != "none yet")
        return QTextDocumentFragment.fromHtml(QToolTip.text()).toPlainText()

    def click_rival(self, rank):
        table = self.show(IntervenePanel).table
        self.click_row(table, rank - 1, [each.title for each in table.columns].index("Token"))

    def click_button(self, row, text):
        self.click(next(each for each in row.buttons if each.isVisible() and each.text().startswith(text)))

    def output(self):
        return self.show(type(self.console)).log.toPlainText()


@pytest.fixture
def user(on_either_engine):
    """In front of a laptop's screen, with the exact model."""
    user = Debugging(on_either_engine)
    user.wait(lambda: user.session.models)
    return user
