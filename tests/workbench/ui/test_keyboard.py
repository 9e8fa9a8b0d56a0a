"""The window works without a mouse, and a screen reader can name each of its controls."""

import re
from collections import defaultdict
from pathlib import Path

from PySide6.QtCore import QCoreApplication, QEvent, QSize, Qt
from PySide6.QtGui import QAccessible, QAction, QColor, QKeySequence, QShortcut, QTextDocumentFragment
from PySide6.QtWidgets import QApplication, QDialog, QMenu, QToolTip, QWidget

from tests.support import in_main
from tests.workbench.ui.conftest import cells
from workbench.ui.editor.find_bar import FindBar
from workbench.ui.editor.library_view import LibraryView
from workbench.ui.help.window import ManualWindow
from workbench.ui.panels import PANELS
from workbench.ui.panels.attention import AttentionPanel
from workbench.ui.panels.curves import CurvesPanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.messages import MessagesPanel
from workbench.ui.panels.plots import PlotsPanel
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.panels.timeline import TimelinePanel
from workbench.ui.widgets.figure_dialog import FigureDialog

DOCS = Path(__file__).parents[3] / "docs"
DIALOGS = (
    "Model: Manage models…",
    "Model: Load from Hugging Face…",
    "Server: Connect to a server…",
    "Server: Accept clients…",
    "Run: Notes on this run…",
)
BUSY = in_main("""
    ctx = inferlet.Context()
    ctx.fill("a cat")
    await ctx.generate(5, 0)
    for step, (word, score) in enumerate([("b", 2), ("c", 3), ("a", 1)]):
        inferlet.plot("loss", 10 * score, step)
        inferlet.log(word=word, score=score)
        inferlet.send(word)
""")


def press(user, *keys):
    """Sends each key to whatever has the focus, as the desktop would."""
    for each in keys:
        user.qtbot.keySequence(QApplication.focusWidget() or user.window, QKeySequence(each))
        user.qtbot.wait(1)
        user.window.hub.changed.emit()


def go_to(user, title):
    press(user, "Ctrl+P")
    user.qtbot.keyClicks(user.window.commands.palette.query, title)
    user.press(user.window.commands.palette.query, Qt.Key.Key_Return)
    user.wait(lambda: focused(user) == title)
    return user.window.layouts.focused()


def focused(user):
    panel = user.window.layouts.focused()
    return panel.title if panel else "editor" if user.editor.hasFocus() else None


def choose(user, text):
    press(user, "Alt+Return")
    menu = user.dialog(QMenu)
    menu.setActiveAction(next(each for each in menu.actions() if each.text() == text))
    user.press(menu, Qt.Key.Key_Return)
    user.wait(lambda: user.window.layouts.focused())


def ready(user):
    user.fill_laptop_screen()
    user.window.activateWindow()
    user.wait(user.window.isActiveWindow)
    user.editor.setFocus()
    return user


def nameless(top):
    """Lists the controls that Tab reaches and for which Qt gives a screen reader no name."""
    found = []
    for widget in top.findChildren(QWidget):
        stop = widget.focusPolicy() & Qt.FocusPolicy.TabFocus and not widget.focusProxy()
        if stop and widget.window() is top.window() and widget.isVisibleTo(top):
            face = QAccessible.queryAccessibleInterface(widget)
            # On Linux, Qt gives a combo box's value as its name, which does not say what is being chosen.
            labelled = widget.accessibleName() or face.relations(QAccessible.RelationFlag.Label)
            is_combo = face.role() == QAccessible.Role.ComboBox
            if not (labelled if is_combo else labelled or face.text(QAccessible.Text.Name).strip()):
                found.append(
                    f"{type(widget).__name__} in {type(widget.parent()).__name__} of {type(top).__name__}"
                )
    return found


def test_keys_move_the_focus_among_the_panels_and_a_mark_shows_where_it_is(open_window, tiny):
    user = ready(open_window(tiny))
    layouts, seen = user.window.layouts, []
    user.wait(lambda: user.session.models and user.window.panel(LaunchPanel).currentIndex())
    user.wait(lambda: not user.window.banners.shown)
    for _ in range(7):
        press(user, "F4")
        seen.append(focused(user))
    assert seen == ["Tokens", "Distribution", "Launch", "Console", "Inferlets", "Runs", "editor"]
    form = go_to(user, "Launch")
    assert QApplication.focusWidget().accessibleName() == next(iter(form.fields))
    user.editor.setFocus()
    user.command("File: Earlier runs")
    assert focused(user) == "Recordings"
    layouts.docks["Recordings"].close()
    user.editor.setFocus()
    press(user, "Shift+F4")
    assert focused(user) == "Runs"

    def marked():
        accent, docks = QColor(user.window.hub.theme.colours.accent), layouts.docks.items()
        return [
            title
            for title, dock in docks
            if dock.isVisible()
            and dock.grab().toImage().pixelColor(2, dock.titleBarWidget().geometry().bottom()) == accent
        ]

    assert marked() == ["Runs"]
    press(user, "Esc")
    assert (focused(user), marked()) == ("editor", [])

    for _ in range(2):  # The second time, the panel is open already, and it stays open.
        user.command("View: Tokens")
        assert focused(user) == "Tokens"
    width = layouts.docks["Tokens"].width()
    press(user, "Alt+=")
    assert layouts.docks["Tokens"].width() > width + 50
    press(user, "Alt+-", "Ctrl+2")
    assert focused(user) == "Tokens"
    press(user, "Alt+V")
    assert user.window.commands.actions["View: Close this panel"].isEnabled()
    user.press(user.dialog(QMenu), Qt.Key.Key_Escape)
    press(user, "Esc", "Ctrl+Shift+W")
    assert (layouts.docks["Tokens"].isVisible(), focused(user)) == (False, "editor")

    go_to(user, "Lens")
    layouts.reveal("Branches")  # Keys must not go on to a panel that is now behind this one.
    user.wait(lambda: focused(user) == "Branches")
    user.command("View: Float or dock this panel")
    user.wait(lambda: layouts.docks["Branches"].isFloating() and focused(user) == "Branches")
    user.command("View: Float or dock this panel")
    user.wait(lambda: not layouts.docks["Branches"].isFloating() and focused(user) == "Branches")
    press(user, "Ctrl+1")
    user.wait(lambda: focused(user) == "editor")

    user.window.hub.complain("file", "The disk is full.")
    user.wait(user.banner("file").isVisible)
    press(user, "Shift+F4")
    assert QApplication.focusWidget().accessibleName() == "Dismiss"
    press(user, "Space")
    assert "file" not in user.window.banners.shown
    user.wait(lambda: focused(user) == "editor")


def test_every_panel_takes_the_focus_keeps_tab_inside_and_names_its_controls(open_window, tiny):
    user = ready(open_window(tiny))
    window, unnamed = user.window, []

    def visit():
        for kind in PANELS:
            user.command(f"View: {kind.title}")
            control, dock = QApplication.focusWidget(), window.layouts.docks[kind.title]
            assert focused(user) == kind.title
            assert (control.isVisible(), dock.panel.on_screen) == (True, True)
            assert control.focusPolicy() & Qt.FocusPolicy.TabFocus, kind.title
            unnamed.extend(f"{kind.title}: {each}" for each in nameless(dock))
            reached = []
            while (control := QApplication.focusWidget()) not in reached:
                reached.append(control)
                user.press(control, Qt.Key.Key_Tab)
            assert all(map(dock.isAncestorOf, reached))
            assert f"Hide {kind.title}" in [each.accessibleName() for each in reached], kind.title
            dock.close()

    visit()
    user.command("View: Reset this layout")
    run = user.run(BUSY)
    window.hub.select_token(run.tree.branches[0].tokens[-1])
    for kind in (AttentionPanel, ResultsPanel):
        panel = user.show(kind)
        user.wait(panel.currentIndex)
    window.panel(ResultsPanel).plot_button.click()
    visit()
    user.command("Debug: Step by token")
    user.wait(lambda: window.debugger.frames.halted and not window.debugger.frames.reading)
    user.command("Edit: Replace")
    for layout in ("Debug", "Chat"):
        user.command(f"View: {layout} layout")
        user.qtbot.wait(20)
        unnamed += nameless(window)

    user.command("View: Inspect layout")
    window.hub.select(run)
    for opener in (
        window.panel(CurvesPanel).export_figure,
        *(window.commands.actions[name].trigger for name in DIALOGS),
    ):
        opener()
        dialog = user.dialog(QDialog)
        unnamed += nameless(dialog)
        if isinstance(dialog, FigureDialog):
            user.wait(lambda dialog=dialog: dialog.facts.text() != "Drawing…")
        if dialog is window.commands.manager:
            user.wait(lambda dialog=dialog: dialog.details.isVisible())
            unnamed += nameless(dialog)
            dialog.tabs.setCurrentIndex(1)
            unnamed += nameless(dialog)
        least = dialog.minimumSizeHint()
        assert least.boundedTo(QSize(940, 500)) == least, f"{dialog} does not fit 1920x1080 at 200%"
        dialog.reject()
        user.qtbot.wait(1)
        QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)

    user.command("Help: Manual")
    manual = window.findChild(ManualWindow)
    unnamed += nameless(manual)
    manual.query.setText("token")
    user.wait(manual.hits.isVisible)
    unnamed += nameless(manual)
    manual.close()
    viewer = LibraryView(window.hub, window, {})
    viewer.show_file(Path("json/tool.py"), "import sys")
    viewer.findChild(FindBar).open()
    unnamed += nameless(viewer)
    viewer.close()
    assert sorted(set(unnamed)) == []


def test_views_that_paint_themselves_are_worked_by_keys(open_window, tiny):
    user = ready(open_window(tiny))
    hub, run = user.window.hub, user.run(BUSY)
    tokens = run.tree.branches[0].tokens
    press(user, "Ctrl+2")

    go_to(user, "Curves")
    press(user, "End", "Left")
    assert hub.selection.token is tokens[-2]

    attention = go_to(user, "Attention")
    user.wait(attention.map.hasFocus)
    press(user, ",", ",")
    weights = attention.inquiry.answer.weights
    assert attention.map.values.tolist() == weights[..., -2].tolist()
    press(user, "Up", "Right", "Ctrl+I")
    assert QTextDocumentFragment.fromHtml(QToolTip.text()).toPlainText().startswith("Head 0.0: ")

    user.editor.setTextCursor(user.editor.document().find("Cont"))
    press(user, "Ctrl+Shift+E", "Ctrl+I")
    user.wait(lambda: "Context(" in QTextDocumentFragment.fromHtml(QToolTip.text()).toPlainText())

    go_to(user, "Tokens")
    press(user, "Esc", "Right")
    token = user.window.hub.selection.token
    assert (token.kind, token.previous.kind) == ("generated", "prompt")

    go_to(user, "Plots")
    (chart,) = user.window.panel(PlotsPanel).charts
    for key, shown in (("Left", "30 at 1"), ("Home", "20 at 0"), ("Right", "30 at 1"), ("Esc", "10 at 2")):
        press(user, key)
        assert (chart.value.text(), focused(user)) == (shown, "Plots")

    results = go_to(user, "Results")
    for entry, order in (("Sort by score", "abc"), ("Sort by score, descending", "cba")):
        choose(user, entry)
        assert "".join(line.values["word"] for line in results.sheet.lines) == order

    press(user, "Ctrl+3")
    go_to(user, "Messages")
    messages = user.window.panel(MessagesPanel)
    for entry, order in (
        ("Sort by Message", "abc"),
        ("Sort by Message, descending", "cba"),
        ("Stop sorting by Message", "bca"),
    ):
        choose(user, entry)
        assert "".join(cells(messages.log, "Message")) == order
    user.pick(messages.mode, "Diagram")
    go_to(user, "Messages")
    press(user, "End", "Up")
    assert hub.focus.text == "c"

    go_to(user, "Timeline")
    timeline = user.window.panel(TimelinePanel)
    press(user, "Space")
    assert [track.title for track in timeline.view.tracks][2:] == ["context 1"]
    press(user, "Up", "Home", "Right", "Return")  # The first track has the model's batches.
    assert hub.record is run.passes[1]
    press(user, "Shift+Right", "Shift+Right")
    assert "3 batches ended, with 3 tokens" in timeline.detail.text()
    press(user, "Esc", "Down", "Down", "End", "Return")
    assert (timeline.view.measured, hub.record) == (None, run.passes[-1])
    assert timeline.view.accessibleDescription().startswith(f"Pass {run.passes[-1].id}, running")


def shortcuts(window):
    """Returns the names of the commands that each key is bound to."""
    bound = defaultdict(list)
    for action in window.findChildren(QAction):
        for keys in action.shortcuts():
            bound[keys.toString()].append(action)
    return bound


def test_no_key_is_bound_twice_and_the_manual_lists_every_key_and_panel(open_window):
    window = ready(open_window()).window
    bound = shortcuts(window)
    # Run and Continue take turns with F5, so a key counts twice only if both its commands can be used.
    assert [each.text() for each in bound.pop("F5") if each.isEnabled()] == ["Run"]
    assert {keys: [each.text() for each in actions] for keys, actions in bound.items() if actions[1:]} == {}
    local = {keys.toString() for each in window.findChildren(QShortcut) for keys in QShortcut.keys(each)}
    menus = {QKeySequence.mnemonic(each.text()).toString() for each in window.menuBar().actions()}
    assert len(menus) == len(window.menuBar().actions())
    assert (local | menus) & set(bound) == set()

    rows = re.findall(r"^\|([^|]+)\|", (DOCS / "keys.md").read_text("utf-8"), re.MULTILINE)
    listed = {
        QKeySequence(
            keys.replace("Enter", "Return").replace("PageUp", "PgUp").replace("PageDown", "PgDown")
        ).toString()
        for row in rows
        for keys in re.findall(r"`([^`]+)`", row)
    }
    assert {each.replace("Enter", "Return") for each in ("F5", *bound, *local)} - listed == set()
    page = (DOCS / "window.md").read_text("utf-8")
    in_table = set(re.findall(r"^\| ([^|]+) \|", page, re.MULTILINE))
    assert {kind.title for kind in PANELS} - in_table == set()
