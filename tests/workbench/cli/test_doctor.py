"""`pie-workbench doctor`."""

import json
import os
import re
import sys

import pytest

from engine import diagnosis
from engine.backend.build import gpu_backends
from tests import mock_vulkan
from tests.conftest import SHARED_HOME
from tests.model_stores import move_home, put
from tests.support import cli

RUNNERS = SHARED_HOME / "cache" / "runners"
on_a_cpu_build = pytest.mark.skipif(bool(gpu_backends()), reason="this is a GPU build")


def link(path, target):
    RUNNERS.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(parents=True)
    path.symlink_to(target)


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    return move_home(monkeypatch, tmp_path / "user")


def problems(report):
    """Each topic's text and fix."""
    return {
        found[0]: found[1:]
        for found in re.findall(r"^PROBLEM (.+?)  +(.*)\n +Fix +(.*)", report, re.MULTILINE)
    }


def test_a_fresh_installation_has_no_problem_and_is_tested_with_quantized_weights(user, tiny, monkeypatch):
    link(user / ".lmstudio" / "models" / "f32.gguf", tiny)
    for name in ("QT_QPA_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    link(user / "pie" / "cache" / "runners", RUNNERS)
    report = cli("doctor", "--threads", 1).stdout
    assert problems(report).keys() <= {"GPU", "Cache", "Downloads"}  # these depend on the machine
    assert re.search(r"ok +Kernels +Q8_0, Q4_0, Q4_K, Q6_K multiply correctly", report)
    assert re.search(r"ok +Model +built in, with random weights: .*Q4_K.*\nok +Test run +8 tokens\n", report)


def test_it_reports_the_installation_and_runs_a_model_that_it_found(user, quantized_gguf):
    link(user / "pie" / "cache" / "runners", RUNNERS)
    link(user / ".lmstudio" / "models" / "small.gguf", quantized_gguf)
    done = cli("doctor", "--threads", 1)
    for topic in ("Backend", "CPU", "wasmtime", "Display libraries", "Settings", "Model folder"):
        assert f"ok      {topic} " in done.stdout
    assert re.search(r"ok +Test run +8 tokens: .* is Paris", done.stdout)
    assert problems(done.stdout).keys() <= {"GPU", "Cache", "Downloads"}  # these depend on the machine
    assert done.returncode == bool(problems(done.stdout))


def test_each_problem_comes_with_its_fix(user, monkeypatch):
    put(user / "pie" / "cache", "a file")
    put(
        user / "pie" / "config" / "model-folders.json",
        json.dumps({"version": 1, "folders": [str(user / "gone")]}),
    )
    put(user / "site" / "wasmtime-1.0.dist-info" / "METADATA", "Name: wasmtime\nVersion: 1.0\n")
    put(user / "site" / "llama_cpp.py", "raise OSError('libcudart.so.12: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(user / "site"), prepend=os.pathsep)
    done = cli("doctor")
    found = problems(done.stdout)
    assert done.returncode == 1
    for topic, (text, fix) in {
        "wasmtime": ("1.0, but only", "pip install wasmtime=="),
        "Backend": ("libcudart.so.12", "rebuild`"),
        "Cache": ("cannot be written", "PIE_WORKBENCH_HOME"),
        "Model folder": ("gone", "drop-folder"),
    }.items():
        assert text in found[topic][0]
        assert fix in found[topic][1]


@on_a_cpu_build
@pytest.mark.skipif(sys.platform != "linux", reason="a shell script stands in for nvidia-smi")
def test_a_card_that_the_build_cannot_use_is_named(tmp_path, monkeypatch):
    put(tmp_path / "nvidia-smi", "#!/bin/sh\necho 'GPU 0: NVIDIA RTX 4090 (UUID: GPU-1)'").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    backend, _, gpu = diagnosis.hardware()
    assert backend.text == "llama.cpp, built for the CPU"
    assert gpu.text == "this build cannot use NVIDIA RTX 4090"
    assert re.search("Install the CUDA toolkit.*`python3 .*start.py'? rebuild cuda`", gpu.fix)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))  # as in an installation by pip
    assert re.search("pip install --force-reinstall.*-DGGML_CUDA=ON", list(diagnosis.hardware())[-1].fix)


@on_a_cpu_build
@mock_vulkan.needed
def test_a_vulkan_card_is_a_reason_to_rebuild_only_if_it_is_discrete(tmp_path, monkeypatch):
    machines = [[mock_vulkan.LAVAPIPE, mock_vulkan.RADEON], [mock_vulkan.IRIS], [mock_vulkan.LAVAPIPE]]
    found = []
    for variables in [mock_vulkan.loader(tmp_path, *devices) for devices in machines]:
        for name, value in {**variables, "PATH": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        found.append(list(diagnosis.hardware())[-1])
    discrete, integrated, software = found
    assert discrete.text == "this build cannot use Radeon RX 7800"
    assert discrete.fix.endswith("rebuild vulkan`.")
    assert (integrated.text.startswith("Iris Xe is integrated"), integrated.fix) == (True, None)
    assert (software.text, software.fix) == ("none", None)


def test_another_version_of_a_pinned_library_is_refused_at_the_start(user, monkeypatch, tiny):
    put(user / "site" / "wasmtime-1.0.dist-info" / "METADATA", "Name: wasmtime\nVersion: 1.0\n")
    monkeypatch.setenv("PYTHONPATH", str(user / "site"), prepend=os.pathsep)
    done = cli("run", "completion", "--model", tiny)
    assert done.returncode == 1
    assert re.search(r"cannot start.\nwasmtime is 1.0, but only .* pip install wasmtime==", done.stderr)


def test_another_llama_cpp_on_the_library_path_is_not_loaded(tmp_path, monkeypatch, tiny):
    for name in ("libggml.so.1", "libggml-base.so.1", "libggml-cpu.so.1", "libllama.so"):
        put(tmp_path / name, "not a library")
    for variable in ("LD_LIBRARY_PATH", "LLAMA_CPP_LIB_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    done = cli("run", "completion", "--model", tiny, "--", "--max-tokens=1")
    assert done.returncode == 0, done.stderr
