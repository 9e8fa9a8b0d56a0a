"""The text beside the Why panel's view: the baseline, the generated answers and the largest changes."""

from PySide6.QtGui import QFont, QTextBlockFormat, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QFrame, QTextEdit

from workbench.state.spelling import figure
from workbench.state.tokens.rivals import Ranking
from workbench.state.why.study import Study, signed
from workbench.ui.style.theme import GAP, Colours, Theme, code_font, ink
from workbench.ui.widgets.basic import configure

Line = tuple[str, str]  # This is a style and a text.

_LISTED = 6
_UNSEEN = 5e-4  # A smaller difference does not show in three places.


def report_of(study: Study, ranking: Ranking | None) -> list[Line]:
    """`ranking` is the inspector's whole distribution at the first token's place, once that is known."""
    if (baseline := study.baseline) is None:
        return []
    measure, inspected = study.plan.question.measure, study.plan.question.inspected(ranking)
    differs = inspected is not None and abs(baseline - inspected) > _UNSEEN
    lines = [("muted", measure), ("large", f"{'≈ ' * differs}{figure(baseline, 3)} nats")]
    if differs:
        text = f"The inspector has {figure(inspected, 3)}. Here the rounding depends on the shape of a batch."
        lines.append(("muted", text))
    if any(token.combination and not token.combination.is_plain for token in study.plan.subject.answer):
        lines.append(("muted", "This is the model alone, without the formula that the run picked from."))
    if study.plan.second:
        lines.append(("plain", f"After the second prompt: {figure(study.second, 3)}"))
        lines += [("warning", remark)] if (remark := study.plan.second.remark) else []
    if study.picked and (run := study.outcome):
        before, after = (text or ("…" if run.live else "(nothing)") for text in study.answers())
        lines.append(("heading", study.deed(study.picked)))
        lines.append(("warning", run.failure.message) if run.failure else ("code", after))
        if before == after and not run.live:
            lines.append(("muted", "That is the same as with nothing changed."))
        else:
            lines += [("heading", "With nothing changed"), ("code", before)]
    if largest := study.largest(_LISTED):
        lines.append(("heading", "Largest changes"))
        lines += [("plain", f"{signed(study.change(cell))}\t{study.name(cell)}") for cell in largest]
    return lines


class Report(QTextEdit):
    """Qt gets characters and formats, and never any markup."""

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Results", readOnly=True, undoRedoEnabled=False, tabChangesFocus=True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setMinimumSize(20 * GAP, 10 * GAP)
        self.setTabStopDistance(self.fontMetrics().horizontalAdvance("+00.000"))
        self.document().setDocumentMargin(2 * GAP)
        self._theme = theme
        self._shown: tuple[list[Line], Colours] | None = None

    def show_lines(self, lines: list[Line]) -> None:
        colours, bar = self._theme.colours, self.verticalScrollBar()
        if self._shown == (lines, colours):
            return
        self._shown, scrolled = (lines, colours), bar.value()
        self.clear()
        cursor = QTextCursor(self.document())
        for index, (style, text) in enumerate(lines):
            block, letters = QTextBlockFormat(), QTextCharFormat()
            block.setTopMargin(2 * GAP * (style == "heading"))
            if style == "code":
                letters.setFont(code_font())
            if style in ("heading", "large"):
                letters.setFontWeight(QFont.Weight.Bold)
            if style == "large":
                letters.setFontPointSize(1.25 * self.font().pointSizeF())
            shade = {"muted": colours.muted, "heading": colours.muted, "warning": colours.warning}
            letters.setForeground(ink(shade.get(style, colours.text)))
            if index:
                cursor.insertBlock(block)
            cursor.insertText(text.replace("\n", "↵" * (style == "code") or "\u2028"), letters)
        bar.setValue(scrolled)
