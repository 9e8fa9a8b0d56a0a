"""Draws the editor's margin: line numbers, breakpoints, syntax errors, and the arrow of a halted run."""

from typing import NamedTuple

from PySide6.QtCore import QEvent, QPoint, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QHelpEvent, QMouseEvent, QPainter, QPaintEvent, QPen, QPolygonF, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit, QToolTip, QWidget

from workbench.state.workspace.breakpoints import Spot, Spots
from workbench.ui.style.theme import GAP, Colours, Theme, tint
from workbench.ui.widgets.basic import configure, plain_tooltip

_RADIUS = 5.0
_MARKS_X = 3 * GAP - 1
_ARROW_ROOM = 4 * GAP


class Arrow(NamedTuple):
    line: int
    past: bool
    innermost: bool = True  # False marks the line of a caller.
    runs: str = ""  # the code that is running there, if the line has been edited since

    def colour(self, colours: Colours) -> str:
        return colours.past if self.past else colours.paused


def _polygon(centre: QPointF, *corners: tuple[float, float]) -> QPolygonF:
    return QPolygonF([centre + QPointF(*corner) for corner in corners])


class MarkedEdit(QPlainTextEdit):
    """A text box with the marks that a gutter shows."""

    def __init__(self) -> None:
        super().__init__()
        self._problem: tuple[QTextCursor, str] | None = None
        self.spots = Spots()
        self.unreached: dict[
            int, str
        ] = {}  # The current runs cannot hit these breakpoints, for these reasons.
        self.arrow: Arrow | None = None
        self._mark: tuple[QTextCursor, bool] | None = None  # a cursor follows its line through edits

    @property
    def marked_line(self) -> int | None:
        return self._mark[0].blockNumber() + 1 if self._mark else None

    @property
    def marks_error(self) -> bool:
        return bool(self._mark and self._mark[1])

    @property
    def problem_line(self) -> int | None:
        return self._problem[0].blockNumber() + 1 if self._problem else None

    def why_hollow(self, line: int) -> str:
        """Returns why the breakpoint on this line cannot be hit, or "" if it can."""
        return self.spots.obstacle(line) or self.unreached.get(line, "")

    def problem_at(self, y: int) -> str:
        if not self._problem:
            return ""
        box = self.cursorRect(self._problem[0])
        return self._problem[1] if box.top() <= y <= box.bottom() else ""


class Gutter(QWidget):
    toggled = Signal(int)
    edit_wanted = Signal(int)

    def __init__(self, editor: MarkedEdit, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Breakpoints and line numbers", mouseTracking=True)
        self._editor, self._theme = editor, theme
        self._hovered: int | None = None
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.PreventContextMenu)
        self.setParent(editor)  # which sends it events

    def fitting_width(self) -> int:
        digits = "0" * max(len(str(self._editor.blockCount())), 2)
        return 5 * GAP + self._editor.fontMetrics().horizontalAdvance(digits) + _ARROW_ROOM

    def line_at(self, y: int) -> int | None:
        cursor = self._editor.cursorForPosition(QPoint(0, y))
        box = self._editor.cursorRect(cursor)
        return cursor.blockNumber() + 1 if box.top() <= y <= box.bottom() + 1 else None

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ToolTip and isinstance(event, QHelpEvent):
            text = self._editor.problem_at(event.pos().y()) or self._describe(self.line_at(event.pos().y()))
            QToolTip.showText(event.globalPos(), plain_tooltip(text), self)
            return True
        if event.type() == QEvent.Type.Leave:
            self._hover(None)
        return super().event(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._hover(self.line_at(round(event.position().y())))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if not (line := self.line_at(round(event.position().y()))) or self._editor.isReadOnly():
            return
        if event.button() == Qt.MouseButton.LeftButton:
            self.toggled.emit(line)
        elif event.button() == Qt.MouseButton.RightButton:
            self.edit_wanted.emit(line)

    def paintEvent(self, _: QPaintEvent) -> None:
        editor = self._editor
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(self._theme.colours.base))
            painter.setFont(editor.font())
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            block = editor.firstVisibleBlock()
            while block.isValid():
                top = editor.blockBoundingGeometry(block).translated(editor.contentOffset()).top()
                if top > self.height():
                    break
                box = QRectF(0, top, self.width(), editor.fontMetrics().height())
                self._paint_line(painter, block.blockNumber() + 1, box)
                block = block.next()

    def _hover(self, line: int | None) -> None:
        if line != self._hovered:
            self._hovered = line
            self.update()

    def _describe(self, line: int | None) -> str:
        editor = self._editor
        if not line or not (spot := editor.spots.by_line.get(line)):
            return ""
        notes = [
            "Breakpoint" + f" {spot.terms}" * bool(spot.terms),
            editor.spots.problems.get(line),
            editor.why_hollow(line),
            "Right-click, or press Shift+F9, for a condition, a hit count or a log message.",
        ]
        return "\n".join(filter(None, notes))

    def _paint_line(self, painter: QPainter, line: int, box: QRectF) -> None:
        editor, colours = self._editor, self._theme.colours
        centre, colour = QPointF(_MARKS_X, box.center().y()), colours.muted
        if line == editor.marked_line:
            colour = colours.error if editor.marks_error else colours.accent
            painter.fillRect(QRectF(0, box.top(), GAP, box.height()), QColor(colour))
        elif line == editor.textCursor().blockNumber() + 1:
            colour = colours.text
        if spot := editor.spots.by_line.get(line):
            self._paint_spot(painter, spot, centre)
        elif line == editor.problem_line:
            painter.setPen(QPen(QColor(colours.error), 1.8))
            for slope in (3, -3):
                painter.drawLine(centre - QPointF(3, slope), centre + QPointF(3, slope))
        elif line == self._hovered and not editor.isReadOnly():
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(tint(colours.error, 0.3))
            painter.drawEllipse(centre, _RADIUS, _RADIUS)
        if (arrow := editor.arrow) and arrow.line == line:
            self._paint_arrow(painter, arrow, QPointF(box.right() - _ARROW_ROOM / 2, centre.y()))
        painter.setPen(QColor(colours.error if line == editor.problem_line else colour))
        painter.drawText(box.adjusted(0, 0, -_ARROW_ROOM, 0), Qt.AlignmentFlag.AlignRight, str(line))

    def _paint_spot(self, painter: QPainter, spot: Spot, centre: QPointF) -> None:
        """A diamond logs, a bar has terms, and a hollow one cannot be hit."""
        colours, broken = self._theme.colours, spot.line in self._editor.spots.problems
        colour = QColor(colours.error if spot.enabled else colours.muted)
        active = not (broken or self._editor.why_hollow(spot.line))
        painter.setPen(QPen(colour, 1.4))
        painter.setBrush(colour if active else Qt.BrushStyle.NoBrush)
        if spot.log:
            reach = _RADIUS + 0.5
            painter.drawPolygon(_polygon(centre, (-reach, 0), (0, -reach), (reach, 0), (0, reach)))
        else:
            painter.drawEllipse(centre, _RADIUS - 0.5, _RADIUS - 0.5)
        if broken:
            painter.drawLine(centre + QPointF(-3, 3), centre + QPointF(3, -3))
        elif spot.condition or spot.hits > 1:
            bar = QRectF(centre.x() - 3, centre.y() - 1, 6, 2)
            painter.fillRect(bar, QColor(colours.base) if active else colour)

    def _paint_arrow(self, painter: QPainter, arrow: Arrow, centre: QPointF) -> None:
        """It points back in the past."""
        colour, way = QColor(arrow.colour(self._theme.colours)), -1 if arrow.past else 1
        painter.setPen(QPen(colour, 1.4))
        painter.setBrush(colour if arrow.innermost and not arrow.runs else Qt.BrushStyle.NoBrush)
        painter.drawPolygon(_polygon(centre, (-3.5 * way, -4.5), (4 * way, 0), (-3.5 * way, 4.5)))
