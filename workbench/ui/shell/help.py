"""Carries out the Help menu's commands, and writes the window's error banners to the log."""

import asyncio
from contextlib import suppress
from pathlib import Path

from PySide6.QtCore import QObject, QUrl
from PySide6.QtGui import QDesktopServices, QGuiApplication
from PySide6.QtWidgets import QDialog, QDialogButtonBox, QFormLayout, QLabel, QWidget

from engine.protocol.commands import Diagnose
from engine.protocol.errors import EngineError
from engine.protocol.home import logs_dir
from engine.protocol.values import Check
from engine.protocol.versions import versions
from workbench import desktop, log_file
from workbench.log_file import log
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.style.theme import GAP, app_icon
from workbench.ui.widgets.basic import answer, column, plain_label, row

_LOG_LINES, _DIAGNOSIS_SECONDS = 80, 20


class Help(QObject):
    def __init__(self, hub: Hub, link: EngineLink, window: QWidget) -> None:
        super().__init__(hub)
        self._hub, self._link, self._window = hub, link, window
        hub.noticed.connect(self._log_error)

    def _log_error(self, notice: Alert) -> None:
        if notice.error:
            log.warning("%s", notice.text)

    async def about(self) -> None:
        own, *others = await asyncio.to_thread(lambda: list(versions()))
        dialog = QDialog(self._window)
        dialog.setWindowTitle("About Pie Workbench")
        (icon := QLabel()).setPixmap(app_icon().pixmap(64))
        (title := plain_label(f"{own.topic} {own.text}")).setStyleSheet("font-size: 15pt; font-weight: 600")
        words = column(title, plain_label("Program LLM inference, and see inside it."), spacing=1)
        (form := QFormLayout(table := QWidget())).setContentsMargins(0, 0, 0, 0)
        form.setHorizontalSpacing(4 * GAP)
        for check in others:
            form.addRow(plain_label(check.topic, "muted"), plain_label(check.text, selectable=True))
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Close)
        buttons.rejected.connect(dialog.reject)
        copy = buttons.addButton("Copy diagnostics", QDialogButtonBox.ButtonRole.ActionRole)
        copy.clicked.connect(lambda: self._hub.spawn(self.copy_diagnostics()))
        heading = row(icon, words, spacing=3, grow=words)
        dialog.setLayout(column(heading, table, buttons, margin=5, spacing=4))
        await answer(dialog)

    async def copy_diagnostics(self) -> None:
        self._tell("Checking the installation…", waiting=True)
        checks = [*await self._installation(), *self._state()]
        lines = [f"{each.topic}: {each.text}" + f" PROBLEM. {each.fix}" * bool(each.fix) for each in checks]
        text = "\n".join([*lines, "", *await asyncio.to_thread(log_file.last_lines, _LOG_LINES)])
        if (home := Path.home()) != home.parent:
            text = text.replace(str(home), "~")
        QGuiApplication.clipboard().setText(text)
        self._tell(
            "The diagnostics are on the clipboard. They name files and models, so read them before you share them."
        )

    def show_log(self) -> None:
        if not (path := log_file.path()):
            self._hub.complain("help", f"There is no log: {logs_dir()} cannot be written.")
        else:
            self._tell(f"The log is {path}")
            QDesktopServices.openUrl(QUrl.fromLocalFile(path))

    async def add_desktop_entry(self) -> None:
        try:
            await asyncio.to_thread(desktop.add)
        except EngineError as error:
            self._hub.complain("help", str(error))
        else:
            self._tell("Pie Workbench is now among your applications.")

    def _tell(self, text: str, waiting: bool = False) -> None:
        self._hub.noticed.emit(Alert("help", text, progress=(0, None) if waiting else None))

    async def _installation(self) -> list[Check]:
        """Returns the built-in engine's checks of the installation, or else only the versions."""
        if not self._link.target:
            with suppress(EngineError, TimeoutError):
                return await asyncio.wait_for(self._link.request(Diagnose()), _DIAGNOSIS_SECONDS)
        return await asyncio.to_thread(lambda: list(versions()))

    def _state(self) -> list[Check]:
        session, screen = self._hub.session, self._window.screen()
        size, place = screen.size(), "on a server" if self._link.target else "built in"
        resolution = f"{size.width()}x{size.height()} at {screen.devicePixelRatio():g}x"
        return [
            Check("Display", f"{QGuiApplication.platformName()}, {resolution}"),
            Check("Engine", f"{place}, {session.engine}; live runs: {len(session.live)}"),
            *(
                Check("Model", f"{each.source}: {each.description}, on {each.device}, {each.pages:,} pages")
                for each in session.models.values()
            ),
        ]
