"""Native crashes: those of a load are survived, and all are explained."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

from engine.backend.miniature import miniature
from engine.protocol import events
from engine.protocol.commands import LoadModel, SendMessage
from engine.protocol.crashes import examine
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import ModelOptions
from tests import faults, mock_device
from tests.conftest import SHARED_HOME
from tests.support import Engine, cli, in_main, wait_until

pytestmark = faults.needs_injection

SMALL = ModelOptions(kv_tokens=256, threads=1)
GENERATE = "ctx = inferlet.Context(); ctx.fill('One, two'); return (await ctx.generate(4, 0)).ids"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return faults.build_library(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def fault(library, tmp_path, monkeypatch):
    """Sets the fault. The home is new, so that no other test inherits a safe mode."""
    (SHARED_HOME / "cache" / "runners").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "runners").symlink_to(SHARED_HOME / "cache" / "runners")
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(tmp_path))
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("FAULT_FILE", str(tmp_path / "fault"))
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")  # or ggml would start gdb
    return (tmp_path / "fault").write_text


@pytest.fixture
def model(tmp_path):
    return str(miniature(tmp_path).rename(tmp_path / "modèle 1%.gguf"))


def crash_logs(home):
    return sorted(home.glob("data/logs/*-crash.log"))


def test_a_faulty_cpu_kernel_is_given_up_once_for_each_build(fault, quantized_gguf, tmp_path, monkeypatch):
    site = shutil.copytree(Path(llama_cpp.__file__).parent, tmp_path / "site" / "llama_cpp").parent
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    fault("repacked")
    command = "run", "completion", "--model", quantized_gguf, "--kv-tokens", 64, "--", "--max-tokens", 1
    first, second = cli(*command), cli(*command)
    assert first.stdout == second.stdout == "Travel guide. The capital of France is Paris\n"
    (log,) = crash_logs(tmp_path)
    assert re.search(r"warning: .*signal 11.*without llama.cpp's fast CPU kernels.*back, run `", first.stderr)
    assert str(log) in first.stderr
    assert "warning" not in second.stderr
    assert re.search(r"PROBLEM Kernels +since a crash, .*fast CPU kernels", cli("doctor").stdout)

    fault("")
    (site / "llama_cpp" / "lib" / "libggml-cpu.so").touch()  # as installing it again does
    assert re.search(r"ok +Kernels +Q8_0.* multiply correctly", cli("doctor").stdout)


def test_a_run_that_is_under_way_outlives_the_crash_of_another_models_load(fault, tiny, model):
    with Engine(tiny, kv_tokens=256, threads=1) as engine:
        expected = engine.do(GENERATE).value
        waiting = engine.launch(in_main(f"await inferlet.receive()\n{GENERATE}"))
        fault("repacked")
        assert "fast CPU kernels" in engine.ask(LoadModel(model, SMALL)).warning
        engine.ask(SendMessage(waiting, "go on"))
        assert engine.finish(waiting).value == expected


def test_a_faulty_gpu_is_given_up_and_the_cpus_kernels_are_kept(fault, model, monkeypatch):
    with mock_device.worker() as address:
        monkeypatch.setenv("LOCAL_GPU", address)
        with Engine() as engine:
            assert engine.ask(LoadModel(model, ModelOptions(256, "f32", 1))).device == address
        fault("gpu")
        with Engine() as engine:
            info = engine.ask(LoadModel(model, SMALL))
            assert (info.device, len(engine.do(GENERATE).value)) == ("CPU", 4)
            assert "models load without the GPU, and" in info.warning
            assert engine.ask(LoadModel(model, SMALL, replace=True)).warning is None
            asked = engine.ask(LoadModel(model, ModelOptions(256, gpu_layers=9), replace=True))
            assert "has crashed on the GPU" in asked.warning


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (
            "assertion",
            r"signal 6.* while loading modèle 1%\.\nops.cpp:42: GGML_ASSERT\(rows > 0\) failed\n.*-crash.log",
        ),
        ("killed", r"signal 9.*\n.*more memory than is free"),
    ],
)
def test_a_load_that_no_mode_survives_is_refused_and_leaves_no_mark(fault, model, kind, words):
    with Engine() as engine:
        fault(kind)
        with pytest.raises(EngineError, match=words) as refusal:
            engine.ask(LoadModel(model, SMALL))
        assert not isinstance(refusal.value, EngineDied)
        fault("")
        assert engine.ask(LoadModel(model, SMALL)).warning is None


def test_a_model_that_crashes_after_an_earlier_success_gets_a_trial_again(fault, model):
    with Engine(model, kv_tokens=256) as engine:
        fault("repacked")
        with pytest.raises(EngineDied, match=r"Segmentation fault\) while loading modèle 1%\."):
            engine.ask(LoadModel(model, SMALL, replace=True))
    with Engine() as engine:
        assert "fast CPU kernels" in engine.ask(LoadModel(model, SMALL)).warning


def test_a_library_that_does_not_load_is_not_blamed_on_the_model(fault, model, tmp_path, monkeypatch):
    site = shutil.copytree(Path(llama_cpp.__file__).parent, tmp_path / "site" / "llama_cpp").parent
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    for library in site.glob("llama_cpp/lib/libggml-cpu.so*"):
        os.truncate(library, 100_000)
    assert re.search(
        r"while starting llama.cpp.\n.*\nRun `", cli("run", "completion", "--model", model).stderr
    )
    assert len(crash_logs(tmp_path)) == 1
    assert re.findall(r"PROBLEM (\w+)", cli("doctor").stdout) == ["Backend"]


def test_a_crash_in_a_decode_names_the_model_and_the_log_of_all_stacks(fault, model, tmp_path):
    with Engine(model, kv_tokens=256) as engine:
        fault("always")
        engine.launch(in_main(GENERATE))
        report = wait_until(lambda: engine.death)
    (log,) = crash_logs(tmp_path)
    assert report.splitlines() == [
        "The engine stopped unexpectedly (signal 11, Segmentation fault) while decoding with modèle 1%.",
        f"The threads' stacks are in {log}",
    ]
    for frame in (r'decoder.py", line \d+ in forward', r'__main__.py", line \d+ in main'):
        assert re.search(frame, log.read_text())


def test_a_crash_in_a_guest_names_its_run(fault):
    for _ in range(10):  # a busy guest has nearly all of the thread's time, but not all
        with Engine() as engine:
            run = engine.launch(in_main("print('in', flush=True)\nwhile True: pass"))
            engine.wait_for(events.Output, run)
            os.kill(engine.client.pid, signal.SIGABRT)
            if "while" in (report := wait_until(lambda: engine.death)):
                break
    assert f"(signal 6, Aborted) while running the inferlet of run {run}.\n" in report


def test_a_crash_in_one_of_ggmls_own_threads_names_every_activity(fault):
    child = """
import ctypes, faulthandler, threading, time
from engine.protocol.crashes import activity
faulthandler.enable()
inside = threading.Event()
threading.Thread(target=activity("decoding"), args=[lambda: inside.set() or time.sleep(60)]).start()
inside.wait()
crash = lambda: ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_void_p()), None, ctypes.c_void_p(8), None)
activity("waiting")(lambda: crash() or time.sleep(60))
"""
    done = subprocess.run([sys.executable, "-c", child], capture_output=True, text=True)
    assert examine(done.returncode, done.stderr.splitlines()).activity == "decoding or waiting"


@pytest.mark.parametrize(
    ("kind", "code", "words"),
    [("", 0, "multiply correctly"), ("repacked", -11, ""), ("wrong", 1, "wrong logits on the CPU")],
)
def test_the_check_that_proves_a_build_fails_on_a_crash_and_on_wrong_logits(
    fault, tmp_path, kind, code, words
):
    fault(kind)
    command = [sys.executable, "-m", "engine.backend.kernel_check", tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (done.returncode, words in done.stdout) == (code, True), done.stdout
