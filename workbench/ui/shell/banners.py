"""Notices above the editor: progress, errors and what to do about them."""

from PySide6.QtWidgets import QFrame, QLabel, QProgressBar, QPushButton, QWidget

from workbench.ui.hub import Alert, Hub
from workbench.ui.style.theme import GAP, tint
from workbench.ui.widgets.basic import (
    ButtonRow,
    IconButton,
    column,
    configure,
    no_mnemonic,
    plain_label,
    row,
    single_shot,
)

_LONGEST = 600
_BRIEF_MS = 6000


class Banner(QFrame):
    def __init__(self, hub: Hub, notice: Alert) -> None:
        super().__init__()
        configure(self, objectName="banner")
        self.notice = notice
        self._theme = hub.theme
        self._icon = QLabel()
        self.text = plain_label(wrap=True, selectable=True)
        self._bar = configure(QProgressBar(), textVisible=False, accessibleName="Progress")
        self._bar.setFixedWidth(40 * GAP)
        self.button = QPushButton()
        self.button.clicked.connect(self._act)
        self._close = IconButton(hub.theme, "close", "Dismiss", lambda: hub.notice_ended.emit(notice.topic))
        self._fade = single_shot(self, _BRIEF_MS, self._close.click)
        self.offers = ButtonRow(leading=True)
        for wide in (self.text, self.offers):
            wide.setMinimumWidth(30 * GAP)  # Otherwise a long path or row would widen the window.
        words = column(self.text, self.offers, spacing=1)
        self.setLayout(row(self._icon, words, self._bar, self.button, self._close, margin=2, grow=words))
        hub.theme.changed.connect(self._restyle)
        self.show_notice(notice)
        self._restyle()

    def show_notice(self, notice: Alert) -> None:
        restyle, self.notice = notice.error != self.notice.error, notice
        self.text.setText(notice.text if len(notice.text) <= _LONGEST else notice.text[:_LONGEST] + "…")
        self._close.setVisible(notice.closable)
        self.button.setVisible(notice.action is not None)
        self.button.setText(no_mnemonic(notice.action[0]) if notice.action else "")
        self.offers.show_actions(notice.offers)
        self._bar.setVisible(notice.progress is not None)
        if notice.progress:
            done, total = notice.progress
            self._bar.setMaximum(1000 if total else 0)
            self._bar.setValue(1000 * done // total if total else 0)
        self._fade.stop()
        if notice.brief:
            self._fade.start()
        if restyle:
            self._restyle()

    def _act(self) -> None:
        if self.notice.action:
            self.notice.action[1]()

    def _restyle(self) -> None:
        colours, error = self._theme.colours, self.notice.error
        icon = "alert-circle-outline" if error else "information-outline"
        colour = colours.error if error else colours.accent
        self._icon.setPixmap(self._theme.icon(icon, colour).pixmap(18))
        background = tint(colour, 0.13)
        self.setStyleSheet(f"#banner {{ background: {background.name(background.NameFormat.HexArgb)}; }}")


class Banners(QWidget):
    def __init__(self, hub: Hub) -> None:
        super().__init__()
        self.shown: dict[str, Banner] = {}
        self._hub = hub
        self._layout = column()
        self.setLayout(self._layout)
        hub.noticed.connect(self._show)
        hub.notice_ended.connect(self._remove)

    def _show(self, notice: Alert) -> None:
        if notice.topic in self.shown:
            self.shown[notice.topic].show_notice(notice)
        else:
            self.shown[notice.topic] = Banner(self._hub, notice)
            self._layout.addWidget(self.shown[notice.topic])

    def _remove(self, topic: str) -> None:
        if banner := self.shown.pop(topic, None):
            banner.hide()
            banner.deleteLater()
