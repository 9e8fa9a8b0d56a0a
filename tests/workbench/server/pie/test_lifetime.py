"""A server's start and end, and what outlasts them."""

import asyncio
import socket
import subprocess

import pytest

from tests.engine.api.pie.test_components import component as small_component
from tests.mock_device import spare_port
from tests.support import COMMAND, alive, cli, in_main, wait_until
from tests.workbench.server.pie.support import (
    SMALL,
    Bare,
    connected,
    digest,
    launch,
    response,
    statuses,
    story,
    waiting,
)
from tests.workbench.server.support import Server


async def test_clients_hear_of_a_dead_engine_and_of_sigterm_and_uploads_outlast_both(tiny, home):
    programs = [in_main("return 'kept'").encode(), small_component()]
    with Server("--model", tiny, *SMALL) as server:
        async with connected(server.url) as client:
            before = [await story(await launch(client, each)) for each in programs]
            assert before == [[("Completed", "kept")], [("Completed", "")]]
            attached, detached = (
                await waiting(client),
                await launch(client, "await asyncio.sleep(999)", detached=True),
            )
            server.engine.kill()
            ((kind, text),) = await story(attached)
            assert kind == "ServerError"
            assert "signal 9" in text
            assert await statuses(client) == {detached.instance_id: "Finished"}
            assert await story(await client.attach_instance(detached.instance_id)) == [(kind, text)]
            wait_until(lambda: "The engine is back" in server.log)

            attached, engine = await waiting(client), server.engine
            with Bare(server.url, "ada") as pending:
                engine.suspend()
                try:
                    pending.chunk(in_main("return 'too late'").encode())
                    assert pending.answers() == []
                    server.process.terminate()
                    assert pending.receive() == response(7, "The server is shutting down.", False)
                finally:
                    engine.resume()
            assert await story(attached) == [("ServerError", "The server is shutting down.")]
        assert server.process.wait() == 0
        assert not alive(engine)
        assert list((home / "config" / "server").iterdir()) == []

    runners = (home / "cache" / "runners").resolve()
    (home / "cache").unlink()
    (home / "cache").mkdir()
    (home / "cache" / "runners").symlink_to(runners)
    port = spare_port()
    command = [*COMMAND, "serve", "--port", str(port), "--model", tiny, *map(str, SMALL)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _listens(port))
            async with connected(f"ws://127.0.0.1:{port}") as client:
                assert "tiny" in (await client.query("model_status", ""))[1]  # as soon as the port is open
                launches = [client.launch_instance(digest(each)) for each in programs * 3]
                assert [await story(each) for each in await asyncio.gather(*launches)] == before * 3
        finally:
            process.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_port_that_is_taken_is_reported(tiny):
    with socket.create_server(("127.0.0.1", 0)) as other:
        done = cli("serve", "--port", port := other.getsockname()[1], "--model", tiny)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"Cannot listen on 127.0.0.1, port {port}" in done.stderr


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--host", "0.0.0.0"], "0.0.0.0 needs authentication, and there are no users yet"),
        (["--auth"], "Authentication is on, and there are no users yet"),
        (["--tls-cert", __file__], "Cannot use the certificate"),
        ([], "absent.gguf"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, options, reason):
    done = cli("serve", "--port", 0, "--model", tmp_path / "absent.gguf", *options)  # so it never listens
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr
