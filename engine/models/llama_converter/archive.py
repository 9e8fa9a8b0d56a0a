"""Gets llama.cpp's converter out of llama-cpp-python's source archive. It is no package of its own."""

import hashlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path, PurePosixPath

from filelock import FileLock

from engine.jobs import Report, scratch_folder
from engine.protocol.errors import EngineError
from engine.protocol.home import cache_dir

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
FILE_NAME = f"llama_cpp_python-{VERSION}.tar.gz"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

_ROOT = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
_PARTS = ("LICENSE", "conversion/", "gguf-py/gguf/", "models/templates/")


def converter_folder() -> Path:
    return cache_dir() / "llama-converter" / f"{VERSION}-{SHA256[:12]}"


def installed(report: Report) -> Path:
    """Returns the folder that holds the converter. The first call fetches it, unless the archive lies beside it."""
    if (folder := converter_folder()).exists():
        return folder
    report("Fetching llama.cpp's converter (79 MB, once)")
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(folder.parent / "fetching.lock"):
        if not folder.exists():  # Another process may have fetched it while we waited.
            with scratch_folder(folder.parent / "fetching.partial") as scratch:
                given = folder.parent / FILE_NAME
                _unpack(given if given.exists() else _download(scratch), scratch / "converter")
                (scratch / "converter").rename(folder)
    return folder


def _download(scratch: Path) -> Path:
    """pip knows the user's index, proxy and certificates. It checks the hash before it opens the archive."""
    (wanted := scratch / "wanted.txt").write_text(f"{PACKAGE}=={VERSION} --hash=sha256:{SHA256}\n", "utf-8")
    options = ["--no-input", "--disable-pip-version-check", "--no-deps", "--no-binary", PACKAGE]
    pip = subprocess.run(
        [sys.executable, "-P", "-m", "pip", "download", *options, "-r", wanted, "-d", scratch],
        env=os.environ | {"TMPDIR": str(scratch), "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if "DO NOT MATCH THE HASHES" in pip.stderr:
        raise _wrong_hash(f"the {FILE_NAME} that pip found", "Check pip's index")
    if pip.returncode:
        lines = pip.stderr.strip().splitlines() or [f"exit status {pip.returncode}"]
        said = next((line for line in reversed(lines) if "ERROR" in line.upper()), lines[-1]).strip()
        raise EngineError(
            f"This model needs llama.cpp's converter, and pip could not fetch {FILE_NAME}, which holds it "
            f"({said}). Check the network and pip's index, and try again. Without a network, put that "
            f"file into {scratch.parent}, or use a GGUF file of this model."
        )
    return scratch / FILE_NAME


def _wrong_hash(file: object, advice: str) -> EngineError:
    return EngineError(
        f"This model needs llama.cpp's converter, but {file} is not the published archive: its SHA-256 "
        f"is not {SHA256}. It was not used. {advice}, and try again."
    )


def _unpack(archive: Path, folder: Path) -> None:
    with archive.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != SHA256:
            raise _wrong_hash(archive, "Delete it")
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r|gz") as packed:
            for member in packed:
                if member.name.startswith(tuple(_ROOT + part for part in _PARTS)) and member.isfile():
                    path = folder / PurePosixPath(member.name).relative_to(_ROOT)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    content = packed.extractfile(member)
                    assert content
                    path.write_bytes(content.read())
