"""Takes the manual's pictures again, in the real window and with real models."""

import argparse
import sys
import time
import traceback
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import pytest

from tests.conftest import pytest_configure
from tests.support import ROOT

pytest_configure()  # It must load Qt's libraries before anything imports Qt.

from tests.screenshots import camera, chat, debugger, inspector, traffic, window  # noqa: E402, F401
from tests.screenshots.stage import SCENES, Stage, application  # noqa: E402


def take(name, scene, user, folder):
    """A scene returns the widget to show, if that is not the whole window."""
    began = time.monotonic()
    user.command(f"Theme: {name.rpartition('-')[2].capitalize()}")
    subject = scene(user) or user.window
    camera.save(camera.shoot(user, subject), path := folder / f"{name}.png")
    print(f"{name}: {path.stat().st_size // 1000} kB, {time.monotonic() - began:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.screenshots", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of {', '.join(SCENES)}")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "images", metavar="FOLDER")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SCENES):
        parser.error(f"No scene is named {', '.join(sorted(unknown))}. The scenes are {', '.join(SCENES)}.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    missing = [name for name in SCENES if name in (arguments.names or SCENES)]
    with application() as qtbot:
        for set_up, names in groupby(missing.copy(), lambda name: SCENES[name].set_up):
            try:
                with ExitStack() as stack:
                    user = set_up(Stage(qtbot, stack))
                    for name in names:
                        take(name, SCENES[name].play, user, arguments.out)
                        missing.remove(name)
            except (Exception, pytest.fail.Exception):  # The scenes of the other windows can still be taken.
                traceback.print_exc()
    return f"These pictures were not taken: {' '.join(missing)}" if missing else 0


sys.exit(main())
