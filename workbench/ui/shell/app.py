"""Starts Qt with asyncio inside it, and runs the window until it closes."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import qasync
from PySide6.QtCore import QSocketNotifier, QtMsgType, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from workbench import desktop, log_file
from workbench.remote.addresses import Address, Target
from workbench.ui.shell.window import Window


class _Signals:
    """Calls `on_signal` for Ctrl+C and SIGTERM. Python's handlers alone would wait while Qt sleeps."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self.status = 0
        self._on_signal = on_signal
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._notifier = QSocketNotifier(self._reader.fileno(), QSocketNotifier.Type.Read)
        self._notifier.activated.connect(self._wake)

    def _wake(self) -> None:
        self.status = 128 + self._reader.recv(1)[0]
        self._on_signal()


def _log_for_qt(kind: QtMsgType, _: object, text: str) -> None:
    write = log_file.log.info if kind in (QtMsgType.QtDebugMsg, QtMsgType.QtInfoMsg) else logging.warning
    write("Qt: %s", text)


def run_window(
    files: Sequence[str],
    loads: list[LoadModel],
    options: ModelOptions,
    given: Collection[str] = (),
    place: Target | Address | None = None,
    programs: Mapping[str, Path] | None = None,
) -> int:
    log_file.begin()
    log_file.log.info("Pie Workbench %s starts", metadata.version("pie-workbench"))
    qInstallMessageHandler(_log_for_qt)
    application = QApplication([desktop.NAME, "-name", desktop.NAME])  # X11 finds the desktop entry by it.
    application.setApplicationName("Pie Workbench")
    if desktop.entry_path().exists():
        application.setDesktopFileName(desktop.NAME)  # Wayland finds the desktop entry by this name.
    application.setQuitOnLastWindowClosed(False)
    with qasync.QEventLoop(application) as loop:
        asyncio.set_event_loop(loop)
        loop.set_default_executor(ThreadPoolExecutor(4, "files"))
        closed = asyncio.Event()
        window = Window(files, loads, options, given, place, programs)
        window.closed.connect(closed.set)
        signals = _Signals(window.quit)
        window.show()
        gc.freeze()
        gc.enable()
        loop.run_until_complete(closed.wait())
    qInstallMessageHandler(None)  # Qt outlives the interpreter, so it must not call Python again.
    log_file.log.info("The window has closed")
    return signals.status
