"""Builds the input fields and containers that several panels use."""

from PySide6.QtWidgets import QFrame, QLineEdit, QPlainTextEdit, QStackedWidget, QWidget

from workbench.ui.style.theme import code_font
from workbench.ui.widgets.basic import configure


def filter_field(hint: str, name: str = "") -> QLineEdit:
    """Returns a field with a clear button. Its accessible name is `name`, or else the hint."""
    return configure(QLineEdit(), placeholderText=hint, accessibleName=name or hint, clearButtonEnabled=True)


def stacked(*pages: QWidget) -> QStackedWidget:
    stack = QStackedWidget()
    for page in pages:
        stack.addWidget(page)
    return stack


def style_as_output(box: QPlainTextEdit, name: str) -> None:
    """Makes a text box read-only and frameless, in the code font."""
    configure(box, readOnly=True, undoRedoEnabled=False, accessibleName=name)
    box.setFont(code_font())
    box.setFrameShape(QFrame.Shape.NoFrame)
