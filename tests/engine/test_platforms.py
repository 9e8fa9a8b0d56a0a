"""What macOS and Windows rely on, as far as any system can check it."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path, PureWindowsPath

import psutil
import pytest

from engine.protocol.crashes import spelled_exit
from engine.protocol.home import replacing
from engine.sandbox.interface import Later
from engine.sandbox.waiter import Waiter
from tests.support import Engine, wait_until
from workbench.recordings import library
from workbench.recordings.format import sqlite_uri


def refuse(monkeypatch, method, times):
    """As Windows does while a file is open."""
    real, refusals = getattr(Path, method), iter(range(times))

    def attempt(path, *arguments, **options):
        if next(refusals, None) is None:
            return real(path, *arguments, **options)
        error = PermissionError(13, "The file is being used by another process")
        error.winerror = 32
        raise error

    monkeypatch.setattr(Path, method, attempt)


@pytest.mark.parametrize(("times", "expected"), [(2, "new"), (100, "old")])
def test_saving_outwaits_a_short_reader_but_not_a_long_one(tmp_path, monkeypatch, times, expected):
    (path := tmp_path / "file").write_text("old")
    refuse(monkeypatch, "replace", times)
    try:
        with replacing(path) as draft:
            draft.write_text("new")
    except PermissionError:
        assert expected == "old"
    assert [file.read_text() for file in tmp_path.iterdir()] == [expected]


def test_a_recording_that_is_being_read_is_passed_over(tmp_path, monkeypatch):
    (path := tmp_path / "run.pierec").touch()
    refuse(monkeypatch, "unlink", 1)
    assert (library.delete(path), path.exists()) == (False, True)
    assert (library.delete(path), path.exists()) == (True, False)


def test_sqlite_opens_recordings_on_drives_and_shares(tmp_path):
    assert sqlite_uri(PureWindowsPath(r"C:\My runs\a.pierec")) == "file:///C:/My%20runs/a.pierec"
    assert sqlite_uri(PureWindowsPath(r"\\server\share\a.pierec")) == "file:////server/share/a.pierec"
    with closing(sqlite3.connect(sqlite_uri(tmp_path / "é #1 100%"), uri=True)) as database:
        database.execute("CREATE TABLE t (c)")
    assert (tmp_path / "é #1 100%").exists()


def test_a_crash_on_windows_is_named():
    assert spelled_exit(3221225477) == "exception 0xC0000005, access violation"
    assert spelled_exit(3221225781).endswith("a DLL is missing")
    assert spelled_exit(70) == "exit code 70"


def test_a_guest_sleeps_its_whole_time_though_the_loops_timers_fire_early(monkeypatch):
    async def slept():
        loop, started = asyncio.get_running_loop(), time.perf_counter()
        monkeypatch.setattr(loop, "call_later", lambda _, *call: loop.call_at(0, *call))
        await Later.settled(Waiter().until(lambda expired: expired or None, 0.02))
        return time.perf_counter() - started

    assert asyncio.run(slept()) >= 0.02


def test_libraries_cannot_reach_a_childs_pipes():
    child = """
import os
from engine.protocol.process import claim_pipes
incoming, outgoing = claim_pipes()
os.write(1, b"noise" + os.read(0, 9))
outgoing.write(incoming.read())
outgoing.flush()
"""
    done = subprocess.run([sys.executable, "-c", child], input=b"a\r\n\x1a\n", capture_output=True)
    assert (done.stdout, done.stderr) == (b"a\r\n\x1a\n", b"noise")


BINDINGS = """
import ctypes, importlib, os, pkgutil
from engine.backend import native

def noting(make):
    def prototype(*types):
        base = make(*types)
        def new(cls, *source):
            function = base.__new__(cls, *source)
            if source and isinstance(source[0], tuple):
                found = (ctypes.c_char_p * 4)()
                ctypes.CDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), found)
                files = source[0][1]._name, found[0].decode()
                print(source[0][0], *(os.path.basename(file).split(".")[0] for file in files))
            return function
        fields = {name: getattr(base, name) for name in ("_argtypes_", "_restype_", "_flags_")}
        return type(base)("Noting", (base,), {**fields, "__new__": new})
    return prototype

import llama_cpp, numpy, torch
ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE = noting(ctypes.CFUNCTYPE), noting(ctypes.PYFUNCTYPE)
for module in pkgutil.iter_modules(native.__path__, "engine.backend.native."):
    importlib.import_module(module.name)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux's loader")
def test_each_ggml_function_is_asked_of_the_library_that_defines_it():
    """Linux also finds it through a library's dependencies, and Windows does not."""
    lines = subprocess.check_output([sys.executable, "-c", BINDINGS], text=True).splitlines()
    assert "ggml_init libggml-base libggml-base" in lines
    assert [line for line in lines if line.split()[1] != line.split()[2]] == []


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs libgomp and two cores")
def test_threads_that_must_share_a_core_get_an_idle_team_for_as_long(tiny):
    body = "ctx = inferlet.Context(); ctx.append(5); return (await ctx.generate(400, 0, allowed=range(20, 99))).ids"
    with Engine(tiny, kv_tokens=512, threads=2) as engine:
        process, expected = psutil.Process(engine.client.pid), engine.do(body).value
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {min(os.sched_getaffinity(0))})
        assert engine.do(body).value == expected
        most = process.num_threads()
        wait_until(lambda: process.num_threads() <= most - 2)  # no other threads end
