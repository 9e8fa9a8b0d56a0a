"""start.py, and the package as pip installs it."""

import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from bootstrap import llama, prerequisites
from tests.support import MODEL
from workbench import display

ROOT = Path(__file__).parents[1]
PARIS = ["run", "completion", "--model", MODEL, "--kv-tokens", "64", "--", "--max-tokens", "1"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="about Linux's tools and libraries")


def run(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)


@pytest.fixture
def checkout(tmp_path):
    """The working tree as a git repository of its own, with nothing installed."""
    copy = tmp_path / "a checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "dist", "__pycache__"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_an_example(checkout, tmp_path, quantized_gguf, route):
    pip, source = [sys.executable, "-m", "pip"], f"git+{checkout.as_uri()}"
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, checkout, check=True)
        (source,) = tmp_path.glob("*.whl")
        packed = zipfile.ZipFile(source).namelist()
        assert {"assets/icon.svg", "engine/api/wit/runner.wit", "inferlets/sdk/runner_app.py"} <= set(packed)
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, check=True)
    run(*pip, "--python", venv, "install", "--no-deps", source, check=True)
    shutil.rmtree(checkout)
    # Borrow the libraries. A folder named in a .pth file does not bring its own .pth files, so not our checkout.
    (next(venv.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    where = run(venv / "bin" / "python", "-c", "import engine; print(engine.__file__)", cwd=tmp_path)
    assert where.stdout.startswith(str(venv))
    assert (
        run(venv / "bin" / "pie-workbench", *PARIS, cwd=tmp_path).stdout
        == "Travel guide. The capital of France is Paris\n"
    )


USES_THE_SDK = """import inferlet

async def main() -> list[float]:
    return (await inferlet.Context().generate(max_tokens=3)).logprobs
"""


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "editable"])
def test_mypy_finds_the_installed_sdk_with_its_types(checkout, tmp_path, route):
    pip, source, venv = [sys.executable, "-m", "pip"], ["-e", checkout], tmp_path / "venv"
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, checkout, check=True)
        source = list(tmp_path.glob("*.whl"))
        shutil.rmtree(checkout)
    run(sys.executable, "-m", "venv", "--without-pip", venv, check=True)
    run(*pip, "--python", venv, "install", "--no-deps", *source, check=True)
    (tmp_path / "good.py").write_text(USES_THE_SDK)
    (tmp_path / "bad.py").write_text(USES_THE_SDK.replace("=3", "='3'").replace("logprobs", "logprob"))
    mypy = [sys.executable, "-m", "mypy", "--python-executable", venv / "bin" / "python"]
    done = run(*mypy, "--python-version", "3.14", "good.py", "bad.py", cwd=tmp_path, env={})
    *errors, summary = done.stdout.splitlines()
    assert summary == "Found 2 errors in 1 file (checked 2 source files)", done.stdout
    assert {(error.split(":")[0], error.split()[-1]) for error in errors} == {
        ("bad.py", "[arg-type]"),
        ("bad.py", "[attr-defined]"),
    }


@linux_only
def test_all_that_is_missing_is_listed_before_anything_is_installed(checkout, tmp_path):
    done = run(sys.executable, "start.py", cwd=checkout, env={"PATH": str(tmp_path), "HOME": str(tmp_path)})
    assert (done.returncode, done.stdout) == (2, "")
    assert "no display" in done.stderr
    assert "C++ compiler" in done.stderr
    assert done.stderr.count("sudo ") == 1
    assert not (checkout / ".venv").exists()


@linux_only
def test_libraries_matter_only_for_qt_and_share_one_command_with_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(display, "_ALWAYS", (display.Library("libabsent.so.1", "libabsent1", "absent"),))
    assert prerequisites.problems(tmp_path, False, False, needs_qt=False, on_screen=False) == []
    found = prerequisites.problems(tmp_path, False, True, needs_qt=True, on_screen=False)
    assert found[-1].endswith("sudo apt-get install libabsent1 build-essential")
    assert "libabsent1" in display.prepare()


@linux_only
@pytest.mark.parametrize(
    ("tools", "expected"),
    [([], "the CPU"), (["nvcc"], "the CPU"), (["nvidia-smi"], "the CPU"), (["nvidia-smi", "nvcc"], "CUDA")],
)
def test_cuda_needs_both_a_gpu_and_its_toolkit(tmp_path, monkeypatch, tools, expected):
    for tool in tools:
        (tmp_path / tool).write_text("#!/bin/sh\necho 'GPU 0: a card'")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    backend = llama.detect_backend()
    assert (backend.name, "GGML_CUDA=ON" in backend.cmake) == (expected, expected == "CUDA")


def test_start_py_builds_the_version_that_the_project_needs():
    assert (
        llama.REQUIREMENT in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_an_interrupted_install_resumes_and_a_second_start_is_silent(checkout, quantized_gguf):
    command = [sys.executable, "start.py", *PARIS]
    with subprocess.Popen(command, cwd=checkout, stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if "Installing collected packages" in line and "wasmtime" in line)
        first.send_signal(signal.SIGINT)
        assert first.wait() == 130
    second, third = (run(*command, cwd=checkout, stdin=subprocess.DEVNULL) for _ in range(2))
    assert "Installing Pie Workbench" in second.stderr
    assert "Installing torch" not in second.stderr
    assert "start.py" not in third.stderr
    assert second.stdout == third.stdout == "Travel guide. The capital of France is Paris\n"
