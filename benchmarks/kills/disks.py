"""A disk that can fill up or turn read-only: a tmpfs, in a mount namespace of this process's own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

Kind = Literal["ordinary", "full", "read-only"]

_SIZE, _INSIDE = "1g", "PIE_KILLS_NAMESPACE"


def enter_namespace() -> None:
    """Starts this program again. It needs no root."""
    if _INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "-rm", *sys.orig_argv], {**os.environ, _INSIDE: "1"})


class Disk:
    def __init__(self, kind: Kind, root: Path) -> None:
        self.kind, self.root = kind, root
        self._ballast = root / "ballast"

    def spoil(self, spare: int = 0) -> None:
        """A full one keeps `spare` bytes. None can turn read-only while a file is open for writing."""
        if self.kind == "read-only":
            subprocess.run(["mount", "-o", "remount,ro", self.root], check=True)
        elif self.kind == "full":
            with self._ballast.open("wb", buffering=0) as ballast:
                with suppress(OSError):
                    while True:
                        ballast.write(bytes(8 << 20))
                ballast.truncate(max(ballast.tell() - spare, 0))

    def mend(self) -> None:
        if self.kind == "read-only":
            subprocess.run(["mount", "-o", "remount,rw", self.root], check=True)
        self._ballast.unlink(missing_ok=True)


@contextmanager
def mounted(kind: Kind) -> Iterator[Disk]:
    with tempfile.TemporaryDirectory() as folder:
        if kind == "ordinary":
            yield Disk(kind, Path(folder))
            return
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_SIZE}", "tmpfs", folder], check=True)
        try:
            yield Disk(kind, Path(folder))
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
