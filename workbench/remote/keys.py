"""Signs and verifies with Pie's keys: Ed25519, RSA of 2,048 bits or more, and ECDSA on P-256 or P-384."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa

from engine.protocol.errors import EngineError

_CURVES = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384()}
_LARGEST_FILE = 1 << 16


def _scheme(public: Any) -> tuple[Any, ...]:
    """Returns the further arguments that `sign` and `verify` need for this kind of key."""
    if isinstance(public, ed25519.Ed25519PublicKey):
        return ()
    if isinstance(public, rsa.RSAPublicKey) and public.key_size >= 2048:
        return padding.PKCS1v15(), hashes.SHA256()
    if isinstance(public, ec.EllipticCurvePublicKey) and public.curve.name in _CURVES:
        return (ec.ECDSA(_CURVES[public.curve.name]),)
    raise EngineError("A key must be Ed25519, RSA of at least 2,048 bits, or ECDSA on P-256 or P-384.")


def _load(path: Path, kind: str, loaders: Sequence[Callable[[bytes], Any]]) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise EngineError(f"Cannot read {path}: {error.strerror}.") from None
    except RuntimeError:
        raise EngineError(f"Cannot read {path}: there is no such home folder.") from None
    if kind == "public" and b"PRIVATE KEY" in data:
        raise EngineError(f"{path} is a private key, which should stay with its owner. Give the .pub file.")
    for load in loaders:
        try:
            with suppress(ValueError, UnsupportedAlgorithm):
                return load(data)
        except TypeError:
            raise EngineError(f"{path} has a passphrase, which is not supported. Use a token.") from None
    raise EngineError(f"{path} is not a {kind} key in the format of OpenSSH or PEM.")


def read_public(path: Path) -> str:
    """Returns the public key in a file as a line in OpenSSH's format."""
    key = _load(path, "public", [serialization.load_ssh_public_key, serialization.load_pem_public_key])
    _scheme(key)
    return str(key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode())


def sign(path: Path, data: bytes) -> bytes:
    loaders = serialization.load_ssh_private_key, serialization.load_pem_private_key
    key = _load(path, "private", [partial(load, password=None) for load in loaders])
    return bytes(key.sign(data, *_scheme(key.public_key())))


def verifies(line: str, signature: bytes, data: bytes) -> bool:
    try:
        key: Any = serialization.load_ssh_public_key(line.encode())
        key.verify(signature, data, *_scheme(key))
    except (InvalidSignature, ValueError, UnsupportedAlgorithm, EngineError):
        return False
    return True
