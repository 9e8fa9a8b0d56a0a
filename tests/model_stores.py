"""Model files in a made-up home folder, laid out as other tools lay them out."""

import hashlib
import json

import gguf
import numpy as np

from tests.local_hub import COMMIT


def move_home(monkeypatch, home):
    """For engines started from now on, so that they neither see nor touch the real one."""
    home.mkdir(exist_ok=True)
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("LOCALAPPDATA", str(home / "AppData" / "Local"))
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(home / "pie"))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))  # or a system-wide Ollama would show
    return home


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def stub(path, architecture="llama", kind=None, tensor="weight", **numbers):
    """A GGUF file that is little more than a header."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    if kind:
        writer.add_type(kind)
    for key, number in numbers.items():
        writer.add_uint32(f"{architecture}.{key}", number)
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.0, 1.0])
    writer.add_tensor(tensor, np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def header_bytes(folder, architecture="llama", **more):
    """Returns a stub whose header has enough for a memory estimate. Its recurrent layers count in a hybrid."""
    numbers = {"block_count": 4, "embedding_length": 64, "attention.head_count": 2, "context_length": 512}
    numbers |= {"ssm.state_size": 16, "ssm.inner_size": 64, "ssm.conv_kernel": 4}
    return stub(
        folder / "stub.gguf", architecture, **{"tensor": "blk.0.weight"} | numbers | more
    ).read_bytes()


def in_ollama(store, name, **layers):
    entries = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        put(store / "blobs" / f"sha256-{digest}", data)
        entries.append(
            {
                "mediaType": f"application/vnd.ollama.image.{kind}",
                "digest": f"sha256:{digest}",
                "size": len(data),
            }
        )
    put(store / "manifests" / name, json.dumps({"schemaVersion": 2, "layers": entries}))


def hub_folder(home, repository):
    return home / ".cache" / "huggingface" / "hub" / f"models--{repository.replace('/', '--')}"


def in_hub_cache(home, repository, files):
    folder = hub_folder(home, repository)
    put(folder / "refs" / "main", COMMIT)
    snapshot = folder / "snapshots" / COMMIT
    for name, data in files.items():
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(put(folder / "blobs" / hashlib.sha256(data).hexdigest(), data))
    return snapshot


def contents(folder):
    """Leaves out the records of trial loads."""
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and "kernels" not in path.parts
    }
