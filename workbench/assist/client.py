"""The window's end of the assistant.

A thread would not do: jedi holds the GIL for seconds at a time, and its garbage would have Python collect
Qt's objects on the wrong thread.
"""

import asyncio
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from engine.protocol.process import start_child
from workbench.assist.messages import Answer, Question

_PATIENCE_SECONDS = 30
_LONGEST = 300_000  # characters


class Assistant:
    """Its process starts with the first question, and again with the next if it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch = ""  # The process keeps its files in this folder.
        self._lock = threading.Lock()
        self._closed = False
        self._line = ThreadPoolExecutor(1, "assistant")  # a question cancelled in its queue is never sent

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def ask(self, question: Question) -> Answer:
        """The answer is empty if anything goes wrong: the editor works without it."""
        if self._closed or len(question.source) > _LONGEST:
            return Answer()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await asyncio.wrap_future(self._line.submit(self._exchange, question))
        except TimeoutError:
            self._kill()
            return Answer()

    def close(self) -> None:
        self._closed = True
        self._kill()
        self._line.submit(self._bury)
        self._line.shutdown()

    def _kill(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()

    def _bury(self) -> None:
        self._kill()
        if process := self._process:
            with suppress(OSError, ValueError):
                process.communicate()  # closes the pipes and reaps it
            shutil.rmtree(self._scratch, ignore_errors=True)
        with self._lock:
            self._process = None

    def _exchange(self, question: Question) -> Answer:
        try:
            request = msgspec.json.encode(question) + b"\n"
            with self._lock:
                if self._closed:
                    return Answer()
                if not self._process:
                    self._scratch = tempfile.mkdtemp(prefix="pie-editor-")
                    self._process = start_child("workbench.assist", self._scratch, stderr=subprocess.DEVNULL)
                process = self._process
            assert process.stdin
            assert process.stdout
            process.stdin.write(request)
            process.stdin.flush()
            return msgspec.json.decode(process.stdout.readline(), type=Answer)
        except UnicodeEncodeError:  # half of a surrogate pair
            return Answer()
        except (OSError, msgspec.DecodeError):
            self._bury()
            return Answer()
