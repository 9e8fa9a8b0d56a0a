"""Packages of a few lines under the real ones' names, so that real pip installs them in seconds.

It is also their build backend. llama-cpp-python's "compile" notes its options, and fails as `BUILD` says.
"""

import os
import tarfile
import zipfile
from pathlib import Path

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "tiny_packages"\nbackend-path = ["."]\n'
CRASHING = "import ctypes\ndef multiply(): ctypes.string_at(0)"


def wheel(folder, name, version, files, requires=()):
    path, record = Path(folder) / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as packed:
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        packed.writestr(
            f"{record}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        )
        packed.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        packed.writestr(f"{record}/RECORD", "")
        for file, text in files.items():
            packed.writestr(file, text)
    return path.name


def project(folder):
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "tiny_packages.py").write_bytes(Path(__file__).read_bytes())


def source_archive(folder, name):
    project(folder.parent / name)
    with tarfile.open(folder / f"{name}.tar.gz", "w:gz") as packed:
        packed.add(folder.parent / name, name)


def build_wheel(folder, *_, **__):
    options, build = os.environ["CMAKE_ARGS"], os.environ.get("BUILD", "")
    if build == "fails" or (build.startswith("fails on ") and build.split()[-1] in options):
        raise SystemExit("nvcc fatal: unsupported architecture")
    code = {
        "does not load": "raise OSError('libcudart.so.13: cannot open shared object file')",
        "crashes": CRASHING,
    }.get(build, f"import helper\nOPTIONS = {options!r}\ndef multiply(): pass")
    return wheel(folder, "llama_cpp_python", os.environ["LLAMA_VERSION"], {"llama_cpp.py": code}, ["helper"])


def build_editable(folder, *_, **__):
    requires = [f"llama-cpp-python=={os.environ['LLAMA_VERSION']}", "torch", "absent; extra == 'test'"]
    return wheel(folder, "pie_workbench", "1", {"checkout.pth": str(Path.cwd())}, requires)
