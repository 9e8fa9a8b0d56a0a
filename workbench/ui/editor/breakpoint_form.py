"""Shows the form that edits one breakpoint's condition, hit count and log message."""

from collections.abc import Callable

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QFormLayout, QFrame, QLineEdit, QPushButton

from workbench.state.workspace.breakpoints import Spot
from workbench.ui.editor.gutter import MarkedEdit
from workbench.ui.style.theme import GAP, code_font
from workbench.ui.widgets.basic import column, configure, plain_label, row, spinner

_MOST_HITS = 10**9


def _field(name: str, example: str, text: str) -> QLineEdit:
    field = configure(QLineEdit(text), placeholderText=example, accessibleName=name)
    field.setFont(code_font())
    return field


class SpotEditor(QFrame):
    def __init__(
        self, editor: MarkedEdit, line: int, put: Callable[[Spot], None], toggle: Callable[[int], None]
    ) -> None:
        super().__init__(editor, Qt.WindowType.Popup)
        configure(self, objectName="palette", accessibleName=f"Breakpoint on line {line}")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._line, self._put, self._toggle = line, put, toggle
        spot = editor.spots.by_line.get(line, Spot(line))
        self.condition = _field("Condition", "len(answer) > 3", spot.condition)
        self.hits = spinner("Only hits that meet the condition count", 1, _MOST_HITS, spot.hits)
        self.log = _field("Log message", "got {token}", spot.log)
        form = QFormLayout()
        form.setVerticalSpacing(GAP)
        for name, field in (("Only if", self.condition), ("From hit", self.hits), ("Log instead", self.log)):
            form.addRow(plain_label(name), field)
        fault = editor.spots.problems.get(line, "")
        hollow = editor.why_hollow(line) if line in editor.spots.by_line else ""
        problem = plain_label(fault or hollow, "error" if fault else "muted", wrap=True)
        remove, done = QPushButton("Remove"), configure(QPushButton("Set"), objectName="primary")
        remove.clicked.connect(self._remove)
        done.clicked.connect(self._accept)
        buttons = row(plain_label(f"Breakpoint on line {line}", "muted"), remove, done)
        buttons.setStretch(0, 1)
        self.setLayout(layout := column(problem, buttons, margin=2, spacing=2))
        layout.insertLayout(0, form)
        problem.setVisible(bool(problem.text()))
        remove.setVisible(line in editor.spots.by_line)

    def open_at(self, corner: QPoint) -> None:
        self.resize(110 * GAP, self.sizeHint().height())
        bottom = self.screen().availableGeometry().bottom()
        self.move(corner.x(), min(corner.y(), bottom - self.height()))
        self.show()
        self.condition.setFocus()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            focused = self.focusWidget()
            (focused.click if isinstance(focused, QPushButton) else self._accept)()
        else:
            super().keyPressEvent(event)

    def _accept(self) -> None:
        self.hits.interpretText()
        hits = int(self.hits.value())
        terms = self.condition.text().strip(), hits * (hits > 1), self.log.text()
        self._put(Spot(self._line, *terms))
        self.close()

    def _remove(self) -> None:
        self._toggle(self._line)
        self.close()
