"""Arrays from `.npy` and safetensors files, and how those files reach a local or a remote engine."""

import asyncio
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from blake3 import blake3
from safetensors.torch import save_file

from engine.protocol import commands, events
from engine.protocol.array_files import MAX_ARRAY_FILES
from engine.protocol.arrays import with_arrays
from engine.protocol.debugging import Breakpoints
from engine.protocol.errors import EngineError
from engine.protocol.values import InputFile, Supplies
from engine.runtime.shared.array_files import ArrayFiles
from tests.engine.debug.support import Live, Past, record_of
from tests.support import Engine, program
from tests.workbench.server.support import Hosted, remote
from workbench.client.environment import read_files
from workbench.client.uploads import uploaded
from workbench.server import users

LOADER = """
    import inferlet
    async def main(files: list[inferlet.File]):
        found = {}
        for file in files:
            try:
                names = file.tensors() if file.name.endswith("many.safetensors") else [None]
                found |= {name or file.name: inferlet.Array.load(file, name)[None] * 1 for name in names}
            except ValueError as error:
                found[file.name] = str(error)
        return found
"""
SUMMER = """
    import inferlet
    async def main(files: list[inferlet.File]):
        array = inferlet.Array.load(files[0])
        total = array[-1].sum()
        return total, repr(files[0])
"""
VALUES = np.arange(-6, 6).reshape(3, 4) / 4


@pytest.fixture(scope="module")
def host():
    with Hosted() as host:
        yield host


def supplied(engine, folder, *names):
    async def request(command):
        return engine.ask(command)

    return asyncio.run(uploaded(Supplies(files=read_files(names, list(names), folder)), request))


def run(engine, source, folder, *names):
    supplies = supplied(engine, folder, *names)
    return engine.finish(
        engine.ask(commands.Launch(program(source), ["--files", *names], 0, supplies=supplies))
    )


def loaded(engine, folder):
    result = run(engine, LOADER, folder, *sorted(file.name for file in folder.iterdir()))
    return with_arrays(result.value, result.events[-1].arrays)


def test_every_way_of_saving_gives_the_same_numbers(host, tmp_path):
    whole = (VALUES * 4).astype(int)
    arrays = {
        **{
            f"{dtype[1:]}{dtype[0] == '>'}.npy": VALUES.astype(dtype)
            for dtype in ("<f2", "<f4", "<f8", ">f4")
        },
        **{f"{dtype[1:]}.npy": whole.astype(dtype) for dtype in ("|i1", ">i4", "<i8")},
        "fortran.npy": np.asfortranarray(VALUES.astype(np.float32)),
        "unsigned.npy": abs(whole).astype(np.uint16),
        "mask.npy": VALUES > 0,
        "number.npy": np.array(2.5),
        "empty.npy": np.zeros((0, 3)),
    }
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    kinds = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int8, torch.int64, torch.bool
    tensors = {str(kind): torch.tensor(VALUES).to(kind) for kind in kinds}
    tensors["größe"] = torch.tensor(1.5, dtype=torch.bfloat16)
    save_file(tensors, tmp_path / "many.safetensors", {"format": "pt"})
    save_file({"only": torch.tensor(VALUES)}, tmp_path / "one.bin")
    expected = arrays | {name: each.double().numpy() for name, each in tensors.items()} | {"one.bin": VALUES}
    found = loaded(host, tmp_path)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].shape[1:], found[name][0].tolist()) == (array.shape, array.tolist()), name


def test_a_file_that_holds_no_array_is_refused_with_the_cause(host, tmp_path):
    np.savez(tmp_path / "a.npz", x=VALUES)
    torch.save(torch.ones(2), tmp_path / "a.pt")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "texts.npy", np.array(["a"]))
    np.save(tmp_path / "huge.npy", np.array([1e300]))
    np.save(tmp_path / "cut.npy", VALUES)
    save_file({"a": torch.ones(9), "b": torch.ones(9)}, two := tmp_path / "two.safetensors")
    contents = {
        "cut.npy": (tmp_path / "cut.npy").read_bytes()[:-1],
        "cut.safetensors": two.read_bytes()[:-1],
        "head.safetensors": two.read_bytes()[:20],
        "damaged.safetensors": two.read_bytes().replace(b"shape", b"shade"),
        "pointer.safetensors": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n",
        "a.pkl": pickle.dumps(VALUES),
        "empty.npy": b"",
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    causes = {
        **dict.fromkeys(["a.npz", "a.pt"], "it is a zip archive"),
        **dict.fromkeys(["cut.npy", "cut.safetensors", "head.safetensors"], "it is cut off"),
        "objects.npy": "it holds pickled Python objects",
        "texts.npy": "it holds <U1",
        "huge.npy": "it has a value that is too large for float32",
        "two.safetensors": "name one of its tensors; it has 'a', 'b'",
        "damaged.safetensors": "its header is damaged",
        "pointer.safetensors": "it is a Git LFS pointer",
        "a.pkl": "it is a pickle",
        "empty.npy": "it is empty",
    }
    found = loaded(host, tmp_path)
    assert [name for name, cause in causes.items() if f"cannot read {name}: {cause}" not in found[name]] == []


def test_a_small_array_file_still_gives_its_bytes(host, tmp_path):
    np.save(path := tmp_path / "a.npy", VALUES)
    source = "import inferlet\nasync def main(files: inferlet.File):\n    return files.bytes().hex()"
    assert run(host, source, tmp_path, "a.npy").text == path.read_bytes().hex()


def test_a_large_file_goes_to_a_server_once_and_into_no_event(host, home, tmp_path):
    np.save(path := tmp_path / "big.npy", np.full((70, 2**18), 0.5, np.float32))
    users.add("ada", [], False)
    with remote(host.url, token=users.token("ada", 1)) as ada:
        host.take_events()
        results = [run(ada, SUMMER, tmp_path, "big.npy") for _ in range(2)]
        for result in results:
            assert result.value == [2**17, f"<File big.npy of {path.stat().st_size:,} bytes>"]
            assert sum(len(each.data) for each in result.of(events.Taped)) < 5000
            assert result.events[0].files[0].digest == blake3(path.read_bytes()).hexdigest()
        parts = [each for each in host.events if getattr(each, "command", "") == "UploadFile"]
        assert len(parts) == 36 + 2  # Each launch first asks what is missing.

        (file,) = supplied(ada, tmp_path, "big.npy").files
        launch = commands.Launch(program(SUMMER), ["--files", "big.npy"], supplies=Supplies(files=[file]))
        with pytest.raises(EngineError, match=r"does not have big\.npy"):
            host.ask(launch)  # Knowing its hash does not open another user's file.


def test_an_upload_must_match_its_hash_and_fit_the_limits(tmp_path):
    np.save(path := tmp_path / "a.npy", VALUES)
    supplies = Supplies(files=read_files(["a.npy"], ["a.npy"], tmp_path))
    np.save(path, -VALUES)
    with Engine() as engine:
        with pytest.raises(EngineError, match=r"a\.npy has changed since it was read"):
            asyncio.run(uploaded(supplies, lambda part: asyncio.wrap_future(engine.client.request(part))))
        with pytest.raises(EngineError, match="can have 1,024 MiB"):
            engine.ask(commands.UploadFile("a", "a", MAX_ARRAY_FILES + 1))
        with pytest.raises(EngineError, match="does not fit"):
            engine.ask(commands.UploadFile("a", "a", 4, 2, b"abc"))
        assert engine.ask(commands.UploadFile("a", "a", 4, 0, b"ab")) == 2
        for digest in "bc":  # Files that no run uses make room.
            engine.ask(commands.UploadFile(digest, digest, MAX_ARRAY_FILES))
        assert engine.ask(commands.UploadFile("a", "a", 4)) == 0
    with path.open("ab") as file:
        file.truncate(MAX_ARRAY_FILES + 1)
    with pytest.raises(EngineError, match="can have 1,024 MiB together"):
        read_files(["a.npy"], ["a.npy"], tmp_path)


def test_tiny_files_cannot_pile_up_and_a_file_in_use_is_not_forgotten():
    async def kept():
        files = ArrayFiles()
        digests = [blake3(b"%4d" % number).hexdigest() for number in range(12)]
        for number, digest in enumerate(digests):
            files.upload("ada", commands.UploadFile("a", digest, 4, 0, b"%4d" % number))
            in_use = files.find("ada", digests[0])
        return bytes(in_use.data), [number for number, each in enumerate(digests) if files.find("ada", each)]

    with mock.patch(
        "engine.runtime.shared.array_files.MAX_KEPT", 2 << 20
    ):  # That is four files for one user.
        assert asyncio.run(kept()) == (b"   0", [0, 9, 10, 11])


def test_the_first_file_of_a_launch_outlasts_the_slow_upload_of_the_second(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", VALUES)
    np.save(tmp_path / "b.npy", np.ones(100))
    for module in ("engine.runtime.shared.array_files", "workbench.client.uploads"):
        monkeypatch.setattr(f"{module}.KEPT_SECONDS", 1)
    monkeypatch.setattr("workbench.client.uploads.UPLOAD_CHUNK", 32)
    files, names = ArrayFiles(), ["a.npy", "b.npy"]

    async def request(part):
        await asyncio.sleep(0.05 * (part.name == "b.npy"))
        return files.upload("ada", part)

    async def found():
        supplies = await uploaded(Supplies(files=read_files(names, names, tmp_path)), request)
        return [bytes(files.find("ada", each.digest).data) for each in supplies.files]

    assert asyncio.run(found()) == [(tmp_path / name).read_bytes() for name in names]


def test_a_what_if_needs_the_same_file(host, tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    original = run(host, SUMMER, tmp_path, "a.npy")
    record = record_of(host, original.events[0].run)
    with Engine() as other:
        moment = Past(other, record, back="line").halt.moment
        (info,) = original.events[0].files
        named = Supplies(files=[InputFile("a.npy", "a.npy", b"", info.digest, info.size)])
        with pytest.raises(EngineError, match="has changed or gone since the run read it"):
            other.ask(commands.StartWhatIf(record, moment, Breakpoints(), named))
        again = commands.StartWhatIf(record, moment, Breakpoints(), supplied(other, tmp_path, "a.npy"))
        live = Live(other, other.ask(again)).paused()
        live.execute("total = array[0].sum()")
        assert (original.value[0], live.finish().value[0]) == (VALUES[-1].sum(), VALUES[0].sum())
