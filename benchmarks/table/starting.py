"""How long a run and the window take to start."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import psutil

from benchmarks.peers.bare import BareLoop
from benchmarks.racing import Lap, Rival, Standing, Target
from benchmarks.table.field import Field
from benchmarks.window import choose_display, scratch_home

# Both sides start with this, which prints a line once the first window has been painted.
_WATCHING = """
import os
from workbench import display
display.prepare()
from PySide6.QtCore import QEvent, QObject, QTimer
from PySide6.QtWidgets import QApplication, QMainWindow

class Watcher(QObject):
    def eventFilter(self, _, event):
        if event.type() == QEvent.Type.Paint:
            QTimer.singleShot(0, lambda: os.write(1, b"painted\\n"))
        return False

def show(window, show=QMainWindow.show):
    window.installEventFilter(Watcher(window))
    show(window)

QMainWindow.show = show
"""
_OURS = "from workbench.cli.main import main; main()"
_EMPTY = "import pyqtgraph; app = QApplication([]); window = QMainWindow(); window.resize(1366, 768); window.show(); app.exec()"


def launch(field: Field) -> Iterator[Standing]:
    def ours(_: int) -> Lap:
        return Lap(median(field.product.launch_seconds() for _ in range(5)))

    def theirs(bare: BareLoop, number: int) -> Lap:
        bare.start(field.prompt(8, number))
        return Lap(bare.step(field.prompt(16, number)))

    step = field.bare(theirs, Target(1), 256)._replace(name="a bare step")
    yield from field.race("Warm launch", ours, [step], 15)


def window(field: Field) -> Iterator[Standing]:
    choose_display()
    field.enter_context(scratch_home())
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or only our side would compile itself at each start
    empty = Rival("an empty one, with pyqtgraph", {"": partial(_shown, _EMPTY)}, Target(2))
    yield from field.race("Window shown", partial(_shown, _OURS), [empty], 11)


def _shown(code: str, _: int) -> Lap:
    started = time.perf_counter()
    with psutil.Popen([sys.executable, "-c", _WATCHING + code], stdout=subprocess.PIPE) as process:
        line, seconds = process.stdout.readline(), time.perf_counter() - started
        for each in (*process.children(recursive=True), process):
            each.kill()
    if not line:
        raise RuntimeError("no window was painted")
    return Lap(seconds)
