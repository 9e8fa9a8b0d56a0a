"""Writes files that only their owner can read, such as the secret of each running server."""

import ipaddress
import os
import secrets
from pathlib import Path

from blake3 import blake3
from filelock import FileLock

from engine.protocol.home import config_dir, replacing

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PROCESS_KEY = secrets.token_hex().encode()


def folder() -> Path:
    return config_dir() / "server"


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.unlink(missing_ok=True)
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def secret_path(address: str, port: int) -> Path:
    """The name holds the exact address, so that a client sends a secret only to the server that wrote it."""
    return folder() / f"{_LOOPBACK_OF.get(address, address).replace(':', '_')}-{port}.secret"


def window_claim(address: str, port: int, user: str) -> str:
    """Returns the secret by which a server without logins knows this account's windows. It fits no other server."""
    path = folder() / "window.key"
    try:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write(path, secrets.token_hex().encode())
            key = path.read_bytes()
    except OSError:  # The claim then lasts only as long as this process.
        key = _PROCESS_KEY
    return blake3(key + repr((address, port, user)).encode()).hexdigest()
