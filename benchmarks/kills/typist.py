"""The real window, with a user who types, saves and runs without end. It prints what it has been promised."""

import asyncio
import itertools
import json
import os
import random
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.window import in_window
from workbench.state.workspace import documents

if TYPE_CHECKING:
    from workbench.ui.editor.tab import Tab
    from workbench.ui.hub import Alert
    from workbench.ui.shell.window import Window

PROGRAM = """import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.fill("One, two")
    await ctx.generate(60, 1.0)
"""


def _say(kind: str, subject: str) -> None:
    os.write(1, json.dumps([kind, subject, time.time()]).encode() + b"\n")


def _report(notice: "Alert") -> None:
    if notice.error:
        _say(f"{notice.topic} error", notice.text)


async def _type(tabs: "list[Tab]", name: str, rng: random.Random) -> None:
    for number in itertools.count():
        (cursor := rng.choice(tabs).textCursor()).setPosition(0)
        cursor.insertText(f"# {name}-{number}\n")
        _say("typed", f"# {name}-{number}")
        await asyncio.sleep(rng.uniform(0.02, 0.2))


async def _save(window: "Window", tab: "Tab", rng: random.Random) -> None:
    while True:
        newest = tab.text.partition("\n")[0]
        if await window.editors.save(tab):
            _say("saved", newest)
        await asyncio.sleep(rng.uniform(0, 0.3))


async def _run(window: "Window") -> None:
    known = {each.path for each in await window.recordings.listing()}
    while True:
        if window.hub.session.engine == "ready" and not window.hub.session.live:
            window.launcher.run()
        await asyncio.sleep(0.1)
        for contents in await window.recordings.listing():
            if contents.whole and contents.path not in known:
                known.add(contents.path)
                _say("recorded", str(contents.path))


async def _agree(window: "Window") -> None:
    """To saving over a file. A kill in the middle of a save can leave it newer than the text's digest."""
    from PySide6.QtWidgets import QMessageBox

    while True:
        for box in window.findChildren(QMessageBox):
            if box.isVisible():
                _say("asked", box.text())
                box.button(QMessageBox.StandardButton.Save).click()
        await asyncio.sleep(0.2)


async def _work(path: Path, window: "Window") -> None:
    editors, rng = window.editors, random.Random(path.stem)
    window.hub.noticed.connect(_report)
    for banner in window.banners.shown.values():
        _report(banner.notice)
    agreeing = asyncio.ensure_future(_agree(window))
    shown = [tab for tab in editors.tabs if tab.path and not tab.example]
    whole = {tab.path for tab in shown if not tab.unsaved}
    for old in shown:
        assert old.path
        if old not in editors.tabs:  # A save closes the other tabs of its file.
            continue
        stored = documents.load(old.path)
        if old.unsaved and set(old.text.split("\n")) < set(stored.text.split("\n")):
            if old.path not in whole:
                _say("outdated", old.name)
            old.take(stored)
        if not old.unsaved or await editors.save(old):
            await editors.close_tab(old)
    agreeing.cancel()
    untitled = next((tab for tab in editors.tabs if not tab.path), None) or editors.new()
    tab = await editors.open(path)
    assert tab
    await asyncio.gather(_type([untitled, tab], path.stem, rng), _save(window, tab, rng), _run(window))


if __name__ == "__main__":
    # Its engine may be killed while the model loads.
    in_window(sys.argv[1], 1, partial(_work, Path(sys.argv[2])), needs_model=False)
