"""The controls with which the user puts a question to the Why panel."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QTabBar, QWidget

from workbench.state.why.question import MAPS, Map, Question
from workbench.state.why.spans import Unit, units_of
from workbench.state.why.subject import Subject, text_of
from workbench.ui.panels.why.rival_field import RivalField
from workbench.ui.widgets.basic import TextField, choices, column, configure, exact_text, plain_label, strip
from workbench.ui.widgets.wrapping_row import WrappingRow

_METHODS = ("Set to zero", "Patch from a second prompt")
_LONG_PROMPT = 128  # For a longer prompt, the default map changes only the last token.


class QuestionBar(QWidget):
    changed = Signal()  # The user has changed the question.

    def __init__(self, run_button: QWidget) -> None:
        super().__init__()
        self.subject: Subject | None = None  # The controls belong to this.
        self._units: list[Unit] = []
        self.tabs = configure(QTabBar(), objectName="even", accessibleName="What to change", drawBase=False)
        self.tabs.addTab("Prompt")
        self.tabs.addTab("Inside")
        self.target, self.rival = plain_label(), RivalField()
        self.unit = choices("What to leave out", (), self._note_change)
        self.unit.setSizeAdjustPolicy(self.unit.SizeAdjustPolicy.AdjustToContents)
        self.kind = choices("Which map", (each.name for each in MAPS), self._note_change)
        self.method = choices("How to change each cell", _METHODS, self._note_change)
        self.second = configure(TextField(3), accessibleName="Second prompt")
        self._second_row = QWidget()
        self._second_row.setLayout(layout := strip(self.method, self.second))
        layout.setAlignment(self.method, Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignLeft)
        first = WrappingRow(self.tabs, self.target, self.rival, self.unit, self.kind, run_button)
        self.setLayout(column(first, self._second_row))
        for signal in (self.tabs.currentChanged, self.rival.changed, self.second.textChanged):
            signal.connect(lambda *_: self._note_change())
        self._note_change()

    @property
    def inside(self) -> bool:
        return bool(self.tabs.currentIndex())

    @property
    def question(self) -> Question | None:
        if not self.subject:
            return None
        if not self.inside:
            return Question(self.subject.answer, self.rival.rival, self._units[self.unit.currentIndex()])
        second = exact_text(self.second) if self.method.currentIndex() else None
        return Question(self.subject.answer, self.rival.rival, MAPS[self.kind.currentIndex()], second)

    def clear(self) -> None:
        self.subject = None
        self.rival.show_token(None, None)

    def adopt(self, subject: Subject, unit: Unit, asked: Question | None) -> None:
        """Shows a question that was `asked` about the subject before. Without one, the tab stays."""
        self.subject, self._units = None, units_of(subject.prompt)
        parts, second = (asked.parts, asked.second) if asked else (unit, None)
        self.rival.show_token(subject.answer[0], asked.rival if asked else None)
        self.unit.clear()
        self.unit.addItems([f"Leave out each {each}" for each in self._units])
        self.unit.setCurrentIndex(self._units.index(unit if isinstance(parts, Map) else parts))
        self.second.setPlainText(text_of(subject.prompt) if second is None else second)
        self.second.moveCursor(self.second.textCursor().MoveOperation.End)
        if isinstance(parts, Map):
            self.kind.setCurrentIndex(MAPS.index(parts))
            self.method.setCurrentIndex(second is not None)
        elif MAPS[self.kind.currentIndex()].of_heads:
            self.kind.setCurrentIndex(len(subject.prompt) > _LONG_PROMPT)
        if asked:
            self.tabs.setCurrentIndex(isinstance(parts, Map))
        self._note_change()
        self.subject = subject

    def _note_change(self) -> None:
        self.unit.setVisible(not self.inside)
        self.kind.setVisible(self.inside)
        self._second_row.setVisible(self.inside)
        self.second.setVisible(bool(self.method.currentIndex()))
        if self.subject:
            self.changed.emit()
