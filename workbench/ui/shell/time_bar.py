"""The bar whose slider moves through the time of an open recording."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSlider, QToolBar

from workbench.ui.hub import Hub
from workbench.ui.services.recordings import Recordings
from workbench.ui.widgets.basic import IconButton, configure, plain_label, plain_tooltip

_STEPS = 2000


class TimeBar(QToolBar):
    def __init__(self, hub: Hub, recordings: Recordings) -> None:
        super().__init__()
        self._recordings = recordings
        configure(self, objectName="Recording", movable=False)
        self.toggleViewAction().setVisible(False)
        self._hub = hub
        self._shown: object = None
        self.name, self.place = plain_label(), plain_label(role="muted")
        self.place.setMinimumWidth(self.fontMetrics().horizontalAdvance("000.00 of 000.00 s · reading…"))
        self.slider = configure(
            QSlider(Qt.Orientation.Horizontal), maximum=_STEPS, pageStep=_STEPS // 20, accessibleName="Time"
        )
        close = IconButton(hub.theme, "close", "Close the recording", recordings.dismiss)
        for widget in (self.name, self.slider, self.place, close):
            self.addWidget(widget)
        self.slider.valueChanged.connect(self._move)
        hub.changed.connect(self._refresh)
        self.hide()

    def _move(self, step: int) -> None:
        if playback := self._hub.playback:
            start, end = playback.contents.start, playback.contents.end
            self._recordings.seek(end if step == _STEPS else start + (end - start) * step / _STEPS)

    def _refresh(self) -> None:
        playback = self._hub.playback
        self.setVisible(playback is not None)
        if not playback:
            return
        contents = playback.contents
        if playback is not self._shown:
            self._shown = playback
            self.slider.blockSignals(True)
            self.slider.setValue(_STEPS)
            self.slider.blockSignals(False)
            name = self.fontMetrics().elidedText(contents.path.name, Qt.TextElideMode.ElideMiddle, 260)
            self.name.setText(f"Recording {name} ")
            self.name.setToolTip(plain_tooltip(str(contents.path)))
        reading = " · reading…" * self._recordings.seeking
        elapsed = max(playback.moment - contents.start, 0)
        self.place.setText(f" {elapsed:.2f} of {contents.end - contents.start:.2f} s{reading}")
