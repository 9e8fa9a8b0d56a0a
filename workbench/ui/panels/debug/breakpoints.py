"""The Breakpoints panel lists and edits breakpoints, both on source lines and on what the model does."""

from contextlib import suppress

from msgspec import structs
from PySide6.QtCore import QStringListModel, Qt
from PySide6.QtGui import QColor, QKeySequence, QShortcut
from PySide6.QtWidgets import QCheckBox, QCompleter, QLineEdit, QTreeWidget, QTreeWidgetItem

from engine.protocol.commands import ListHostCalls
from engine.protocol.debugging import Trigger
from engine.protocol.errors import EngineError
from workbench.state.spelling import counted, one_line
from workbench.state.workspace.breakpoints import TRIGGERS, Rule, Spot
from workbench.ui.debugger.controller import Debugger
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.style.theme import GAP, code_font
from workbench.ui.widgets.basic import (
    IconButton,
    button,
    choices,
    column,
    configure,
    plain_label,
    plain_tooltip,
    strip,
)

Entry = Rule | tuple[Tab, Spot]
_Check = Qt.CheckState


class BreakpointsPanel(Panel):
    title = "Breakpoints"

    def __init__(self, hub: Hub, link: EngineLink, debugger: Debugger) -> None:
        super().__init__(hub)
        self._link = link
        self._book = debugger.breakpoints
        self._entries: list[Entry] = []
        self._drawn: object = None
        self._editing: Rule | None = None
        self._calls = QStringListModel(self)
        self._completer = QCompleter(self._calls, self)
        self._completer.setFilterMode(Qt.MatchFlag.MatchContains)
        self.trigger = choices("When to break", [each.phrase for each in TRIGGERS.values()], self._on_trigger)
        self.value = configure(QLineEdit(), accessibleName="The breakpoint's value")
        self.value.setCompleter(self._completer)
        self.add_button = button("Add", "Break before the inferlet sees the result", self._add)
        self.exceptions = QCheckBox("Uncaught exceptions")
        self.exceptions.setChecked(hub.settings.break_on_exceptions)
        self.tree = configure(
            QTreeWidget(), columnCount=2, headerHidden=True, rootIsDecorated=False, accessibleName=self.title
        )
        self.tree.setObjectName("dense")
        self.tree.setItemsExpandable(False)
        self.tree.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.hint = plain_label(
            "Click the editor's margin, or press F9, for a breakpoint on a line.", "muted", True
        )
        self.tools += [
            IconButton(hub.theme, "pencil-outline", "Edit the selected breakpoint (Enter)", self._edit),
            IconButton(
                hub.theme, "trash-can-outline", "Remove the selected breakpoint (Delete)", self._remove
            ),
        ]
        form = strip(plain_label("Break when"), self.trigger, self.value, self.add_button)
        footing = strip(self.hint, self.exceptions)
        footing.setStretch(0, 1)
        self.set_content(column(form, self.tree, footing))
        self.setFocusProxy(self.tree)
        # Queued, since the completer writes its choice into the field after the key has arrived.
        self.value.returnPressed.connect(self._add, Qt.ConnectionType.QueuedConnection)
        self.exceptions.toggled.connect(self._set_exceptions)
        self.tree.itemChanged.connect(self._switch)
        self.tree.itemClicked.connect(self._reveal)
        self.tree.currentItemChanged.connect(lambda *_: self._reveal() if self.tree.hasFocus() else None)
        self.tree.itemDoubleClicked.connect(self._edit)
        keys = {Qt.Key.Key_Delete: self._remove, Qt.Key.Key_Return: self._edit, Qt.Key.Key_Enter: self._edit}
        for key, act in keys.items():
            QShortcut(QKeySequence(key), self.tree, act).setContext(Qt.ShortcutContext.WidgetShortcut)
        self._book.editors.edited.connect(self.refresh_if_on_screen)
        self._on_trigger()

    @property
    def _trigger(self) -> Trigger:
        return list(TRIGGERS)[self.trigger.currentIndex()]

    @property
    def _chosen(self) -> Entry | None:
        item = self.tree.currentItem()
        return self._entries[self.tree.indexOfTopLevelItem(item.parent() or item)] if item else None

    def refresh(self) -> None:
        spots = [(tab, spot) for tab in self._book.editors.tabs for spot in tab.spots.listed()]
        entries: list[Entry] = [*self._book.rules, *spots]
        texts = list(map(self._describe, entries))
        if self._drawn != (drawn := (entries, texts, self.hub.theme.colours)):
            self._drawn, self._entries, current = drawn, entries, self.tree.currentIndex().row()
            self.tree.blockSignals(True)
            self.tree.clear()
            for entry, described in zip(entries, texts, strict=True):
                self._draw((entry if isinstance(entry, Rule) else entry[1]).enabled, *described)
            if item := self.tree.topLevelItem(min(current, len(entries) - 1)):
                self.tree.setCurrentItem(item)
            self.tree.blockSignals(False)
            self.tree.resizeColumnToContents(0)
            self.tree.setColumnWidth(0, min(self.tree.columnWidth(0) + 2 * GAP, 70 * GAP))
        self.show_content(counted(len(entries), "breakpoint"))

    def begin_rule(self) -> None:
        self.hub.focus_requested.emit(self.title)
        self.trigger.setFocus()

    def _describe(self, entry: Entry) -> tuple[str, str, str, bool]:
        """Returns where the breakpoint is, its terms, why it cannot be hit, and whether it is broken."""
        if isinstance(entry, Rule):
            unit = " bits" * (entry.trigger == "entropy" and entry.value[-1:].isdigit())
            return (
                f"When {TRIGGERS[entry.trigger].phrase}",
                entry.value + unit,
                self._book.problem_of(entry),
                True,
            )
        tab, spot = entry
        problem = tab.spots.problems.get(spot.line, "")
        hollow = tab.why_hollow(spot.line) * (
            spot.enabled and not problem
        )  # The check box says that it is off.
        return f"{tab.title}, line {spot.line}", spot.terms or spot.code, problem or hollow, bool(problem)

    def _draw(self, enabled: bool, where: str, what: str, problem: str, broken: bool) -> None:
        theme = self.hub.theme
        item = QTreeWidgetItem(self.tree, [where, one_line(what)])
        item.setCheckState(0, _Check.Checked if enabled else _Check.Unchecked)
        item.setFont(1, code_font())
        item.setToolTip(1, plain_tooltip(what))
        if problem:
            colour = theme.colours.error if broken else theme.colours.muted
            item.setIcon(1, theme.icon("alert-circle" if broken else "circle-outline", colour))
            item.setData(0, Qt.ItemDataRole.AccessibleDescriptionRole, problem)
            note = QTreeWidgetItem(item, [one_line(problem)])
            note.setFirstColumnSpanned(True)
            note.setFlags(Qt.ItemFlag.ItemIsEnabled)
            note.setForeground(0, QColor(colour))
            note.setToolTip(0, plain_tooltip(problem))
            item.setExpanded(True)

    def _on_trigger(self) -> None:
        self.value.setPlaceholderText(TRIGGERS[self._trigger].example)
        self._calls.setStringList([])
        if self._trigger == "call":
            self.hub.spawn(self._list_calls())

    async def _list_calls(self) -> None:
        tab = self._book.editors.current
        with suppress(EngineError):  # a name can still be typed
            self._calls.setStringList(await self._link.request(ListHostCalls(bool(tab and tab.is_component))))
            if self.value.isVisible() and not self.value.text():
                self.value.setFocus()
                self._completer.setCompletionPrefix("")
                self._completer.complete()

    def _add(self) -> None:
        rules, rule = self._book.rules, Rule(self._trigger, self.value.text())
        if rule.value:
            kept = [rule if each == self._editing else each for each in rules]
            rules[:] = dict.fromkeys([*kept, rule])
            self._book.changed()
        self._editing = None
        self.add_button.setText("Add")
        self.value.clear()

    def _edit(self) -> None:
        if isinstance(entry := self._chosen, Rule):
            self._editing = entry
            self.trigger.setCurrentIndex(list(TRIGGERS).index(entry.trigger))
            self.value.setText(entry.value)
            self._on_trigger()
            self.add_button.setText("Change")
            self.value.setFocus()
            self.value.selectAll()
        elif entry:
            self._book.editors.show_tab(entry[0])
            entry[0].edit_breakpoint(entry[1].line)

    def _remove(self) -> None:
        if isinstance(entry := self._chosen, Rule):
            self._book.rules.remove(entry)
            self._book.changed()
        elif entry:
            entry[0].toggle_breakpoint(entry[1].line)
        self.refresh()

    def _reveal(self) -> None:
        if isinstance(entry := self._chosen, tuple):
            self._book.editors.show_tab(entry[0])
            entry[0].go_to(entry[1].line)
            self.tree.setFocus()

    def _switch(self, item: QTreeWidgetItem) -> None:
        entry = self._entries[self.tree.indexOfTopLevelItem(item)]
        enabled = item.checkState(0) == _Check.Checked
        if isinstance(entry, Rule):
            rules = self._book.rules
            rules[:] = [structs.replace(each, enabled=enabled) if each == entry else each for each in rules]
            self._book.changed()
        else:
            entry[0].put_breakpoint(structs.replace(entry[1], enabled=enabled))

    def _set_exceptions(self, on: bool) -> None:
        self.hub.settings.break_on_exceptions = on
        self._book.changed()
