"""The window as a process of its own."""

import configparser
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bootstrap import prerequisites
from tests.support import COMMAND, PATIENCE, alive, cli, wait_until

needs_x = pytest.mark.skipif(not shutil.which("Xvfb"), reason="needs Xvfb")


@pytest.fixture
def x_server(monkeypatch):
    with subprocess.Popen(
        ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE, text=True
    ) as server:
        monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
        monkeypatch.setenv("QT_QPA_PLATFORM", "xcb")
        try:
            assert prerequisites.problems(Path(sys.prefix), False, False, needs_qt=True, on_screen=True) == []
            yield server
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("number", "on_x"),
    [(signal.SIGINT, False), (signal.SIGTERM, False), pytest.param(signal.SIGTERM, True, marks=needs_x)],
)
def test_a_signal_closes_the_window_and_leaves_no_process(request, home, quantized_gguf, number, on_x):
    if on_x:
        request.getfixturevalue("x_server")
    settings = home / "config" / "window.json"
    with subprocess.Popen(
        [*COMMAND, str(quantized_gguf), "--kv-tokens", "64"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or (settings.exists() and ".gguf" in settings.read_text())
            )
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(number)
        assert process.wait(PATIENCE) == 128 + number
        assert "Traceback" not in process.stderr.read()
    assert children
    assert not any(map(alive, children))


@needs_x
def test_a_display_that_does_not_answer_gets_a_message_not_an_abort(home, x_server):
    x_server.terminate()
    x_server.wait()
    done = cli()
    assert done.returncode == 2
    assert f"The display {os.environ['DISPLAY']} does not answer" in done.stderr


def test_the_window_opens_without_the_chart_library(home):
    code = """
import asyncio, sys, qasync
from PySide6.QtWidgets import QApplication
from engine.protocol.values import ModelOptions
from workbench.ui.shell.window import Window

async def main():
    window = Window([], [], ModelOptions())
    window.show()
    await asyncio.sleep(0.2)
    print("pyqtgraph" in sys.modules or "matplotlib" in sys.modules)
    window.quit()

application = QApplication([])
application.setQuitOnLastWindowClosed(False)
asyncio.set_event_loop(loop := qasync.QEventLoop(application))
loop.run_until_complete(main())
"""
    prepared = f"from workbench import display; display.prepare(){code}"
    done = subprocess.run([sys.executable, "-c", prepared], capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "False\n", done.stderr


def test_the_log_tells_of_the_start_the_engines_death_and_the_end(home):
    def logged():
        return "".join(path.read_text() for path in home.glob("data/logs/*.log"))

    with subprocess.Popen(COMMAND) as process:
        try:
            psutil.Process(int(wait_until(lambda: re.search(r"is process (\d+)", logged()))[1])).kill()
            wait_until(lambda: "ERROR The engine stopped unexpectedly" in logged())
        finally:
            process.terminate()
    first, *_, last = logged().splitlines()
    assert (first.endswith(" starts"), last.endswith("The window has closed")) == (True, True)


@pytest.mark.skipif(sys.platform != "linux", reason="desktop entries are Linux's")
def test_a_desktop_entry_starts_this_installation_and_can_be_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert cli("desktop-entry").returncode == 0
    (entry := configparser.RawConfigParser()).read(tmp_path / "applications" / "pie-workbench.desktop")
    *command, files = shlex.split(entry["Desktop Entry"]["Exec"])
    assert (files, subprocess.check_output([*command, "--version"]).split()[0]) == ("%F", b"pie-workbench")
    assert next(tmp_path.rglob(entry["Desktop Entry"]["Icon"] + ".svg")).read_text().startswith("<svg")
    assert cli("desktop-entry", "--remove").returncode == 0
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
