"""Pie's own clients, unmodified, against `pie-workbench serve`."""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
import uuid

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from pie_client import PieClient

from benchmarks.components import python_component
from engine.protocol import events
from engine.protocol.commands import ReadStatus
from tests.engine.api.pie.support import CURRENT, FORMER, GUESTS, arguments
from tests.support import PATIENCE, in_main
from tests.workbench.server.pie.support import (
    CHUNK,
    SMALL,
    WAITS,
    attach_when_free,
    connected,
    digest,
    heard,
    launch,
    statuses,
    story,
    until_status,
    waiting,
)
from tests.workbench.server.support import Server, remote
from workbench.server import users
from workbench.server.pie.kept import KeptOutput

ECHOES = """
    blob = wait(message.receive_blob()).get()
    print('got', blob.size(), flush=True)
    message.send(wait(message.receive()).get())
    message.send_blob(blob)
    message.send_blob(common.Blob(b''))
    message.send('last')
    return len(tops(ask(q, [1, 2, 3], allocate(PAGE, 1))))
"""


@pytest.fixture(scope="module")
def server(home, tiny):
    with Server("--model", tiny, *SMALL) as server:
        yield server


async def test_a_component_gets_and_sends_texts_and_blobs_in_order(server, component):
    blob = random.Random(0).randbytes(2 * CHUNK + 5)
    async with connected(server.url) as client:
        await client.ping()
        assert not await client.program_exists(digest(component))
        instance = await launch(client, component, *arguments(ECHOES))
        assert await client.program_exists(digest(component))
        await instance.upload_blob(blob)
        await instance.send("héllo")
        assert await story(instance) == [
            ("Stdout", f"got {len(blob)}\n"),
            ("Message", "héllo"),
            ("Blob", blob),
            ("Blob", b""),
            ("Message", "last"),
            ("Completed", "1"),
        ]
        assert instance.instance_id not in await statuses(client)


async def test_a_component_of_the_former_world_runs_too(server):
    async with connected(server.url) as client:
        instance = await launch(
            client, python_component(GUESTS, *FORMER).read_bytes(), *arguments("return 7")
        )
        assert await story(instance) == [("Message", "7"), ("Completed", "")]


@pytest.mark.parametrize("size", [0, CHUNK, 5 * CHUNK + 1])
async def test_python_source_runs_with_arguments_and_blobs_of_any_size(server, size):
    source = b"import inferlet\nasync def main(word: str):\n inferlet.send_blob(await inferlet.receive_blob())\n return word"
    async with connected(server.url) as client:
        instance = await launch(client, source, "--word", "yes")
        await client.upload_blob(instance.instance_id, blob := random.Random(size).randbytes(size))
        assert await story(instance) == [("Blob", blob), ("Completed", "yes")]


async def test_an_instance_outlives_its_connection_and_is_attached_again(server):
    async with connected(server.url, "bo") as second:
        async with connected(server.url, "bo") as first:
            instance = await waiting(first)
            assert await statuses(first) == {instance.instance_id: "Attached"}
            with pytest.raises(Exception, match="already attached"):
                await second.attach_instance(instance.instance_id)
            await second.signal_instance(instance.instance_id, "ignored")
            with pytest.raises(Exception, match="not attached to this connection"):
                await second.upload_blob(instance.instance_id, bytes(2 * CHUNK))
        again = await attach_when_free(second, instance.instance_id)
        assert await statuses(second) == {instance.instance_id: "Attached"}
        await again.send("back")
        assert await story(again) == [("Completed", "back")]


async def test_without_a_login_a_name_lists_no_instance_and_no_run_can_find_its_id(server, component):
    async with connected(server.url, "ada") as ada, connected(server.url, "ada") as stranger:
        attached, detached = await waiting(ada), await launch(ada, WAITS, detached=True)
        assert await statuses(stranger) == {}
        script = "return wait(runtime.debug_query('list_running_instances')).get()"
        ((_, seen),) = await story(own := await launch(stranger, component, *arguments(script)))
        assert re.findall(r"Instance ID: ([\w-]+)", seen) == [own.instance_id]
        assert await statuses(ada) == {attached.instance_id: "Attached", detached.instance_id: "Detached"}
        await attached.terminate()
        await detached.terminate()


async def test_a_detached_instance_keeps_its_last_output_and_its_end_for_one_attachment(server):
    body = """
        import sys
        print('early', file=sys.stderr, flush=True)
        for letter in 'abc':
            print(letter * 500_000, end='', flush=True)
        inferlet.send('lost'); inferlet.send_blob(b'lost')
        print('late', file=sys.stderr, flush=True)
        return 'done'
    """
    async with connected(server.url) as client:
        instance = await launch(client, body, detached=True)
        await until_status(client, instance, "Finished")
        assert await story(await client.attach_instance(instance.instance_id)) == [
            ("Stderr", "early\n"),
            ("Stdout", "a" * 48_576 + "b" * 500_000 + "c" * 500_000),
            ("Stderr", "late\n"),
            ("Completed", "done"),
        ]
        with pytest.raises(Exception, match="no such instance"):
            await client.attach_instance(instance.instance_id)


def test_output_that_alternates_between_streams_is_kept_whole_in_few_pieces():
    kept = KeptOutput(50_000)
    for number in range(100_000):
        kept.add("stdout", str(number % 10))
        kept.add("stderr", "é")
    pieces = kept.take()
    assert "".join(text for stream, text in pieces if stream == "stdout") == "0123456789" * 5000
    assert "".join(text for stream, text in pieces if stream == "stderr") == "é" * 25_000
    assert len(pieces) <= 10_000
    assert kept.take() == []


async def test_terminating_tells_the_attached_connection_and_removes_the_instance(server, component):
    async with connected(server.url, "cy") as owner, connected(server.url, "cy") as other:
        attached, ended = await waiting(owner), await launch(owner, "pass", detached=True)
        busy = await launch(owner, component, *(given := arguments("while True: pass")), detached=True)
        await until_status(owner, ended, "Finished")
        listed = {each.id: (each.status, each.arguments) for each in await owner.list_instances()}
        assert listed[busy.instance_id] == ("Detached", list(given))
        await other.terminate_instance(attached.instance_id)
        await ended.terminate()
        await busy.terminate()
        assert await statuses(owner) == {}
        assert await story(attached) == [("Aborted", "Signal termination")]
        await other.terminate_instance(str(uuid.uuid4()))


@pytest.mark.parametrize(
    ("script", "kind", "text"),
    [
        ("raise Err('my own words')", "Exception", "my own words"),
        ("common.Blob(b'abc').read(2, 2)", "Exception", "pass the end"),
        ("allocate(PAGE, 10); allocate(PAGE, 10)", "OutOfResources", "pages"),
    ],
)
async def test_a_failure_has_its_code_and_reason(server, component, script, kind, text):
    async with connected(server.url) as client:
        ((event, message),) = await story(await launch(client, component, *arguments(script)))
        assert event == kind
        assert text in message


async def test_python_failures_and_the_output_of_child_runs_reach_the_client(server):
    source = b"""import inferlet
async def child():
    print('from the child')
async def main():
    await inferlet.launch(child)
    1 / 0"""
    async with connected(server.url) as client:
        output, (kind, text) = await story(await launch(client, source))
        assert (output, kind) == (("Stdout", "from the child\n"), "Exception")
        assert "line 6" in text
        assert "ZeroDivisionError" in text
        kind, text = (await story(await launch(client, source, "--unknown", "1")))[-1]
        assert kind == "Exception"
        assert "--unknown" in text


async def test_what_would_pass_the_clients_limit_comes_in_pieces_or_as_a_blob(server):
    text = "語" * 400_000
    async with connected(server.url) as client:
        body = "text = '語' * 400_000; print(text, flush=True); inferlet.send(text); return text + '!'"
        output, sent, warning, value, end = await story(await launch(client, body))
        assert (output, sent) == (("Stdout", text + "\n"), ("Blob", text.encode()))
        assert value == ("Blob", f"{text}!".encode())
        assert (warning[0], end[0]) == ("Stderr", "ServerError")
        assert "came as a blob" in warning[1]
        assert "came as a blob" in end[1]
        failed = await launch(client, "raise ValueError('語' * 400_000)")
        assert (await story(failed))[-1][0] == "Exception"
        long = await launch(client, WAITS, text, detached=True)
        assert long.instance_id in await statuses(client)
        await long.terminate()


async def test_queries_tell_how_much_of_each_pool_is_used(server, component):
    async with connected(server.url) as client:
        script = "allocate(PAGE, 3); message.send(''); wait(message.receive())"
        await heard(instance := await launch(client, component, *arguments(script)))
        successful, text = await client.query("model_status", "")
        pages = [json.loads(text)[f"tiny.resource.0.{name}"] for name in ("capacity", "used", "available")]
        assert (successful, pages) == (True, ["16", "3", "13"])
        assert re.search(r"tiny.resource.0.used +3\n", (await client.query("backend_stats", ""))[1])
        successful, text = await client.query("weather", "")
        assert not successful
        assert "no subject 'weather'" in text
        assert not await client.program_exists("../../config/server/users")
        await instance.terminate()


async def test_refusals_say_why_and_keep_the_session(server):
    async with connected(server.url) as client:
        for request, reason in [
            (client.launch_instance_from_registry("std/text-completion"), "has no registry"),
            (client.launch_instance("0" * 64), "No program with the hash"),
            (client.attach_instance("nonsense"), "not an instance's id"),
            (client.attach_instance(str(uuid.uuid4())), "no such instance"),
            (client.terminate_instance("nonsense"), "not an instance's id"),
            (client.upload_blob("-" * 2_000_000 + "0" * 32, b""), "not attached"),
            (client.upload_program(b""), "neither a WebAssembly component nor a Python inferlet"),
            (client.upload_program(b"\xff" * 3 * CHUNK), "neither a WebAssembly component"),
            (client.upload_program(b"\0asm\1\0\0\0"), "Cannot run"),
            (client.upload_program(b"\0asm\x0d\0\1\0junk"), "Cannot"),
        ]:
            with pytest.raises(Exception, match=reason):
                await request
        assert await client.identify("bo") == (True, "Already authenticated")


async def test_without_authentication_no_login_is_needed(server):
    async with PieClient(server.url) as client:
        assert await story(await launch(client, "print('hi')")) == [("Stdout", "hi\n"), ("Completed", "")]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Pie's tool expects an event loop to exist")
def test_the_command_line_tool_submits_and_with_a_login_lists_attaches_and_aborts(server, tiny, tmp_path):
    (greets := tmp_path / "greets.py").write_text("async def main(name: str):\n print('hi')\n return name")
    (waits := tmp_path / "waits.py").write_bytes(WAITS)
    key, private = Ed25519PrivateKey.generate(), tmp_path / "key"
    private.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    private.chmod(0o600)
    (tmp_path / "key.pub").write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    users.add("di", [tmp_path / "key.pub"], False)

    def configure(port, login):
        (tmp_path / "cli_config.toml").write_text(
            f'host = "127.0.0.1"\nport = {port}\nusername = "di"\n{login}\n'
        )

    def tool(*words):
        command = [sys.executable, "-m", "pie_client_cli", *words]
        environment = {**os.environ, "PIE_CLI_HOME": str(tmp_path), "PYTHONUTF8": "1"}
        options = {"capture_output": True, "encoding": "utf-8", "timeout": PATIENCE}
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=False, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    configure(server.port, "enable_auth = false")
    tool("ping")
    assert re.search(r"\] hi\n.*Completed: Di", tool("submit", "--path", greets, "--", "--name", "Di"))
    with Server("--model", tiny, "--auth", *SMALL) as locked:
        configure(locked.port, f"enable_auth = true\nprivate_key_path = '{private}'")
        ending = tool("submit", "--detached", "--path", greets, "--", "--name", "Bo").split()[-1]
        lasting = tool("submit", "--detached", "--path", waits).split()[-1]
        assert {ending, lasting} <= set(tool("list", "--full").split())
        assert "Completed: Bo" in tool("attach", ending[:8])
        tool("abort", lasting[:8])
        assert not {ending, lasting} & set(tool("list", "--full").split())


def test_the_old_client_uses_every_method(server, old_client):
    script = """
        assert (await client.authenticate('anything'))[0]
        component = open(arguments[0], 'rb').read()
        instance = await launch(component, arguments[1], '{}')
        assert await client.program_exists(blake3(component).hexdigest())
        assert not await client.program_exists('0' * 64)
        await instance.upload_blob(blob := bytes(range(251)) * 2500)
        await instance.send('héllo')
        assert [await heard(instance) for _ in range(5)] == [
            ('Message', 'héllo'), ('Blob', blob), ('Blob', b''), ('Message', 'last'), ('Completed', '1')
        ]
        assert 'tiny.resource.0.used' in (await client.query('model_status', ''))[1]
        assert 'no server inferlets' in await refusal(client.launch_server_instance('0' * 64, 1))
        assert 'No program' in await refusal(client.launch_instance('0' * 64))
        ended, left = [await launch(arguments[2].encode()) for _ in range(2)]
        assert await heard(ended) == ('Message', 'ready')
        await ended.terminate()
        assert await heard(ended) == ('Aborted', 'Signal termination')
        return left.instance_id
    """
    path = python_component(GUESTS, *CURRENT)
    with remote(server.url) as admin:
        admin.ask(ReadStatus())
        left = old_client(server.url, script, path, arguments(ECHOES)[0], WAITS.decode())
        started = admin.wait_until_event(
            lambda each: isinstance(each, events.RunStarted) and each.instance == left
        )
        assert admin.finish(started.run).events[-1].status == "stopped"  # with its connection
    assert "got 627500" in server.log


def test_the_old_client_gets_a_blob_that_is_sent_at_once_even_if_it_is_busy(server, old_client):
    script = """
        import asyncio, time
        await client.upload_program(source := arguments[0].encode())
        launching = asyncio.create_task(client.launch_instance(blake3(source).hexdigest()))
        await asyncio.sleep(0)
        time.sleep(0.5)
        return await heard(await launching)
    """
    assert old_client(server.url, script, in_main("inferlet.send_blob(b'first')")) == "('Blob', b'first')"


async def test_200_connections_at_once_lose_and_reorder_nothing(server):
    body = """
        for _ in range(20):
            inferlet.send(text := await inferlet.receive())
            print(text, flush=True)
        inferlet.send_blob(await inferlet.receive_blob())
        return text
    """
    everyone = asyncio.Barrier(200)

    async def converse(number):
        texts = [f"{number}.{index}" for index in range(20)]
        async with connected(server.url, f"user{number % 7}") as client:
            instance = await launch(client, body)
            await everyone.wait()
            for text in texts:
                await instance.send(text)
            await instance.upload_blob(blob := random.Random(number).randbytes(CHUNK + number))
            echoes = [each for text in texts for each in (("Message", text), ("Stdout", f"{text}\n"))]
            assert await story(instance) == [*echoes, ("Blob", blob), ("Completed", texts[-1])]

    await asyncio.gather(*map(converse, range(200)))
