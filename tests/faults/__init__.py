"""Real faults in llama.cpp's kernels, injected into the processes that a test starts."""

import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

needs_injection = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="needs LD_PRELOAD and x86's repacked weights",
)


def build_library(folder):
    source, headers = Path(__file__).with_name("kernels.c"), Path(sysconfig.get_path("platlib")) / "include"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", headers, source, "-o", folder / "faults.so", "-ldl"], check=True
    )
    return folder / "faults.so"
