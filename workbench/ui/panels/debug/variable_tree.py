"""Draws a frame's variables as a tree, and signals when the user picks or edits one."""

from PySide6.QtCore import QAbstractItemModel, Qt, Signal
from PySide6.QtGui import QColor, QKeyEvent, QResizeEvent
from PySide6.QtWidgets import (
    QAbstractItemView,
    QLineEdit,
    QStyledItemDelegate,
    QTreeWidget,
    QTreeWidgetItem,
    QWidget,
)

from engine.protocol.debugging import MAX_CHILDREN
from workbench.state.analysis.variables import WATCHES, Path, VariableNode, glimpse
from workbench.state.session.run_state import RunState
from workbench.state.spelling import one_line
from workbench.ui.debugger.frames import Frames
from workbench.ui.style.theme import GAP, Theme, code_font, tint
from workbench.ui.widgets.basic import configure, plain_tooltip
from workbench.ui.widgets.table import Index

_NAME_SHARE = 0.45  # at most


def is_watch(node: VariableNode) -> bool:
    return node.path[:-1] == (WATCHES,)


class VariableItem(QTreeWidgetItem):
    """With `more`, it stands for the children of its node that have not been read."""

    def __init__(self, node: VariableNode, more: bool = False) -> None:
        super().__init__()
        self.node, self.more = node, more
        self.expression = ""  # This names the value as the user knows it, such as `top.ids[0]`.
        self.as_tokens = False  # The value's integers are taken for token ids.
        self.tokens = ""  # This is their text, if it is known.


class _Editing(QStyledItemDelegate):
    """What is typed goes to the run, whose answer then shows."""

    def __init__(self, tree: "VariableTree") -> None:
        super().__init__(tree)
        self._tree = tree

    def setEditorData(self, editor: QWidget, index: Index) -> None:
        if isinstance(editor, QLineEdit) and isinstance(row := self._tree.itemFromIndex(index), VariableItem):
            editor.setStyleSheet("padding: 0; border-radius: 0")
            editor.setText(row.node.variable.text if index.column() else row.node.variable.name)

    def setModelData(self, editor: QWidget, _: QAbstractItemModel, index: Index) -> None:
        row = self._tree.itemFromIndex(index)
        if isinstance(editor, QLineEdit) and editor.isModified() and isinstance(row, VariableItem):
            editor.setModified(False)
            (self._tree.assigned if index.column() else self._tree.rewritten).emit(row.node, editor.text())


class VariableTree(QTreeWidget):
    assigned = Signal(VariableNode, str)
    rewritten = Signal(VariableNode, str)  # a watch; to nothing, if it is to go
    picked = Signal(VariableNode)  # by the user
    watch_wanted = Signal()

    def __init__(self, theme: Theme, frames: Frames) -> None:
        super().__init__()
        configure(self, columnCount=2, headerHidden=True, uniformRowHeights=True, accessibleName="Variables")
        self.rows: dict[Path, VariableItem] = {}
        self._theme, self._frames = theme, frames
        self._edition = 0  # of the frames, when it was drawn
        self._font, self._bold = code_font(), code_font()
        self._bold.setBold(True)
        self._heading = self.font()
        self._heading.setBold(True)
        self.setObjectName("dense")
        self.setIndentation(3 * GAP + 2)
        self.setExpandsOnDoubleClick(False)
        self.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setItemDelegate(_Editing(self))
        self.setAccessibleDescription("Right opens a value, Enter changes it, and Insert adds a watch.")
        self.itemExpanded.connect(self._open)
        self.itemExpanded.connect(self._fit)
        self.itemCollapsed.connect(lambda row: frames.close(row.node))
        self.itemClicked.connect(self._on_click)
        self.itemDoubleClicked.connect(self._activate)

    @property
    def node(self) -> VariableNode | None:
        row = self.currentItem()
        return row.node if isinstance(row, VariableItem) and not row.more else None

    def draw(self) -> None:
        """The cursor and the scroll position stay."""
        scroll, current = self.verticalScrollBar().value(), self.node
        self.blockSignals(True)
        self.clear()
        self.rows, self._edition = {}, self._frames.edition
        for section in self._frames.sections:
            self._add(self.invisibleRootItem(), section)
        if current and current.path in self.rows:
            self.setCurrentItem(self.rows[current.path])
        self.blockSignals(False)
        self.doItemsLayout()
        self.verticalScrollBar().setValue(scroll)
        self._fit()

    def edit_current(self) -> None:
        if (row := self.currentItem()) and (node := self.node) and (node.variable.target or is_watch(node)):
            self.editItem(row, 0 if is_watch(node) else 1)

    def toggle_tokens(self) -> None:
        """Shows the current value's integers as tokens, or ceases to."""
        if isinstance(row := self.currentItem(), VariableItem) and row.node.variable.ids:
            self._frames.tokens.choose(row.expression, not row.as_tokens)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        row, editing = self.currentItem(), self.state() == QAbstractItemView.State.EditingState
        if event.key() == Qt.Key.Key_Insert and not editing:
            self.watch_wanted.emit()
        elif not isinstance(row, VariableItem) or editing:
            super().keyPressEvent(event)
        elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            (self._on_click if row.more else self._activate)(row)
        elif event.text() == "#":
            self.toggle_tokens()
        elif event.key() == Qt.Key.Key_Delete and is_watch(row.node):
            self.rewritten.emit(row.node, "")
        else:
            super().keyPressEvent(event)
            if self.currentItem() is not row and self.node:
                self.picked.emit(self.node)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()

    def _fit(self) -> None:
        widest = int(_NAME_SHARE * self.viewport().width())
        self.setColumnWidth(0, min(self.sizeHintForColumn(0) + GAP, widest))

    def _open(self, row: VariableItem) -> None:
        if self._edition == self._frames.edition:  # or else its reference may mean another value by now
            self._frames.open(row.node, row.more)

    def _on_click(self, row: VariableItem) -> None:
        if row.more:
            self._open(row)
        else:
            self.picked.emit(row.node)

    def _activate(self, row: VariableItem) -> None:
        if row.more:
            return
        if row.node.variable.target or is_watch(row.node):
            self.edit_current()
        else:
            row.setExpanded(not row.isExpanded())

    def _add(self, parent: QTreeWidgetItem, node: VariableNode) -> None:
        colours, variable = self._theme.colours, node.variable
        parent.addChild(row := VariableItem(node))
        self.rows[node.path] = row
        row.setText(0, one_line(variable.name))
        if len(node.path) == 1:
            row.setFont(0, self._heading)
            row.setForeground(0, QColor(colours.muted))
            row.setText(1, "" if node.children else "none")
            row.setForeground(1, QColor(colours.muted))
        else:
            self._dress(row)
        for child in node.children:
            self._add(row, child)
        if node.unread and node.children:
            row.addChild(more := VariableItem(node, more=True))
            more.setText(0, f"Show {min(node.unread, MAX_CHILDREN)} more of the {node.unread:,} left")
            more.setForeground(0, QColor(colours.accent))
            more.setFirstColumnSpanned(True)
        elif node.unread:
            row.setChildIndicatorPolicy(QTreeWidgetItem.ChildIndicatorPolicy.ShowIndicator)
        row.setExpanded(node.path in self._frames.opened)

    def _find_tokens(self, row: VariableItem, run: RunState) -> None:
        """The items of a collection of integers are token ids if the collection's are."""
        parent, variable, texts = row.parent(), row.node.variable, self._frames.tokens
        assert isinstance(parent, VariableItem)
        name = variable.name
        if parent.expression:
            name = parent.expression + (f".{name}" if name.isidentifier() else f"[{name}]")
        row.expression = name
        inherits = bool(parent.node.variable.ids and variable.ids)
        row.as_tokens = parent.as_tokens if inherits else texts.are_tokens(run, name, variable)
        row.tokens = texts.text(run, variable) if row.as_tokens else ""

    def _dress(self, row: VariableItem) -> None:
        colours, node, variable = self._theme.colours, row.node, row.node.variable
        row.setFlags(row.flags() | Qt.ItemFlag.ItemIsEditable)
        halted = self._frames.halted
        assert halted
        self._find_tokens(row, halted.run)
        value = glimpse(halted.run, variable)
        # A list of ids is often wider than the column, so its text comes first.
        parts = [value, row.tokens] if variable.type == "int" else [row.tokens, value]
        row.setText(1, "  ".join(filter(None, parts)))
        row.setFont(0, self._font)
        row.setFont(1, self._bold if node.changed else self._font)
        if variable.error:
            row.setForeground(1, QColor(colours.error))
        elif node.changed:
            row.setBackground(1, tint(colours.past if halted.past else colours.paused, 0.2))
        facts = [f"{variable.name}: {variable.type}" if variable.type else variable.name, variable.text]
        facts += [f"As tokens: {row.tokens}"] * bool(row.tokens)
        facts += ["Changed since the last halt."] * node.changed
        for column in (0, 1):
            row.setToolTip(column, plain_tooltip("\n".join(facts)))
