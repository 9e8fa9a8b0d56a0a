"""Holds what docs/sdk.md says about the standard library against the real sandbox."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support import Hosting, in_main
from workbench.client.environment import RunEnvironment

MANUAL = (Path(__file__).parents[3] / "docs" / "sdk.md").read_text("utf-8")


def test_exactly_the_modules_that_the_manual_lists_are_missing(do):
    listed = re.findall(
        r"`([\w.]+)`", MANUAL.partition("These modules cannot be imported:")[2].split("\n\n")[1]
    )
    missing = do(
        """
        import importlib, sys
        missing = []
        for name in {*sys.stdlib_module_names, *LISTED} - {"antigravity", "this"}:
            try:
                name.startswith("_") or importlib.import_module(name)
            except ImportError:
                missing.append(name)
        return missing
        """,
        LISTED=listed,
    )
    assert sorted(missing) == sorted(listed)


def test_the_modules_that_only_import_say_why_they_cannot_work(do):
    errors, sizes, member = do(
        """
        import bz2, ctypes, gzip, io, lzma, subprocess, tarfile, threading, zoneinfo
        errors = []
        for use in (
            lambda: bz2.compress(b"a"),
            lambda: lzma.open(io.BytesIO(b"a")).read(),
            lambda: ctypes.CDLL,
            lambda: ctypes.c_int(1),
            lambda: threading.Thread().start(),
            lambda: subprocess.run("a"),
            lambda: zoneinfo.ZoneInfo("Europe/Oslo"),
        ):
            try:
                errors.append(use())
            except Exception as error:
                errors.append(str(error))
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
            archive.addfile(tarfile.TarInfo("plain"))
        plain = io.BytesIO(gzip.decompress(gzip.compress(data.getvalue())))
        sizes = [ctypes.sizeof(each) for each in (ctypes.c_long, ctypes.c_uint64, ctypes.c_void_p)]
        return errors, sizes, tarfile.open(fileobj=plain).getnames()
        """
    )
    reasons = "no bzip2", "no LZMA", "only sizeof", "only sizeof", "thread", "processes", "No time zone"
    assert [reason for reason, error in zip(reasons, errors, strict=True) if reason not in error] == []
    assert (sizes, member) == ([4, 8, 4], ["plain"])  # The sandbox is a 32-bit machine.


@pytest.mark.parametrize(
    ("name", "code", "expected"),
    [
        ("networkx", "networkx.shortest_path(networkx.cycle_graph(5), 0, 3)", [0, 4, 3]),
        pytest.param(
            "sympy", "[*map(str, sympy.solve('x**2 - 2'))]", ["-sqrt(2)", "sqrt(2)"], marks=pytest.mark.slow
        ),
    ],
)
def test_a_real_package_works_beside_the_program(tmp_path, name, code, expected):
    for package in (name, "mpmath"):  # PyTorch depends on all three, so they are installed.
        (tmp_path / package).symlink_to(Path(importlib.util.find_spec(package).origin).parent)
    with Hosting() as engine:
        source = in_main(f"import {name}\nreturn {code}")
        assert engine.hosted(RunEnvironment(tmp_path), source).value == expected
