"""Draws messages as a sequence diagram, with arrows between the lifelines of the client and the runs."""

from PySide6.QtCore import QPoint, QRect, Qt, Signal
from PySide6.QtGui import QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen, QResizeEvent
from PySide6.QtWidgets import QAbstractScrollArea, QFrame

from workbench.state.run_info import RunInfo
from workbench.state.spelling import one_line
from workbench.state.traffic.messages import Message
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP, ink
from workbench.ui.widgets.basic import configure

_WIDEST, _NARROWEST = 40 * GAP, 2 * GAP  # between lifelines


class Diagram(QAbstractScrollArea):
    """Only those who take part in the visible messages have a lifeline."""

    picked = Signal(Message)

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName="Sequence diagram")
        self._hub = hub
        self._messages: list[Message] = []
        self._row = self.fontMetrics().height() + 2 * GAP
        self.setFrameShape(QFrame.Shape.NoFrame)

    def show_messages(self, messages: list[Message]) -> None:
        self._messages = messages
        page = max(self.viewport().height() // self._row - 1, 1)
        self.verticalScrollBar().setRange(0, max(len(messages) - page, 0))
        self.verticalScrollBar().setPageStep(page)
        self.viewport().update()

    def visible(self) -> list[Message]:
        bar = self.verticalScrollBar()
        return self._messages[bar.value() : bar.value() + bar.pageStep() + 1]

    def lifelines(self) -> dict[RunInfo | None, int]:
        runs = {run for each in self.visible() for run in (each.sender, *each.receivers) if run}
        step = min(max((self.viewport().width() - _WIDEST) // max(len(runs), 1), _NARROWEST), _WIDEST)
        ordered = [None, *sorted(runs, key=lambda run: run.number)]
        return {run: 6 * GAP + index * step for index, run in enumerate(ordered)}

    def paintEvent(self, _: QPaintEvent) -> None:
        theme, lines, view = self._hub.theme, self.lifelines(), self.viewport().rect()
        with QPainter(self.viewport()) as painter:
            painter.fillRect(view, ink(theme.colours.base))
            named = -_WIDEST
            for run, x in lines.items():
                colour = theme.run_colour(run.number) if run else theme.colours.muted
                painter.fillRect(x, self._row, 1, view.height(), ink(colour, 0.5))
                if x > named + 8 * GAP:
                    painter.setPen(ink(colour))
                    named, name = x, f"#{run.number}" if run else "you"
                    painter.drawText(QRect(x - 40, 0, 80, self._row), Qt.AlignmentFlag.AlignCenter, name)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for index, message in enumerate(self.visible(), 1):
                self._paint_message(painter, message, lines, index * self._row)

    def resizeEvent(self, _: QResizeEvent) -> None:
        self.show_messages(self._messages)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if 0 <= (index := int(event.position().y()) // self._row - 1) < len(visible := self.visible()):
            self.picked.emit(visible[index])

    def keyPressEvent(self, event: QKeyEvent) -> None:
        bar, messages, focus = self.verticalScrollBar(), self._messages, self._hub.focus
        steps = {
            Qt.Key.Key_Up: -1,
            Qt.Key.Key_Down: 1,
            Qt.Key.Key_PageUp: -bar.pageStep(),
            Qt.Key.Key_PageDown: bar.pageStep(),
            Qt.Key.Key_Home: -len(messages),
            Qt.Key.Key_End: len(messages),
        }
        if not (messages and (step := steps.get(Qt.Key(event.key())))):
            super().keyPressEvent(event)
            return
        # With no message selected, the keys enter the view at its top or its bottom.
        edge = bar.value() - 1 if step > 0 else min(bar.value() + bar.pageStep(), len(messages))
        here = next((index for index, each in enumerate(messages) if each is focus), edge)
        index = min(max(here + step, 0), len(messages) - 1)
        bar.setValue(min(max(bar.value(), index - bar.pageStep() + 1), index))
        self.setAccessibleDescription(messages[index].text)
        self.picked.emit(messages[index])

    def _paint_message(
        self, painter: QPainter, message: Message, lines: dict[RunInfo | None, int], top: int
    ) -> None:
        theme, y, width = self._hub.theme, top + self._row - GAP, self.viewport().width()
        if message is self._hub.focus:
            painter.fillRect(0, top, width, self._row, ink(theme.colours.accent, 0.12))
        lost = message.kind == "dropped"
        ends = [lines[run] for run in message.receivers]
        start = ends[0] if lost and ends else lines[message.sender]
        failed, broadcast = lost or message.failed, message.kind == "topic"
        own = theme.run_colour(message.sender.number) if message.sender else theme.colours.text
        colour = ink(theme.colours.error if failed else own)
        painter.setPen(QPen(colour, 1.2, Qt.PenStyle.DashLine if broadcast else Qt.PenStyle.SolidLine))
        painter.setBrush(colour)
        left = min([start, *ends])
        painter.drawLine(left, y, max([start, *ends]), y)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.drawEllipse(QPoint(start, y), 2, 2)
        for end in set(ends) - {start}:
            back = -6 if end > start else 6
            painter.drawPolygon([QPoint(end, y), QPoint(end + back, y - 3), QPoint(end + back, y + 3)])
        text = "✕ " * failed + one_line(f"{message.topic}: {message.text}" if broadcast else message.text)
        text = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, width - left - 3 * GAP)
        painter.setPen(colour if failed else ink(theme.colours.text))
        painter.drawText(left + 2 * GAP, y - GAP, text)
