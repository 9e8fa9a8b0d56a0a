"""Pie's own client, release 0.2.1, and bare connections for what it would never send."""

import asyncio
import contextlib

import msgpack
from blake3 import blake3
from pie_client import PieClient
from websockets.sync.client import connect

from tests.conftest import SHARED_HOME
from tests.support import PATIENCE, in_main

SMALL = ("--kv-tokens", 256, "--threads", 1)
CHUNK = 262_144
FINAL = ("Completed", "Aborted", "Exception", "ServerError", "OutOfResources")
WAITS = in_main("inferlet.send('ready'); return await inferlet.receive()").encode()


def fresh_home(folder, patch):
    (SHARED_HOME / "cache").mkdir(parents=True, exist_ok=True)
    (folder / "cache").symlink_to(SHARED_HOME / "cache")
    patch.setenv("PIE_WORKBENCH_HOME", str(folder))
    return folder


def digest(data):
    return blake3(data).hexdigest()


@contextlib.asynccontextmanager
async def connected(url, user="ada", key=None):
    async with PieClient(url) as client:
        await client.authenticate(user, key)
        yield client


async def launch(client, program, *arguments, detached=False):
    """A text is the body of `main`."""
    data = in_main(program).encode() if isinstance(program, str) else program
    if not await client.program_exists(digest(data)):
        await client.upload_program(data)
    return await client.launch_instance(digest(data), list(arguments), detached)


async def heard(instance):
    event, message = await instance.recv()
    return event.name, message


async def waiting(client):
    instance = await launch(client, WAITS)
    assert await heard(instance) == ("Message", "ready")
    return instance


async def story(instance):
    """Its events up to the final one, with the pieces of output joined."""
    told = [await heard(instance)]
    while told[-1][0] not in FINAL:
        kind, content = await heard(instance)
        if kind == told[-1][0] and kind in ("Stdout", "Stderr"):
            content = told.pop()[1] + content
        told.append((kind, content))
    return told


async def statuses(client):
    return {each.id: each.status for each in await client.list_instances()}


async def until_status(client, instance, status):
    while (await statuses(client)).get(instance.instance_id) != status:
        await asyncio.sleep(0.02)


async def attach_when_free(client, name):
    """The server notices a closed connection a moment after its client does."""
    while True:
        try:
            return await client.attach_instance(name)
        except Exception as error:
            if "already attached" not in str(error):
                raise
        await asyncio.sleep(0.02)


class Bare:
    def __init__(self, url, user=None, **options):
        self._stack = contextlib.ExitStack()
        self.socket = self._stack.enter_context(connect(url, close_timeout=0.2, proxy=None, **options))
        if user:
            assert self.ask("identification", username=user)["successful"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def send(self, kind, **fields):
        self.socket.send(msgpack.packb({"type": kind, **fields}))

    def receive(self):
        return msgpack.unpackb(self.socket.recv(PATIENCE))

    def ask(self, kind, **fields):
        self.send(kind, corr_id=1, **fields)
        return self.receive()

    def chunk(self, data, index=0, total=1, name=None, corr_id=7):
        fields = {"chunk_index": index, "total_chunks": total, "chunk_data": data}
        self.send("upload_program", corr_id=corr_id, program_hash=name or digest(data), **fields)

    def launch(self, program):
        self.chunk(program)
        assert self.receive()["successful"]
        return self.ask("launch_instance", program_hash=digest(program), detached=False)

    def answers(self):
        """All that comes before the answer to a ping."""
        self.send("ping", corr_id=999_999)
        return list(iter(self.receive, response(999_999, "Pong")))


def response(corr_id, result, successful=True):
    return {"type": "response", "corr_id": corr_id, "successful": successful, "result": result}
