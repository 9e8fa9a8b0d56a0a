"""Records the features that crash in this build of llama.cpp, so that the engine does without them.

The record is a folder in the cache that is named after the build. So a new build starts with everything on.
"""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from engine.backend.build import build_id, rebuild_command
from engine.protocol.home import cache_dir, replacing

_WHOLE_BUILD = "build"


class SafeMode(Struct, frozen=True):
    extra_buffers: bool = True  # These ggml buffers repack weights for AMX and other fast CPU kernels.
    gpu: bool = True

    def and_safer(self) -> list["SafeMode"]:
        """Returns this mode, and then those that give up more. The GPU is given up last."""
        return [
            SafeMode(extra_buffers, gpu)
            for gpu in dict.fromkeys([self.gpu, False])
            for extra_buffers in dict.fromkeys([self.extra_buffers, False])
        ]

    @property
    def given_up(self) -> str:
        """The features that this mode does without, in words. It is empty if there are none."""
        parts = {
            "the GPU": self.gpu,
            "llama.cpp's fast CPU kernels (AMX, repacked weights)": self.extra_buffers,
        }
        return " and ".join(name for name, kept in parts.items() if not kept)

    @property
    def remedy(self) -> str:
        return f"To get the speed back, {'' if self.gpu else 'update the GPU driver and '}run {rebuild_command()}."


def kernels_folder() -> Path:
    return cache_dir() / "kernels"


class Record:
    """Stores the mode in which new models start, and the mode in which each model has loaded."""

    def __init__(self) -> None:
        self._folder = kernels_folder() / build_id()

    @property
    def mode(self) -> SafeMode:
        return self.read(_WHOLE_BUILD) or SafeMode()

    @mode.setter
    def mode(self, mode: SafeMode) -> None:
        self.write(_WHOLE_BUILD, mode)

    def read(self, key: str) -> SafeMode | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self._folder / key).read_bytes(), type=SafeMode)
        return None

    def write(self, key: str, mode: SafeMode) -> None:
        with suppress(OSError):  # Without a record, the next load only takes longer.
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / key) as draft:
                draft.write_bytes(msgspec.json.encode(mode))

    def forget(self, key: str) -> None:
        with suppress(OSError):
            (self._folder / key).unlink()
