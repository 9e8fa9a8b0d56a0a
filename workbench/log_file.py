"""Writes the window's log. Each start has its own file, so that two windows never write to one."""

import faulthandler
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from engine.protocol.home import new_log

_MOST_BYTES, _LONGEST_ENTRY = 2 << 20, 8000

log = logging.getLogger("workbench")
log.addHandler(logging.NullHandler())


class _File(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        return f"{when} {record.levelname} {super().format(record)[:_LONGEST_ENTRY]}"

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            # A full file is emptied rather than replaced, because faulthandler holds its descriptor.
            if self.stream and os.fstat(self.stream.fileno()).st_size > _MOST_BYTES:
                self.stream.truncate(0)
        super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignores the error. A full disk is reported when the user's own data cannot be written."""


def begin() -> None:
    """Opens the log file, if possible. It also gets warnings, uncaught exceptions and native crashes."""
    try:
        file = _File(new_log(), encoding="utf-8", errors="backslashreplace")
    except OSError:
        return
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(file)
    logging.getLogger().handlers += [file, logging.StreamHandler()]  # These get the libraries' warnings.
    assert file.stream
    faulthandler.enable(file.stream)
    sys.excepthook = _uncaught
    threading.excepthook = lambda hook: _uncaught(hook.exc_type, hook.exc_value, hook.exc_traceback)


def _uncaught(kind: type[BaseException], error: BaseException | None, trace: TracebackType | None) -> None:
    if kind is not SystemExit:
        logging.getLogger().error("Uncaught exception", exc_info=(kind, error or kind(), trace))


def path() -> Path | None:
    return next((Path(each.baseFilename) for each in log.handlers if isinstance(each, _File)), None)


def last_lines(count: int) -> list[str]:
    with suppress(OSError):
        if own := path():
            return own.read_text("utf-8", "replace").splitlines()[-count:]
    return []
