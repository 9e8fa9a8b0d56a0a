"""Draws the visible part of a tree of tokens, and lets the user zoom, fold and select."""

import functools

from PySide6.QtCore import QEvent, QPoint, QPointF, QRect, Qt
from PySide6.QtGui import (
    QColor,
    QContextMenuEvent,
    QFontMetrics,
    QHelpEvent,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
    QResizeEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QAbstractScrollArea, QFrame, QToolTip

from workbench.figures.data import Diagram
from workbench.state.analysis.colour_scales import scale_of
from workbench.state.analysis.fork_tree import Node, Tree
from workbench.state.session.run_state import RunState
from workbench.state.spelling import figure
from workbench.state.tokens.branches import Token
from workbench.state.tokens.descriptions import description
from workbench.ui.hub import Hub
from workbench.ui.panels.branches.figure import diagram_of
from workbench.ui.panels.branches.layout import HANDLE, LINK, MARGIN, Placed, TreeLayout
from workbench.ui.style.theme import GAP, tint
from workbench.ui.text.legend import Colouring
from workbench.ui.text.menu import by_key, copy_text, show_token_menu
from workbench.ui.text.token_painter import Chips, look_of
from workbench.ui.widgets.basic import configure, plain_tooltip

_ZOOMS = 0.25, 2.5
_Key = Qt.Key


class TreeView(QAbstractScrollArea):
    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName="Tree of branches")
        self.tree = Tree([])
        self.zoom = 1.0
        self.colouring = Colouring(hub)
        self._hub = hub
        self._chips = Chips(hub.theme)
        self._row_height = self._chips.height + 2 * GAP
        self._small = self.font()
        self._small.setPointSizeF(0.88 * self._small.pointSizeF())
        metrics = QFontMetrics(self._small)
        self._text_width = functools.lru_cache(4096)(lambda text: metrics.horizontalAdvance(text) + 2 * GAP)
        self._folded: set[Token] = set()
        self._selected: Token | None = None
        self._opened: Token | None = None  # the token that its long node is opened round
        self._grip: QPoint | None = None
        self.layout_ = TreeLayout(self.tree, self._folded, None, self._text_width, self._chips.arrange)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        for bar in (self.horizontalScrollBar(), self.verticalScrollBar()):
            bar.setSingleStep(self._row_height)

    def show_tree(self, tree: Tree, other_run: bool) -> None:
        self.tree = tree
        if other_run:
            self._folded, self._selected, self._opened = set(), None, None
            self._scroll_to(QPoint())
        self._arrange()

    def diagram(self, run: RunState) -> Diagram:
        return diagram_of(self.tree, self._folded, self._opened, scale_of(self._hub.settings.colour_by, run))

    def follow_selection(self) -> None:
        if (token := self._hub.selection.token) and token is not self._selected:
            self.reveal(token.original)
            self.setAccessibleDescription(description(token))
        self._selected = token
        self.viewport().update()

    def reveal(self, token: Token, below: bool = False) -> None:
        """With room to its right, and perhaps `below` it."""
        if not self.layout_.cell_of(self.tree, token) and (node := self.tree.node_of(token)):
            while node := node.parent:
                self._folded.discard(node.last)
            self._opened = token
            self._arrange()
        if box := self.rect_of(token):
            view = self.viewport().rect()
            right, bottom = (view.width() // 2, view.height() // 2) if below else (view.width() // 3, GAP)
            room = box.adjusted(-view.width() // 6, -GAP, right, bottom)
            shift = QPoint(
                min(room.left(), 0) or max(room.right() - view.right(), 0),
                min(room.top(), 0) or max(room.bottom() - view.bottom(), 0),
            )
            self._scroll_to(self._offset + shift)

    def toggle(self, node: Node) -> None:
        self._folded ^= {node.last}
        self._arrange()

    def zoom_by(self, factor: float, centre: QPoint | None = None) -> None:
        centre = self.viewport().rect().topLeft() if centre is None else centre
        fixed = self._in_tree(centre)
        self.zoom = min(max(self.zoom * factor, _ZOOMS[0]), _ZOOMS[1])
        self._fit_bars()
        self._scroll_to((fixed * self.zoom).toPoint() - centre)

    def rect_of(self, token: Token) -> QRect | None:
        """In the viewport."""
        cell = self.layout_.cell_of(self.tree, token)
        return self._in_view(self._box(*cell)) if cell else None

    def handle_of(self, node: Node) -> QRect:
        return self._in_view(self._handle(self.layout_.placed[node]))

    def paintEvent(self, _: QPaintEvent) -> None:
        colours, view = self._hub.theme.colours, self.viewport().rect()
        low, high = self._in_tree(view.topLeft()), self._in_tree(view.bottomRight())
        rows = range(max(int(low.y() - GAP) // self._row_height, 0), int(high.y()) // self._row_height + 1)
        with QPainter(self.viewport()) as painter:
            painter.fillRect(view, QColor(colours.base))
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.translate(-self._offset)
            painter.scale(self.zoom, self.zoom)
            for fork in self.layout_.forks:
                if fork.row < rows.stop and fork.children[-1].row >= rows.start:
                    self._paint_links(painter, fork, rows)
            for row in self.layout_.rows[rows.start : rows.stop]:
                for placed in row:
                    if placed.left < high.x() and placed.right + HANDLE > low.x():
                        self._paint_node(painter, placed)

    def resizeEvent(self, _: QResizeEvent) -> None:
        self._fit_bars()

    def wheelEvent(self, event: QWheelEvent) -> None:
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.zoom_by(1.0015 ** event.angleDelta().y(), event.position().toPoint())
        else:
            super().wheelEvent(event)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        found, self._grip = self._at(event.position().toPoint()), None
        if isinstance(found, Token):
            self._selected = found  # it is in view, and must not move from under the pointer
            self._hub.select_token(found)
        elif event.button() == Qt.MouseButton.RightButton:
            return
        elif found:
            self.toggle(found)
        else:
            self._grip = event.position().toPoint() + self._offset

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._grip is not None:
            self._scroll_to(self._grip - event.position().toPoint())

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        token = self._hub.selection.token if by_key(event) else self._at(event.pos())
        if not isinstance(token, Token):
            return
        if by_key(event):
            self.reveal(token.original)
        elif token is not self._hub.selection.token:
            self._selected = token
            self._hub.select_token(token)
        box = self.rect_of(token.original) if by_key(event) else None
        point = self.viewport().mapToGlobal(box.bottomLeft()) if box else event.globalPos()
        show_token_menu(self._hub, self, point, self._copy)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, token = event.key(), self._hub.selection.token
        node = self.tree.node_of(token) if token else None
        if key in (_Key.Key_Plus, _Key.Key_Equal, _Key.Key_Minus):
            self.zoom_by(0.8 if key == _Key.Key_Minus else 1.25)
        elif key == _Key.Key_Space and node:
            self.toggle(node)
        elif event.matches(QKeySequence.StandardKey.Copy):
            self._copy()
        elif key in (_Key.Key_Home, _Key.Key_End) and node:
            self._hub.select_token(node.first if key == _Key.Key_Home else node.last)
        elif key in (_Key.Key_Left, _Key.Key_Right, _Key.Key_Up, _Key.Key_Down) and self.tree.roots:
            target = self._neighbour(token, node, key) if token and node else self.tree.roots[0].first
            self._hub.select_token(target)
        else:
            super().keyPressEvent(event)

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.ToolTip or not isinstance(event, QHelpEvent):
            return super().viewportEvent(event)
        text = ""
        if isinstance(token := self._at(event.pos()), Token):
            text = f"{description(token)}\ncumulative log-probability {'≤ ' * token.bounded}{figure(token.total, 3)}"
        QToolTip.showText(event.globalPos(), plain_tooltip(text), self)
        return True

    @property
    def _offset(self) -> QPoint:
        return QPoint(self.horizontalScrollBar().value(), self.verticalScrollBar().value())

    def _neighbour(self, token: Token, node: Node, key: int) -> Token:
        offset = token.position - node.first.position
        if key == _Key.Key_Left and offset:
            return node.tokens(offset - 1, offset)[0]
        if key == _Key.Key_Left:
            return node.parent.last if node.parent else token
        if key == _Key.Key_Right:
            following = node.tokens(offset + 1, offset + 2) or [child.first for child in node.children[:1]]
            return following[0] if following else token
        siblings = node.parent.children if node.parent else self.tree.roots
        return siblings[(siblings.index(node) + (1 if key == _Key.Key_Down else -1)) % len(siblings)].first

    def _copy(self) -> None:
        copy_text(self._hub.selected_tokens)

    def _arrange(self) -> None:
        self.layout_ = TreeLayout(
            self.tree, self._folded, self._opened, self._text_width, self._chips.arrange
        )
        self._fit_bars()

    def _fit_bars(self) -> None:
        sizes = self.layout_.width, len(self.layout_.rows) * self._row_height + MARGIN
        rooms = self.viewport().width(), self.viewport().height()
        bars = self.horizontalScrollBar(), self.verticalScrollBar()
        for bar, size, room in zip(bars, sizes, rooms, strict=True):
            bar.setRange(0, max(round(size * self.zoom) - room, 0))
            bar.setPageStep(room)
        self.viewport().update()

    def _scroll_to(self, offset: QPoint) -> None:
        self.horizontalScrollBar().setValue(offset.x())
        self.verticalScrollBar().setValue(offset.y())

    def _in_tree(self, point: QPoint) -> QPointF:
        return QPointF(point + self._offset) / self.zoom

    def _in_view(self, box: QRect) -> QRect:
        return QRect(box.topLeft() * self.zoom - self._offset, box.size() * self.zoom)

    def _box(self, row: int, left: int, width: int) -> QRect:
        return QRect(left, row * self._row_height + MARGIN, width, self._chips.height)

    def _handle(self, placed: Placed) -> QRect:
        return QRect(placed.right, self._middle(placed.row) - HANDLE // 2, HANDLE, HANDLE)

    def _middle(self, row: int) -> int:
        return row * self._row_height + MARGIN + self._chips.height // 2

    def _at(self, point: QPoint) -> Token | Node | None:
        """A node stands for its handle."""
        spot = self._in_tree(point).toPoint()
        row = (spot.y() - GAP) // self._row_height
        for placed in self.layout_.rows[row] if 0 <= row < len(self.layout_.rows) else ():
            if placed.node.children and 0 <= spot.x() - placed.right <= HANDLE:
                return placed.node
            for cell, left, width in placed.cells:
                if isinstance(cell, Token) and left <= spot.x() < left + width:
                    return cell
        return None

    def _paint_links(self, painter: QPainter, fork: Placed, rows: range) -> None:
        theme, trunk = self._hub.theme, fork.right + HANDLE + LINK // 2
        painter.setPen(QPen(tint(theme.colours.muted, 0.7), 1.2))
        first, last = max(fork.row, rows.start - 1), min(fork.children[-1].row, rows.stop)
        painter.drawLine(trunk, self._middle(first), trunk, self._middle(last))
        painter.drawLine(trunk - LINK // 2, self._middle(fork.row), trunk, self._middle(fork.row))
        for child in fork.children:
            if child.row in rows:
                painter.drawLine(trunk, self._middle(child.row), child.left - 1, self._middle(child.row))

    def _paint_node(self, painter: QPainter, placed: Placed) -> None:
        theme, node, run = self._hub.theme, placed.node, placed.node.first.branch.run
        ink = QColor(theme.run_colour(run.number) if RunState.of(run).tree.graft else theme.colours.muted)
        for cell, left, width in placed.cells:
            box = self._box(placed.row, left, width)
            if isinstance(cell, str):
                painter.setFont(self._small)
                painter.setPen(ink)
                painter.drawText(box, Qt.AlignmentFlag.AlignCenter, cell)
                continue
            self._chips.paint(painter, placed.parts[cell], box, look_of(cell, self.colouring.shade(cell)))
            if cell is self._hub.selection.token:
                self._chips.outline(painter, box)
        if node.children:
            handle = self._handle(placed)
            x, y, arm = handle.left() + HANDLE // 2, handle.top() + HANDLE // 2, HANDLE // 4
            painter.setPen(QPen(ink, 1.2))
            painter.drawEllipse(handle)
            painter.drawLine(x - arm, y, x + arm, y)
            if not placed.children:
                painter.drawLine(x, y - arm, x, y + arm)
