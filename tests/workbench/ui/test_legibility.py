"""Texts and marks stay legible in a small window and in the dark theme."""

from PySide6.QtGui import QColor, QPainter
from PySide6.QtWidgets import QCheckBox, QStyle, QStyleOptionComboBox

from tests.support import in_main
from workbench.assist.messages import Problem
from workbench.state.colours import LIGHT
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.panels.timeline import TimelinePanel
from workbench.ui.panels.timeline.styles import Key

LOGGING = in_main("""
    for step in range(3):
        inferlet.log(samples=step, temperature=0.5, correctness=step / 3, mean_of_answers=11, time_taken=2)
""")


def shows_whole(combo):
    combo.initStyleOption(option := QStyleOptionComboBox())
    parts = QStyle.ComplexControl.CC_ComboBox, option, QStyle.SubControl.SC_ComboBoxEditField, combo
    fits = (
        combo.fontMetrics().horizontalAdvance(combo.currentText())
        < combo.style().subControlRect(*parts).width()
    )
    return fits and combo.visibleRegion().boundingRect() == combo.rect()


def test_nothing_is_cut_in_a_small_window(open_window, tiny, monkeypatch):
    user = open_window(tiny)
    user.run(LOGGING)
    user.window.showNormal()
    user.window.resize(1280, 720)
    user.command("View: Reset this layout")

    drawn, draw, editor = [], QPainter.drawText, user.editor
    with monkeypatch.context() as patch:
        patch.setattr(QPainter, "drawText", lambda *given: (drawn.append(given[-1]), draw(*given)))
        editor.show_problems([Problem(start=0, end=6, message="Wrong. " * 50)])
        editor.viewport().grab()
    assert {text[-1] for text in drawn if text.startswith("Wrong.")} == {"…"}

    results = user.show(ResultsPanel)
    user.wait(lambda: results.table.isVisible() and results.table.model().rowCount() == 3)
    results.plot_button.click()
    pickers, table = (results.plot.up, results.plot.across, results.plot.split), results.table
    user.wait(lambda: all(each.isVisible() and shows_whole(each) for each in pickers))
    last = table.columnAt(table.viewport().width() - 1)
    assert table.columnViewportPosition(last) + table.columnWidth(last) == table.viewport().width()

    user.command("View: Traffic layout")
    key = user.show(TimelinePanel).findChild(Key)
    user.wait(lambda: key.isVisible() and all(key.rect().contains(box) for _, box in key.places()))

    user.command("Theme: Dark")
    user.qtbot.addWidget(box := QCheckBox(checked=True))
    image = box.grab().toImage()
    colours = [image.pixelColor(x, y) for x in range(image.width()) for y in range(image.height())]
    assert colours.count(QColor(LIGHT.accent)) > 50
    assert any(colour.lightness() > 240 for colour in colours)
