"""Typing and scrolling in the real window, in a chat of 2 exchanges and in one of 200."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from benchmarks.window import in_window, paint_now, report_ratios, scratch_home
from workbench.state.chat.setup import Responder, Setup
from workbench.state.chat.store import Entry
from workbench.state.chat.tree import ROOT, new_id

if TYPE_CHECKING:
    from workbench.ui.shell.window import Window

_SHORT, _LONG, _TARGET, _STEPS = 2, 200, 1.5, 60
_QUESTIONS = (
    "Write a Python function that tests whether a number is prime, and explain it.",
    "List five tips for a long walk in the mountains, with a reason for each.",
)


def measure(_: object, model: Path, rounds: int | None, __: int) -> bool:
    """The model answers two questions. The long chat repeats those exchanges, with their tokens and rivals."""
    with scratch_home():
        times = in_window(str(model), 1, partial(_measure, rounds or 8))
    return report_ratios(times, f"Turn {_SHORT}", f"Turn {_LONG}", _TARGET)


async def _measure(rounds: int, window: "Window") -> dict[str, list[list[float]]]:
    window.layouts.switch("Chat")
    short = window.chats.current
    short.head.setup = Setup(first=Responder(samplers={"max_tokens": 300, "temperature": 0}))
    for question in _QUESTIONS:
        window.answers.send(short, question)
        while window.answers.busy(short):
            await asyncio.sleep(0.2)
    if failed := [turn.note for turn in short.path() if turn.ending == "failed"]:
        raise RuntimeError(failed[0])
    window.chats.new()
    long, last = window.chats.current, ROOT
    for turn in short.path() * (_LONG // _SHORT):
        last = long.add(replace(turn, id=new_id(), parent=last, created=time.time())).id
    await window.chats.save()
    entries = [Entry(chat.head.id, "", 0) for chat in (short, long)]
    times = defaultdict(list)
    for _ in range(rounds):
        for name, action, coloured in (
            ("Type a character", _type, False),
            ("Scroll a wheel's step", _scroll, False),
            ("Scroll, with coloured tokens", _scroll, True),
        ):
            window.chat.colour.setChecked(coloured)
            times[name].append([await _time(window, entry, action) for entry in entries])
    return times


def _type(window: "Window", _: int) -> None:
    from PySide6.QtCore import QCoreApplication, QEvent, Qt
    from PySide6.QtGui import QKeyEvent

    event = QKeyEvent(QEvent.Type.KeyPress, 0, Qt.KeyboardModifier.NoModifier, random.choice("abcde "))
    QCoreApplication.sendEvent(window.chat.field, event)


def _scroll(window: "Window", step: int) -> None:
    """The long chat keeps going up, into turns that were never laid out. The short one has to turn round."""
    bar = window.chat.transcript.verticalScrollBar()
    notch = 3 * bar.singleStep()
    reach = max(min(bar.maximum() // notch, _STEPS), 1)
    bar.setValue(bar.value() + notch * (1 if step // reach % 2 else -1))


async def _time(window: "Window", entry: Entry, action: Callable[["Window", int], None]) -> float:
    """Returns the mean time until the window has been painted. The chat is opened afresh, at its end."""
    await window.chats.open(entry)
    window.chat.field.clear()
    await asyncio.sleep(0.3)
    seconds = 0.0
    for step in range(_STEPS):
        started = time.perf_counter()
        action(window, step)
        paint_now()
        seconds += time.perf_counter() - started
        await asyncio.sleep(0.01)
    return seconds / _STEPS
