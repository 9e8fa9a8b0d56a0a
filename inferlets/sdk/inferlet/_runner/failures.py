"""Exceptions as reports for the engine, with tracebacks that show the user's lines and none of ours."""

import traceback
from typing import Any

import inferlet
from inferlet import _refusals, _sites

_PLUMBING = (
    inferlet.__path__[0] + "/",
    "/python/asyncio/",
    "/python/contextlib.py",
    "/world/",
    "<frozen importlib",
)


def failure(
    kind: str, message: str, text: str = "", file: str = "", line: int | None = None
) -> dict[str, Any]:
    site = {"file": file, "line": line} if line else None
    return {"failure": {"kind": kind, "message": message, "traceback": text, "site": site}}


def from_exception(error: BaseException, program: str) -> dict[str, Any]:
    summary = traceback.TracebackException.from_exception(error)
    _hide_plumbing(summary)
    text = "".join(summary.format())
    while summary.exceptions:  # a task group's first failure says more than the group
        summary = summary.exceptions[0]
    message = next(line for line in summary.format_exception_only() if not line.startswith(" ")).strip()
    if isinstance(error, SyntaxError) and error.filename == program:
        return failure("syntax", message, text, program, error.lineno)
    line = next((frame.lineno for frame in reversed(summary.stack) if frame.filename == program), None)
    limit = isinstance(error, MemoryError | inferlet.OutOfResources)
    report = failure("limit" if limit else "exception", message, text, program, line)
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    report["failure"]["refusal"] = _refusals.of(error)
    places = [(frame.filename, frame.lineno) for frame in summary.stack]
    places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    own = [(file, line) for file, line in places if line and file in _sites.user_files]
    if own and own[-1][0] != program:
        report["failure"]["module_site"] = {"file": own[-1][0], "line": own[-1][1]}
    return report


def _hide_plumbing(summary: traceback.TracebackException) -> None:
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_PLUMBING)]
    for related in (summary.__cause__, summary.__context__, *(summary.exceptions or ())):
        if related:
            _hide_plumbing(related)
    if summary.exceptions:  # when all of a group's tasks fail alike, say it once
        summary.exceptions[:] = {"".join(each.format()): each for each in summary.exceptions}.values()
