"""The real start.py and pip, on packages of a few lines."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from bootstrap import llama
from tests import mock_vulkan, tiny_packages
from tests.bootstrap.test_installing import ROOT, linux_only, put_tools, run
from tests.model_stores import put

pytestmark = linux_only
NEEDED_TO_START = (
    "start.py",
    "constraints.txt",
    "workbench/__init__.py",
    "workbench/display.py",
    "engine/__init__.py",
    "engine/backend/__init__.py",
    "engine/backend/cards.py",
)


@pytest.mark.parametrize(
    ("backend", "tools", "words"),
    [
        ("metal", [], "only on macOS"),
        ("cuda", ["nvidia-smi"], "Install the CUDA toolkit"),
        ("cuda", ["nvcc"], "install NVIDIA's driver"),
        ("vulkan", [], "install its Vulkan driver"),
        ("sycl", [], "invalid choice"),
        ("cpu", [], "C++ compiler"),
    ],
)
def test_a_backend_that_cannot_work_is_refused_before_anything_changes(tiny, backend, tools, words):
    done = tiny("rebuild", backend, tools=tools)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert not (tiny.root / ".venv").exists()


class TinyCheckout:
    """The real start.py and pip, with an application that prints which llama.cpp and torch it has."""

    def __init__(self, folder):
        self.folder, self.root, self.index = folder, folder / "a checkout", folder / "index"
        shutil.copytree(ROOT / "bootstrap", self.root / "bootstrap")
        for file in NEEDED_TO_START:
            put(self.root / file, (ROOT / file).read_text())
        (self.root / "workbench" / "__main__.py").write_text(
            "import llama_cpp, torch; print(llama_cpp.OPTIONS.split()[0], torch.BUILD)"
        )
        put(self.root / "engine" / "backend" / "kernel_check.py", "import llama_cpp; llama_cpp.multiply()")
        tiny_packages.project(self.root)
        self.index.mkdir()
        tiny_packages.wheel(self.index, "helper", "1", {"helper.py": ""})
        self.version = llama.REQUIREMENT.split("==")[1]
        tiny_packages.source_archive(self.index, f"llama_cpp_python-{self.version}")
        torch = re.search(r"^torch==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
        tiny_packages.wheel(self.index, "torch", f"{torch}+cpu", {"torch.py": "BUILD = 'cpu'"})
        name = tiny_packages.wheel(self.index, "torch", torch, {"torch.py": "BUILD = 'cuda'"})
        self.cuda_torch = self.index / name

    def __call__(self, *arguments, tools=("c++", "nvcc", "nvidia-smi"), build="", **variables):
        environment = {
            "PATH": str(put_tools(self.folder / "-".join(["bin", *tools]), tools)),
            "HOME": str(self.folder),
            "CUDA_HOME": str(self.folder),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.index),
            "LLAMA_VERSION": self.version,
            "BUILD": build,
            "VK_ICD_FILENAMES": os.devnull,  # This hides the machine's own GPUs.
            **variables,
        }
        return run(sys.executable, "start.py", *arguments, cwd=self.root, env=environment)


@pytest.fixture
def tiny(tmp_path):
    return TinyCheckout(tmp_path)


ON_CPU, ON_CUDA = "-DPIE_METAL=OFF cpu\n", "-DGGML_CUDA=ON cuda\n"


def test_a_first_start_is_quiet_and_falls_back_to_the_cpu_and_a_faulty_build_is_replaced_later(tiny):
    first = tiny("run", build="fails on CUDA")
    assert first.stdout == "-DPIE_METAL=OFF cuda\n"
    lines = first.stderr.splitlines()
    complaint, *others, log_line = (line for line in lines if not line.startswith("start.py: "))
    assert (complaint, len(others) < 5) == ("  nvcc fatal: unsupported architecture", True)
    assert "unsupported architecture" in Path(log_line.removeprefix("The log is ")).read_text()
    assert "To try CUDA again, run `python3 start.py rebuild cuda`." in first.stderr
    assert re.search(r"Compiling llama.cpp for the CPU \.\.\. \d+ s\n", first.stderr)
    assert tiny("run").stderr == ""

    # An installation from before builds were proven: first a sound one, and then one that crashes.
    (proof := tiny.root / ".venv" / "steps" / "proof").unlink()
    assert re.fullmatch(r"start.py: Checking the installed build.* s\n", tiny("run").stderr)
    proof.unlink()
    installed = next(tiny.root.glob(".venv/lib/*/site-packages/llama_cpp.py"))
    installed.write_text(f"OPTIONS = 'faulty'\n{tiny_packages.CRASHING}")
    mended = tiny("run")
    assert "Segmentation fault" in mended.stderr
    assert (mended.stdout, tiny("run").stderr) == (ON_CUDA, "")


BUILD = """
import pathlib, sys
from bootstrap.progress import Step
with Step("Compiling", pathlib.Path(sys.argv[1])) as step:
    step.run(["sh", "-c", f"echo '[3/4] Building ops.o'; until [ -e {sys.argv[2]} ]; do sleep 0.1; done"])
"""


def test_on_a_terminal_a_step_has_a_bar_that_gives_way_to_its_time(tmp_path):
    screen, terminal = os.openpty()
    command, shown = [sys.executable, "-c", BUILD, tmp_path / "log", tmp_path / "end"], ""
    with subprocess.Popen(command, cwd=ROOT, stderr=terminal), suppress(OSError):  # at the end of the output
        os.close(terminal)
        while True:
            shown += os.read(screen, 999).decode()
            if f"[{'#' * 15:20}]" in shown:
                (tmp_path / "end").touch()
    os.close(screen)
    assert re.search(r"\r +\rstart.py: Compiling \.\.\. \d+ s\r\n$", shown)
    assert (shown.count("\n"), "ops.o" in shown) == (1, False)


@pytest.mark.slow
def test_a_chosen_backend_is_installed_with_its_torch_and_kept_until_the_next_rebuild(tiny):
    assert tiny("serve").stdout == ON_CUDA
    assert tiny("rebuild", "cpu").returncode == 0
    later = tiny("worker")
    assert (later.stdout, later.stderr) == (ON_CPU, "")
    shutil.rmtree(tiny.root / ".venv" / "steps")  # all is installed again, as after an upgrade of Python
    assert tiny("users").stdout == ON_CPU
    detected = tiny("rebuild", tools=["nvcc", "nvidia-smi"])  # the wheel is cached, so it needs no compiler
    assert (detected.returncode, "Compiling" in detected.stderr) == (0, False)
    assert tiny("run").stdout == ON_CUDA


@pytest.mark.slow
def test_a_failed_rebuild_leaves_the_installation_as_it_was(tiny):
    assert tiny("rebuild", "cpu").returncode == 0
    hidden = tiny.cuda_torch.rename(tiny.folder / "hidden")
    for build, words in {
        "fails": "unsupported architecture",
        "does not load": "OSError: libcudart",
        "crashes": "fails to multiply quantized weights.\n  Fatal Python error: Segmentation fault",
        "": "Installing failed",  # the cached wheel that does not load is built again, but torch is missing
    }.items():
        failed, later = tiny("rebuild", "cuda", build=build), tiny("run")
        assert failed.returncode == 2
        assert words in failed.stderr
        assert (later.stdout, later.stderr) == (ON_CPU, "")
    hidden.rename(tiny.cuda_torch)
    assert tiny("rebuild", "cuda").returncode == 0
    assert tiny("run").stdout == ON_CUDA


@pytest.mark.slow
def test_a_vulkan_build_that_fails_at_first_gives_way_to_the_cpu_and_can_be_tried_again(tiny):
    machine = {
        **mock_vulkan.loader(tiny.folder / "loader", mock_vulkan.RADEON),
        "VULKAN_SDK": str(mock_vulkan.sdk(tiny.folder / "sdk")),
    }
    first = tiny("run", tools=["c++"], build="fails on VULKAN", **machine)
    assert first.stdout == ON_CPU
    assert "To try Vulkan again, run `python3 start.py rebuild vulkan`." in first.stderr
    assert tiny("rebuild", "vulkan", tools=["c++"], **machine).returncode == 0
    assert tiny("run").stdout == "-DGGML_VULKAN=ON cpu\n"
