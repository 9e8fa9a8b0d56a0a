"""Explains why a child process died: what it was doing, and where its threads' stacks were saved.

The child enables `faulthandler`, which prints every thread's stack to stderr on a native crash. The child
does its native work inside an `activity`, whose description is the name of a stack frame. So the description
is in the printed stacks, and keeping it current costs one function call.
"""

import re
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar
from urllib.parse import quote, unquote

from engine.protocol.home import new_log
from engine.protocol.versions import versions

STDERR_LINES = 5000  # how many a parent keeps: enough for the stacks of 100 threads
LIBRARY_ERROR = "llama.cpp: "  # begins the lines of stderr that repeat llama.cpp's own errors
_SHOWN_LINES = 30
_ACTIVITY_FILE = "<activity>"
_DUMP_STARTS = ("Fatal Python error", "Windows fatal exception")
_ASSERTION = re.compile(r"[\w.-]+\.\w+:\d+: .+")  # as ggml prints one before it aborts
_CRASH_SIGNALS = ("SIGSEGV", "SIGILL", "SIGBUS", "SIGFPE", "SIGABRT", "SIGTRAP")
_WINDOWS_ABORT, _FIRST_WINDOWS_EXCEPTION = 3, 0xC0000000
_WINDOWS_CRASHES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC00000FD: "stack overflow",
    0xC0000135: "a DLL is missing",
    0xC0000409: "aborted",
}

_T = TypeVar("_T")


class Activity(Protocol):
    def __call__(self, work: Callable[[], _T], /) -> _T: ...


def activity(description: str) -> Activity:
    """Returns a function that calls its argument. `description` continues "It stopped while"."""

    def during(work: Callable[[], _T], /) -> _T:
        return work()

    # faulthandler escapes all but ASCII, in a way that cannot be undone.
    during.__code__ = during.__code__.replace(co_filename=_ACTIVITY_FILE, co_name=quote(description, " "))
    return during


def spelled_exit(code: int) -> str:
    if code < 0:
        return f"signal {-code}, {signal.strsignal(-code)}"
    if code in _WINDOWS_CRASHES:
        return f"exception 0x{code:X}, {_WINDOWS_CRASHES[code]}"
    return f"exception 0x{code:X}" if code >= _FIRST_WINDOWS_EXCEPTION else f"exit code {code}"


class Death(NamedTuple):
    code: int
    last_words: list[str]
    crashed: bool = False  # in native code, as opposed to being killed or exiting
    activity: str | None = None
    log: Path | None = None

    def report(self, subject: str) -> str:
        """The first line is the headline, and the last names the log."""
        during = f" while {self.activity}" if self.activity else ""
        headline = f"{subject} stopped unexpectedly ({spelled_exit(self.code)}){during}."
        log = [f"The threads' stacks are in {self.log}"] if self.log else []
        return "\n".join([headline, *self.last_words, *log])


def examine(code: int, stderr: Sequence[str]) -> Death:
    """If the child printed its stacks, this saves them to a new log."""
    starts = [index for index, line in enumerate(stderr) if line.startswith(_DUMP_STARTS)]
    crashed = (
        any(-code == getattr(signal, name, None) for name in _CRASH_SIGNALS)
        or code >= _FIRST_WINDOWS_EXCEPTION
        or (code == _WINDOWS_ABORT and bool(starts))
    )
    if not (crashed and starts):  # Windows also prints the stacks for exceptions that are then handled
        words = [line for line in stderr if crashed or not line.startswith(LIBRARY_ERROR)]
        return Death(code, words[-_SHOWN_LINES:], crashed)
    before, dump = stderr[: starts[-1]], stderr[starts[-1] :]
    death = Death(code, _cause(before), True, _activity_in("\n".join(dump)))
    with suppress(OSError):
        log = new_log("-crash")
        head = [death.report("The process"), "", *(f"{each.topic}: {each.text}" for each in versions()), ""]
        log.write_text("\n".join([*head, *stderr, ""]), "utf-8", "backslashreplace")
        return death._replace(log=log)
    return death._replace(last_words=[*dump[:_SHOWN_LINES], *death.last_words])


def _cause(lines: Sequence[str]) -> list[str]:
    """ggml's failed assertion, after the errors that llama.cpp logged just before it."""
    for index in reversed(range(len(lines))):
        if found := _ASSERTION.search(lines[index]):
            errors = [line for line in lines[max(index - 3, 0) : index] if line.startswith(LIBRARY_ERROR)]
            return [*errors, found[0]]
    return []


def _activity_in(dump: str) -> str | None:
    """Returns the crashed thread's activity. If that thread has none, it returns those of all threads."""
    threads = re.findall(r"^((?:Current t|T)hread 0x.*(?:\n  .*)*)", dump, re.MULTILINE)
    innermost = {each: re.search(rf'File "{_ACTIVITY_FILE}", line \S+ in (.*)', each) for each in threads}
    busy = {thread: unquote(found[1]) for thread, found in innermost.items() if found}
    return " or ".join([busy[each] for each in busy if each.startswith("Current")] or busy.values()) or None
