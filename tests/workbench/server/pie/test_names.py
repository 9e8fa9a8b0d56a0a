"""The client at Pie's tag 0.2.0, which names its programs. No package has it, so 0.2.1 sends its messages."""

import asyncio
import contextlib
import shutil
from dataclasses import replace

import msgpack
import pytest
from pie_client import Instance, PieClient

from engine.protocol import events
from engine.protocol.home import data_dir
from tests.engine.api.pie.support import arguments
from tests.support import SAMPLES, in_main
from tests.workbench.server.pie.support import CHUNK, Bare, digest, story
from tests.workbench.server.support import Hosted
from workbench.remote.addresses import Address
from workbench.server import users


class Tagged(PieClient):
    async def upload_program(self, data, manifest):
        await self._upload_chunked(
            data, {"type": "upload_program", "program_hash": digest(data), "manifest": manifest}
        )

    async def launch_instance(self, name, words=()):
        number, answer = self._get_next_corr_id(), asyncio.Future()
        self.pending_launch_requests[number] = answer
        fields = {"corr_id": number, "inferlet": name, "arguments": list(words), "detached": False}
        await self.ws.send(msgpack.packb({"type": "launch_instance", **fields}))
        successful, text = await answer
        if not successful:
            raise RuntimeError(text)
        return Instance(self, text)

    async def publish(self, name, version, value):
        await self.upload_program(returning(value), manifest(name, version))

    async def value_of(self, name):
        ((kind, value),) = await story(await self.launch_instance(name))
        assert kind == "Completed"
        return value


def manifest(name, version):
    return f'[package]\nname = "{name}"\nversion = "{version}"\ndescription = "For a test"\n[parameters]\n'


def returning(value):
    return in_main(f"return {value!r}").encode()


@pytest.fixture(scope="module")
def host(home):
    with Hosted() as hosted:
        yield hosted


@contextlib.asynccontextmanager
async def connected(host, user="ada"):
    async with Tagged(host.url) as client:
        await client.authenticate(user)
        yield client


async def test_a_program_of_several_chunks_is_launched_by_its_name(host):
    source = b"async def main(who: str):\n return who\n" + b"#" * CHUNK
    async with connected(host) as client:
        assert not await client.program_exists("std/greet@0.1.0")
        await client.upload_program(source, manifest("std/greet", "0.1.0"))
        for name in ("std/greet@0.1.0", "greet@0.1.0", "std/greet", "greet", "greet@latest"):
            assert await client.program_exists(name)
            assert await story(await client.launch_instance(name, ["--who", name])) == [("Completed", name)]
        assert not await client.program_exists("other/greet")
        assert await client.program_exists(digest(source))
    assert [each.program for each in host.events if isinstance(each, events.RunStarted)][-1] == "greet.py"


@pytest.mark.slow
async def test_a_component_is_launched_by_its_name(host, component):
    async with connected(host) as client:
        await client.upload_program(component, manifest("ada/guest", "1.0.0"))
        instance = await client.launch_instance("ada/guest", arguments("print('hi')"))
        assert (await story(instance))[0] == ("Stdout", "hi\n")


async def test_latest_is_the_highest_version_and_an_upload_replaces_its_own(host):
    async with connected(host) as client:
        for version, highest in [
            ("1.0.0-rc.10", "1.0.0-rc.10"),
            ("1.0.0-rc.2", "1.0.0-rc.10"),
            ("1.0.0", "1.0.0"),
            ("1.10.0", "1.10.0"),
            ("1.9.0+linux", "1.10.0"),
        ]:
            await client.publish("ada/counts", version, version)
            assert await client.value_of("ada/counts") == highest
        await client.publish("ada/counts", "1.0.0", "mended")
        assert await client.value_of("ada/counts@1.0.0") == "mended"
        assert await client.value_of("ada/counts") == "1.10.0"


async def test_hashes_after_the_name_must_fit(host):
    program, text = digest(returning("x")), digest(manifest("ada/hashed", "1.0.0").encode())
    async with connected(host) as client:
        await client.publish("ada/hashed", "1.0.0", "x")
        for hashes, fits in [
            (program, True),
            (f"{program}+{text}", True),
            (text, False),
            (f"{program}+0", False),
        ]:
            assert await client.program_exists(f"ada/hashed@1.0.0#{hashes}") == fits


async def test_names_belong_to_their_user_and_outlast_the_server(host):
    users.add("ada", [], False)
    token = users.token("ada", 1)

    @contextlib.asynccontextmanager
    async def logged_in(kind, secret):
        async with Tagged(host.url) as client:
            assert (await client._send_msg_and_wait({"type": kind, "token": secret()}))[0]
            yield client

    callers = {
        "the label ada": lambda: connected(host, "ada"),
        "the label bo": lambda: connected(host, "bo"),
        "the label internal": lambda: connected(host, "internal"),
        "the user ada": lambda: logged_in("authenticate", lambda: token),
        "the owner": lambda: logged_in("internal_authenticate", lambda: host.embedded.front.auth.secret),
    }
    for who, connect in callers.items():
        async with connect() as client:
            assert not await client.program_exists("mine")
            await client.publish("std/mine", "1.0.0", who)
    host.serve_again(Address(port=0))
    for who, connect in callers.items():
        async with connect() as client:
            assert await client.value_of("mine") == who
    users.remove("ada")
    users.add("ada", [], False)
    async with logged_in("authenticate", lambda: users.token("ada", 1)) as client:
        assert not await client.program_exists("mine")


async def test_bad_manifests_and_names_are_refused_with_the_reason(host, monkeypatch):
    gateway = host.embedded._gateway
    monkeypatch.setattr(gateway, "limits", replace(gateway.limits, versions=1))
    async with connected(host, "cy") as client:
        await client.publish("cy/good", "1.0.0", "good")
        for text, reason in [
            ("[package", "must be TOML"),
            ("", "missing required field `package`"),
            ('[package]\nname = "a/b"', "missing required field `version`"),
            ('[package]\nname = "a/b"\nversion = 1', r"\$.package.version"),
            ("deep = " + "[" * 20_000, "must be TOML"),
            ("#" * 70_000, "at most 64 KiB"),
            (manifest("../up", "1.0.0"), "not a program's name"),
            (manifest("a/b/c", "1.0.0"), "not a program's name"),
            (manifest("a/b", "latest"), "not a version"),
        ]:
            with pytest.raises(Exception, match=reason):
                await client.upload_program(returning("refused"), text)
        assert not await client.program_exists(digest(returning("refused")))
        for request, reason in [
            (client.upload_program(b"", manifest("cy/good", "1.0.0")), "neither a WebAssembly component"),
            (client.publish("cy/good", "2.0.0", "more"), "can name 1 versions"),
            (client.launch_instance("cy/absent"), "no program named cy/absent"),
            (client.launch_instance("cy/good@3.0.0"), "no version 3.0.0. It has 1.0.0"),
            (client.launch_instance("cy/good@"), "not a version"),
            (client.launch_instance(""), "not a program's name"),
        ]:
            with pytest.raises(Exception, match=reason):
                await request
        assert await client.value_of("cy/good") == "good"
    with Bare(host.url, "cy") as bare:
        assert "needs a `program_hash`" in bare.ask("launch_instance", detached=False)["message"]


async def test_programs_and_names_of_format_1_still_open(host):
    source, folder = b"async def main():\n    return 'kept'\n", data_dir() / "programs"
    for part in ("v1", "names"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "v1" / f"{digest(source)}.py").write_bytes(source)
    path = shutil.copy(
        SAMPLES / "program-names-v1.json", folder / "names" / "c14e118fdf75a2e8dc13154048d5a6b5.json"
    )
    async with connected(host, "di") as client:
        assert await client.value_of("di/kept") == "kept"
        assert await story(await PieClient.launch_instance(client, digest(source))) == [("Completed", "kept")]
        for content, reason in [('{"version": 2}', "format 2, which needs a later"), ("{", "cannot read")]:
            path.write_text(content)
            with pytest.raises(Exception, match=reason):
                await client.publish("di/new", "1.0.0", "new")
            assert path.read_text() == content
