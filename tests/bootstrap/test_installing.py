"""start.py, and the package as pip installs it."""

import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
import types
import zipfile
from contextlib import nullcontext

import pytest

from bootstrap import backends, environment, llama, main, prerequisites, torch_builds
from tests.support import MODEL, ROOT, wait_until
from workbench import display

PARIS = ["run", "completion", "--model", MODEL, "--kv-tokens", "64", "--", "--max-tokens", "1"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="about Linux's tools and libraries")


def run(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)


def put_tools(folder, tools, release="13.0"):
    folder.mkdir(exist_ok=True)
    for tool in tools:
        (folder / tool).write_text(f"#!/bin/sh\necho 'GPU 0: a card'\necho 'release {release}, V'")
        (folder / tool).chmod(0o755)
    return folder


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
@pytest.mark.slow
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
    look_up = "from workbench.manual.search import search; print(search('write the loop yourself')[0].section.place.page)"
    assert run(venv / "bin" / "python", "-c", look_up, cwd=tmp_path).stdout == "docs/tutorial.md\n"
    assert list(venv.glob("lib/*/site-packages/assets/manual/docs/images/*.png"))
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


@pytest.mark.parametrize(
    ("system", "machine", "setting", "words"),
    [
        ("darwin", "x86_64", "15.1", "Intel Macs are not supported"),
        ("darwin", "arm64", "13.6.1", "macOS 14 or newer is needed, and this is 13.6.1"),
        ("darwin", "arm64", "14.0", "C++ compiler"),
        ("win32", "AMD64", 0, "/v LongPathsEnabled /t REG_DWORD /d 1"),
        ("win32", "AMD64", 1, "C++ compiler"),
    ],
)
def test_a_system_that_cannot_work_is_refused_first(
    tmp_path, monkeypatch, capsys, system, machine, setting, words
):
    """Those that can work get as far as the search for a compiler."""
    for file in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / file, tmp_path)
    registry = types.SimpleNamespace(
        HKEY_LOCAL_MACHINE=None, OpenKey=lambda *_: nullcontext(), QueryValueEx=lambda *_: (setting, 4)
    )
    with monkeypatch.context() as patch:
        for name in ("PATH", "XDG_CACHE_HOME"):
            patch.setenv(name, str(tmp_path))
        patch.setattr(main, "Environment", lambda _: environment.Environment(tmp_path))
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(shutil, "which", lambda *_, **__: None)
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(platform, "mac_ver", lambda: (setting, (), machine))
        patch.setitem(sys.modules, "winreg", registry)
        patch.setattr(sys, "platform", system)
        assert main.main(["run"]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / ".venv").exists()


@linux_only
def test_libraries_matter_only_for_qt_and_share_one_command_with_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(
        display, "_ALWAYS", (display.SystemLibrary("libabsent.so.1", "libabsent1", "absent"),)
    )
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
    put_tools(tmp_path, tools)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("VULKAN_SDK", raising=False)
    backend = backends.detect()
    assert (backend.name, "GGML_CUDA=ON" in backend.cmake) == (expected, expected == "CUDA")


@linux_only
@pytest.mark.parametrize(
    ("system", "release", "tag"),
    [
        ("linux", "12.4", "cu126"),
        ("linux", "12.8", "cu129"),
        ("win32", "12.6", "cu126"),
        ("win32", "13.1", "cu130"),
    ],
)
def test_where_pypis_torch_does_not_match_the_toolkit_pytorchs_is_asked_for(tmp_path, system, release, tag):
    backend = backends.Backend("cuda", "CUDA", "", "", str(put_tools(tmp_path, ["nvcc"], release) / "nvcc"))
    (arguments,) = torch_builds.builds("torch==2.0", backend, system).preferred
    assert {f"https://download.pytorch.org/whl/{tag}", f"torch==2.0+{tag}"} <= set(arguments)


def test_start_py_builds_the_version_that_the_project_needs():
    assert (
        llama.REQUIREMENT in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_an_interrupted_install_resumes_and_a_second_start_is_silent(checkout, quantized_gguf):
    command = [sys.executable, "start.py", *PARIS]
    with subprocess.Popen(command, cwd=checkout, stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if "Installing torch" in line)
        log = checkout / ".venv" / "logs" / "app.log"
        wait_until(
            lambda: log.exists() and re.search("Installing collected packages.*wasmtime", log.read_text())
        )
        first.send_signal(signal.SIGINT)
        assert first.wait() == 130
    second, third = (run(*command, cwd=checkout, stdin=subprocess.DEVNULL) for _ in range(2))
    assert "Installing the other libraries" in second.stderr
    assert "Installing torch" not in second.stderr
    assert "start.py" not in third.stderr
    assert second.stdout == third.stdout == "Travel guide. The capital of France is Paris\n"
