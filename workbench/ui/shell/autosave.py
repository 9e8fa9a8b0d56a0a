"""Writes the settings, with any unsaved text, soon after they change."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from PySide6.QtCore import QObject, QTimer

from workbench.state.workspace.settings import SettingsStore, encode_settings
from workbench.ui.hub import Hub

_INTERVAL_MS = 500


class Autosave(QObject):
    """Before each write, it calls `collect`, which brings `hub.settings` up to date."""

    def __init__(self, hub: Hub, store: SettingsStore, collect: Callable[[], None]) -> None:
        super().__init__(hub)
        self._hub = hub
        self._store = store
        self._collect = collect
        self._written = b""
        self._failing = False
        self._disk = ThreadPoolExecutor(1, "settings")  # A single thread keeps the writes in order.
        self._timer = QTimer(self, singleShot=True, interval=_INTERVAL_MS)
        self._timer.timeout.connect(lambda: hub.spawn(self.save()))

    def soon(self) -> None:
        # Restarting the timer would let steady typing delay the save for ever.
        if not self._timer.isActive():
            self._timer.start()

    def now(self) -> bool:
        """Saves at once, and returns whether that worked."""
        self._timer.stop()
        return self._report(self._write().result())

    def drop_text(self, tab_id: str) -> None:
        """Keeps a tab's stored text from coming back, even if no later write succeeds."""
        self._disk.submit(self._drop_text, tab_id)

    def close(self) -> None:
        self._timer.stop()
        self._timer.blockSignals(True)
        self._disk.shutdown()
        self._store.close()

    async def save(self) -> None:
        self._report(await asyncio.wrap_future(self._write()))

    def _drop_text(self, tab_id: str) -> None:
        self._store.drop_text(tab_id)
        self._written = b""  # The next write removes the mark, so it must not be skipped.

    def _write(self) -> Future[OSError | None]:
        self._collect()
        return self._disk.submit(self._write_if_new, encode_settings(self._hub.settings))

    def _write_if_new(self, data: bytes) -> OSError | None:
        if data != self._written:
            try:
                self._store.write(data)
            except OSError as error:
                return error
            self._written = data
        return None

    def _report(self, error: OSError | None) -> bool:
        if error:
            if not self._failing:
                text = f"Settings and unsaved text cannot be kept for the next start: {error}"
                self._hub.complain("autosave", text)
            self.soon()  # The disk may have room again before the next edit.
        else:
            self._hub.notice_ended.emit("autosave")
        self._failing = error is not None
        return error is None
