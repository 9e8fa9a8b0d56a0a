"""The Variables panel shows the chosen frame's variables and the watch expressions."""

from functools import partial

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QFocusEvent, QKeyEvent
from PySide6.QtWidgets import QApplication, QLineEdit, QMenu

from engine.protocol.errors import EngineError
from workbench.state.analysis.variables import WATCHES, VariableNode
from workbench.ui.debugger.controller import Change, Debugger
from workbench.ui.hub import Hub
from workbench.ui.panels.debug.halted import HaltedPanel, when
from workbench.ui.panels.debug.value_view import ValueView
from workbench.ui.panels.debug.variable_tree import VariableItem, VariableTree, is_watch
from workbench.ui.style.theme import code_font
from workbench.ui.widgets.basic import ButtonRow, IconButton, column, configure, plain_label
from workbench.ui.widgets.focus import holds_focus


class _PassingField(QLineEdit):
    """It goes at Esc, and when it is left empty."""

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self.clear()
            self.hide()  # The focus goes on to the tree.
        else:
            super().keyPressEvent(event)

    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        if not self.text() and event.reason() != Qt.FocusReason.PopupFocusReason:
            self.hide()


class VariablesPanel(HaltedPanel):
    title = "Variables"
    subject = "Variables appear"

    def __init__(self, hub: Hub, debugger: Debugger) -> None:
        super().__init__(hub, debugger)
        self._frames = debugger.frames
        self._drawn: object = None
        self._offered: Change | None = None
        self.tree, self.value = VariableTree(hub.theme, self._frames), ValueView(hub)
        self.watch = configure(_PassingField(), accessibleName="New watch", visible=False)
        self.watch.setPlaceholderText("An expression to watch")
        self.watch.setFont(code_font())
        self.note, self.remedy = plain_label(role="error", wrap=True), ButtonRow()
        self.tools.append(IconButton(hub.theme, "eye-plus-outline", "Add a watch", self.begin_watch))
        layout = column(self.watch, self.tree, self.note, self.remedy, self.value, margin=1, spacing=1)
        layout.setStretch(1, 3)
        layout.setStretch(4, 2)
        self.set_content(layout)
        self.setFocusProxy(self.tree)
        self.watch.returnPressed.connect(self._end_watch)
        self.tree.currentItemChanged.connect(self._show_value)
        self.tree.picked.connect(lambda _: self._select_token())
        self.tree.assigned.connect(lambda node, text: hub.spawn(self._assign(node, text)))
        self.tree.watch_wanted.connect(self.begin_watch)
        self.tree.rewritten.connect(self._rewrite)
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.tree.customContextMenuRequested.connect(self._offer_menu)
        debugger.arrived.connect(lambda _: self._say(""))
        self._say("")

    def refresh(self) -> None:
        self._show_offer()
        if not (halted := self.inspectable()):
            return
        frames = self._frames
        if not frames.sections:
            if not self.hold_still():
                text = (
                    "Reading the variables…" if frames.reading else "No frame of the program is active here."
                )
                self.show_empty(text, when(halted))
            return
        if self._drawn != (drawn := (frames.edition, self.hub.theme.colours)):
            self._drawn = drawn
            self.tree.draw()
            self._show_value()
        self.show_content(when(halted) + (f" · {frames.frame.function}" if frames.frame else ""))

    def begin_watch(self) -> None:
        self.hub.focus_requested.emit(self.title)
        self.watch.show()
        self.watch.setFocus()

    def add_watch(self, expression: str) -> None:
        watches = self.hub.settings.watches
        if expression and expression not in watches:
            watches.append(expression)
            self._frames.opened.setdefault((WATCHES,), 0)
            self._frames.reload()

    def _end_watch(self) -> None:
        self.add_watch(self.watch.text().strip())
        self.watch.clear()
        self.tree.setFocus()
        self.watch.hide()

    def _rewrite(self, node: VariableNode, expression: str) -> None:
        watches = self.hub.settings.watches
        changed = (expression.strip() if each == node.path[-1] else each for each in watches)
        watches[:] = dict.fromkeys(filter(None, changed))
        self._frames.reload()

    async def _assign(self, node: VariableNode, expression: str) -> None:
        statement = f"{node.variable.target} = {expression}"
        try:
            result = await self._frames.execute(statement)
        except EngineError as error:
            self._say(str(error))
            return
        if result.needs_present:
            self._debugger.offer_change(statement)
            if self._offered and holds_focus(self):
                self.remedy.buttons[0].setFocus(Qt.FocusReason.TabFocusReason)
        else:
            self._say(result.value.text if result.value and result.value.error else "")

    def _show_offer(self) -> None:
        if self._offered is not self._debugger.change:
            self._say("")

    def _say(self, problem: str) -> None:
        """Shows a problem, and below it the change that is on offer."""
        debugger = self._debugger
        self._offered = change = debugger.change
        offer = (
            f"The past cannot be changed, but a new run can go on with {change.statement}" if change else ""
        )
        self.note.setText(text := "\n".join(filter(None, (problem, offer))))
        self.note.setStyleSheet(f"color: {self.hub.theme.colours.past}" * (not problem))
        self.note.setVisible(bool(text))
        if not change and holds_focus(self.remedy):
            self.tree.setFocus()
        actions = ("Continue live with it", debugger.continue_live), ("Discard", debugger.discard_change)
        self.remedy.show_actions(actions if change else ())

    def _select_token(self) -> None:
        """A context's last token may come from another file, but the user is reading the paused line."""
        with self._debugger.sources.staying():
            self.value.select()

    def _show_value(self) -> None:
        if halted := self._frames.halted:
            row, node = self.tree.currentItem(), self.tree.node
            tokens = row.tokens if isinstance(row, VariableItem) else ""
            self.value.show_value(halted, node.variable if node else None, tokens)

    def _offer_menu(self, point: QPoint) -> None:
        menu, node = QMenu(self), self.tree.node
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        if node and len(node.path) > 1:
            menu.addAction("Copy the value", partial(QApplication.clipboard().setText, node.variable.text))
            if is_watch(node):
                menu.addAction("Edit the watch", self.tree.edit_current)
                menu.addAction("Remove the watch", partial(self._rewrite, node, ""))
            elif node.variable.target:
                menu.addAction("Change the value", self.tree.edit_current)
                menu.addAction("Watch it", partial(self.add_watch, node.variable.target))
        if isinstance(row := self.tree.currentItem(), VariableItem) and node and node.variable.ids:
            menu.addAction(
                "Show as numbers only" if row.as_tokens else "Show as tokens", self.tree.toggle_tokens
            )
        menu.addAction("Add a watch…", self.begin_watch)
        menu.popup(self.tree.viewport().mapToGlobal(point))
