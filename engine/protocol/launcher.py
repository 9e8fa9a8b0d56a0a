"""Starting and stopping the engine's process."""

import os
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import IO, cast

_GRACE_SECONDS = 3


class EngineProcess:
    """The engine as a child. Its pipes are the only way in, and it exits when its input closes."""

    def __init__(self) -> None:
        # -P: the user's folder may hold an engine.py. A session of its own keeps Ctrl+C for the parent.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "engine"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.input = cast(IO[bytes], self._process.stdin)
        self.output = cast(IO[bytes], self._process.stdout)
        self._last_words: deque[str] = deque(maxlen=30)
        self._listener = threading.Thread(target=self._listen, name="engine stderr", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stderr) as stream:
            for line in stream:
                self._last_words.append(line.decode(errors="replace").rstrip())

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
        code = self._process.returncode
        how = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
        return "\n".join([f"The engine stopped unexpectedly ({how}).", *self._last_words])
