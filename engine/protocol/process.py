"""Starting and stopping the engine's process, on every system."""

import ctypes
import faulthandler
import os
import signal
import struct
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from engine.protocol.crashes import STDERR_LINES, examine

REFUSED = 78  # the exit code of an engine that will not start, and has said why
ANY_VERSIONS = "--any-versions"
_GRACE_SECONDS = 3


def start_child(module: str, *arguments: str, stderr: int) -> subprocess.Popen[bytes]:
    """Run one of our modules behind pipes. Ctrl+C stays with the parent."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW  # a hidden console in place of a session; its children share it
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],  # -P: the user's folder may hold an engine.py
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        start_new_session=True,
        creationflags=flags,
    )


def claim_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """In the child, takes stdin and stdout away from libraries, and has a native crash reported on stderr.

    What libraries print must not reach the parent as data. On Windows, a DLL that is being loaded looks at
    stdin, and hangs while another thread reads it.
    """
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    return incoming, outgoing


def bind_children() -> None:
    """Have Windows end this process's children with it. Elsewhere `bury` ends its process group."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # only our exit closes it
        # Class 9 is JOBOBJECT_EXTENDED_LIMIT_INFORMATION, and the one flag is KILL_ON_JOB_CLOSE.
        limits = struct.pack("<16xI124x", 0x2000)
        kernel.SetInformationJobObject(job, 9, limits, len(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))  # -1 is this process


class EngineProcess:
    """The engine as a child. Its pipes are the only way in, and it exits when its input closes."""

    def __init__(self, any_versions: bool = False) -> None:
        self._process = start_child("engine", *[ANY_VERSIONS] * any_versions, stderr=subprocess.PIPE)
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.input = cast(IO[bytes], self._process.stdin)
        self.output = cast(IO[bytes], self._process.stdout)
        self._stderr: deque[str] = deque(maxlen=STDERR_LINES)
        self._listener = threading.Thread(target=self._listen, name="engine stderr", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stderr) as stream:
            for line in stream:
                self._stderr.append(line.decode(errors="replace").rstrip())

    def wait(self) -> None:
        """Wait for an exit that is already under way, and force it if it does not come."""
        try:
            self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def bury(self) -> str:
        """Call once the output has ended. Ends the engine's own children and says how it died."""
        self.wait()
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._listener.join(1)
        self.output.close()
        death = examine(self._process.returncode, list(self._stderr))
        if death.code == REFUSED:
            return "\n".join(["The engine cannot start.", *death.last_words])
        return death.report("The engine")
