"""Every request gets an answer, limits hold, and other clients carry on."""

import asyncio
import contextlib
import itertools
from dataclasses import replace

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from engine.protocol import commands
from engine.protocol.errors import EngineError
from tests.support import PATIENCE, in_main, wait_until
from tests.workbench.server.pie.support import (
    CHUNK,
    WAITS,
    Bare,
    attach_when_free,
    connected,
    digest,
    launch,
    statuses,
    story,
    until_status,
    waiting,
)
from tests.workbench.server.support import Hosted, remote
from workbench.remote import frames
from workbench.remote.addresses import Address
from workbench.server import users
from workbench.server.embedded import Embedded
from workbench.server.limits import MAX_FRAME, Limits

LIMITS = Limits(
    connections=12, runs=6, incoming=8 * CHUNK, requests=8, unread=20, finished=2, programs=1 << 20
)
REQUESTS = [
    *("identification", "signature", "authenticate", "ping", "query", "upload_program", "upload_blob"),
    *("launch_instance", "launch_instance_from_registry", "launch_server_instance", "attach_instance"),
    *("signal_instance", "terminate_instance", "attach_remote_service", "unknown"),
]
FIELDS = {
    **dict.fromkeys(["username", "signature", "token", "record", "message"], "text"),
    **dict.fromkeys(["program_hash", "blob_hash"], digest(b"data")),
    "subject": "program_exists",
    "instance_id": "0" * 32,
    "arguments": [],
    "detached": True,
    "chunk_index": 0,
    "total_chunks": 1,
    "chunk_data": b"data",
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=3,
)
NOT_UTF8, NESTED = b"\xa2\xff\xfe", b"\x91" * 100_000 + b"\0"


@pytest.fixture(scope="module")
def hosted(home):
    with Hosted(limits=LIMITS) as host:
        yield host


@pytest.fixture
def host(hosted, caplog):
    """Afterwards a bystander is still served, and all that the test took has come back."""
    gateway = hosted.embedded._gateway
    with Bare(hosted.url, "bystander") as bystander:
        yield hosted
        assert bystander.answers() == []
    for run in hosted.ask(commands.ReadStatus()).runs:
        hosted.ask(commands.Stop(run))
    front = hosted.embedded.front
    wait_until(
        lambda: not (gateway.incoming._taken or gateway.backlog.live or front.peers or front.connections)
    )
    assert [each.getMessage() for each in caplog.get_records("call") if each.levelname == "ERROR"] == []


@pytest.fixture
def tighten(hosted, monkeypatch):
    """For connections that open afterwards."""
    return lambda **limits: monkeypatch.setattr(hosted.embedded._gateway, "limits", replace(LIMITS, **limits))


@contextlib.contextmanager
def greeted(url, **options):
    """A bare connection in the workbench's own protocol."""
    with Bare(url, **options) as bare:
        bare.send(frames.HELLO, protocol=frames.protocol(), user="ada", own_only=True)
        assert next_frame(bare, "Welcome")
        yield bare


def next_frame(bare, kind):
    while (frame := msgpack.unpackb(bare.socket.recv(PATIENCE)[1:]))["type"] != kind:
        pass
    return frame


def refusal(answers):
    (answer,) = answers
    assert answer["successful"] is False
    return answer.get("result") or answer["message"]


def test_any_request_of_pies_gets_one_answer(host, tighten):
    tighten(upload_pause=0.05)
    numbers = itertools.count(10)
    with Bare(host.url, "ada") as bare:

        @given(st.sampled_from(REQUESTS), st.sampled_from(list(FIELDS)), VALUES, st.binary())
        def check(kind, field, value, noise):
            bare.socket.send(noise)
            bare.send(kind, corr_id=(number := next(numbers)), **{**FIELDS, field: value})
            assert bare.receive()["type"] == "server_event"
            assert bare.receive()["corr_id"] == number

        check()
        assert bare.answers() == []


def test_any_command_of_our_own_gets_one_answer(host):
    kinds = {kind.__name__: kind.__struct_fields__ for kind in commands.Command.__subclasses__()}
    numbers = itertools.count(1)
    with greeted(host.url) as bare:

        @given(st.sampled_from(sorted(kinds)), st.lists(VALUES | st.integers(-2, 2), max_size=4))
        def check(kind, values):
            command = {"type": kind, **dict(zip(kinds[kind], values, strict=False))}
            bare.socket.send(
                b"\0"
                + msgpack.packb({"type": "Request", "id": (number := next(numbers)), "command": command})
            )
            reply = next_frame(bare, "Reply")
            assert reply["id"] == number
            assert "nternal error" not in (reply["error"] or "")

        check()


@pytest.mark.parametrize(
    "frame", ["text", b"", b"\xc1", NESTED, b"\x81\xa4type" + NOT_UTF8, b"\xdd\xff\xff\xff\xff"], ids=range(6)
)
def test_a_malformed_frame_is_answered_in_both_protocols(host, frame):
    with Bare(host.url) as bare:
        bare.socket.send(frame)
        assert [each["type"] for each in bare.answers()] == ["server_event"]
    with greeted(host.url) as bare:
        bare.socket.send(frame if isinstance(frame, str) else b"\0" + frame)
        assert "A request was" in next_frame(bare, "Farewell")["reason"]


@pytest.mark.parametrize("user", [NOT_UTF8, b"\1"])
def test_a_malformed_greeting_is_answered(host, user):
    with Bare(host.url) as bare:
        bare.socket.send(b"\x82\xa4type\xa9workbench\xa4user" + user)
        assert "same release" in next_frame(bare, "Farewell")["reason"]


def test_an_oversized_frame_closes_the_connection(host):
    with Bare(host.url) as bare:
        with contextlib.suppress(ConnectionClosed):
            bare.socket.send(bytes(MAX_FRAME + 1))
        with pytest.raises(ConnectionClosed):
            bare.receive()


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([(1, 0, 2), (1, 1, 2)], "The hash is wrong"),
        ([(CHUNK + 1, 0, 2), (1, 1, 2)], "the limit is 262,144"),
        ([(1, 0, 3), (1, 0, 3), (1, 2, 3)], "Chunk 0 came in place of chunk 1"),
        ([(1, 0, 4), (1, 1, 3), (1, 2, 3)], "changed from 4 to 3"),
        ([(1, 0, 2**32 - 1), (1, 2**32 - 2, 2**32 - 1)], "or 256 MiB"),
        ([(CHUNK, index, 6) for index in range(6)], "no room for more uploads"),
        ([(0, 0, 0)], "from 1 to 1024 chunks"),
    ],
)
def test_a_bad_upload_gets_one_answer_after_its_last_chunk(host, chunks, reason):
    with Bare(host.url, "ada") as bare:
        for size, index, total in chunks:
            assert bare.answers() == []
            bare.chunk(bytes(size), index, total, "0" * 64)
        assert reason in refusal(bare.answers())


def test_an_abandoned_upload_is_given_up(host, tighten):
    with Bare(host.url, "ada") as leaving:
        leaving.chunk(bytes(CHUNK), 0, 2)
        assert leaving.answers() == []
    tighten(upload_pause=0.1)
    with Bare(host.url, "ada") as bare:
        bare.chunk(bytes(CHUNK), 0, 2)
        assert "given up after 0.1 s" in refusal([bare.receive()])
    with greeted(host.url) as bare:
        bare.socket.send(b"\1" + bytes(CHUNK))
        with pytest.raises(ConnectionClosed):
            next_frame(bare, "none")


def test_uploads_are_limited_by_connection_and_by_user(host):
    with Bare(host.url, "ada") as ada, Bare(host.url, "bo") as bo:
        for number in range(9):
            ada.chunk(bytes(CHUNK // 2), 0, 2, corr_id=number)
        assert "8 launches and uploads" in refusal(ada.answers())
        assert bo.launch(WAITS)["successful"]
        with remote(host.url, user="ada") as window, pytest.raises(EngineError, match="no room"):
            window.ask(commands.ReadStore("key"))


async def test_the_store_of_programs_has_a_limit(host):
    first, second = (WAITS + b"\n#" + letter * 600_000 for letter in (b"a", b"b"))
    async with connected(host.url) as client:
        await client.upload_program(first)
        with pytest.raises(Exception, match="would pass its limit of 1 MiB"):
            await client.upload_program(second)
        assert [await client.program_exists(digest(each)) for each in (first, second)] == [True, False]


def test_connections_past_the_limit_are_told_so_until_one_closes(host):
    with contextlib.ExitStack() as stack:
        last = [stack.enter_context(Bare(host.url)) for _ in range(5)][-1]
        with pytest.raises(InvalidStatus, match="503"):
            Bare(host.url)
        with remote(host.url) as window, pytest.raises(EngineError, match="Too many connections"):
            window.ask(commands.ReadStore("key"))
        last.socket.close()
        wait_until(lambda: len(host.embedded.front.connections) == 5)
        assert stack.enter_context(Bare(host.url)).answers() == []


async def test_launches_past_the_limit_are_refused_until_a_run_ends(host):
    async with connected(host.url, "many") as client, connected(host.url, "bo") as other:
        await client.upload_program(WAITS)
        launches = [client.launch_instance(digest(WAITS)) for _ in range(6)]
        results = await asyncio.gather(*launches, return_exceptions=True)
        started = [each for each in results if not isinstance(each, Exception)]
        assert (len(started), sum("Too many runs" in str(each) for each in results)) == (3, 3)
        with remote(host.url, user="many") as window, pytest.raises(EngineError, match="Too many runs"):
            window.launch(WAITS.decode())
        await waiting(other)
        await started[0].terminate()
        await story(started[0])
        await waiting(client)


def test_of_a_burst_of_commands_only_those_past_the_limit_are_refused(host):
    with greeted(host.url) as bare:
        requests = [
            {"type": "Request", "id": number, "command": {"type": "ReadStore", "key": ""}}
            for number in range(1, 21)
        ]
        wrapped = [
            Frame(Opcode.BINARY, b"\0" + msgpack.packb(each)).serialize(mask=True) for each in requests
        ]
        bare.socket.socket.sendall(b"".join(wrapped))
        errors = {reply["id"]: reply["error"] for reply in (next_frame(bare, "Reply") for _ in requests)}
        assert [errors[number] for number in range(1, 9)] == [None] * 8
        assert errors[9] == "A connection can have 8 requests under way."


async def test_the_finished_instances_that_are_kept_are_those_that_ended_last(host):
    async with connected(host.url, "forgetful") as client:
        body = "with inferlet.subscribe('end') as topic:\n await anext(topic)"
        oldest = await launch(client, body, detached=True)
        host.wait_until_event(lambda event: getattr(event, "topic", None) == "end")
        for _ in range(3):
            await until_status(client, newest := await launch(client, "pass", detached=True), "Finished")
        host.ask(commands.Publish("end", ""))
        await until_status(client, oldest, "Finished")
        assert set(await statuses(client)) == {oldest.instance_id, newest.instance_id}


async def test_a_burst_of_texts_waits_for_a_run_that_reads_them(host):
    async with connected(host.url) as client:
        instance = await launch(client, "return ' '.join([await inferlet.receive() for _ in range(600)])")
        for number in range(600):
            await instance.send(str(number))
        assert await story(instance) == [("Completed", " ".join(map(str, range(600))))]


async def test_a_run_that_leaves_too_much_unread_is_ended_with_the_reason(host, tighten):
    tighten(stall=0.2)
    async with connected(host.url) as client:
        instance = await launch(client, "await asyncio.sleep(999)")
        for _ in range(400):
            await instance.send("unread")
        assert await story(instance) == [("ServerError", "The instance has left 20 messages unread.")]


async def test_a_client_with_too_much_to_read_is_dropped_and_its_run_goes_on(host, tighten, caplog):
    body = "await inferlet.receive()\nfor _ in range(24): print('x' * 1_000_000)\nawait inferlet.receive()"
    reason = "too slowly"
    tighten(outgoing=4 << 20)
    with Bare(host.url, reason, max_queue=1) as deaf:
        name = deaf.launch(in_main(body).encode())["message"]
        deaf.send("signal_instance", instance_id=name, message="")
        wait_until(lambda: reason in caplog.text)
    tighten(outgoing=64 << 20)  # The run may still be printing, and the next client must not be dropped too.
    async with connected(host.url, reason) as client:
        again = await attach_when_free(client, name)
        await again.send("")
        assert (await story(again))[-1] == ("Completed", "")


def test_an_attached_instance_waits_for_its_client_and_loses_no_output(host):
    with Bare(host.url, "slow", max_queue=1) as slow:
        slow.launch(in_main("for _ in range(150): print('x' * 999_999)").encode())
        blocked = host.wait_until_event(lambda event: getattr(event, "on", None) == "reader")
        assert not host.has_ended(blocked.run, 1)
        size = 0
        while (answer := slow.receive())["type"] == "streaming_output":
            size += len(answer["output"]["Stdout"])
    assert (size, answer["event"]) == (150_000_000, 1)


def test_a_client_that_does_not_log_in_is_dropped():
    users.add("ada", [], False)
    embedded = Embedded(Address(port=0, auth=True), Limits(login=1))
    try:
        with Bare(url := embedded.open().result(PATIENCE)) as known:
            assert known.ask("authenticate", token=users.token("ada", 1))["successful"]
            with Bare(url) as silent, pytest.raises(ConnectionClosed):
                silent.receive()
            assert known.answers() == []
    finally:
        embedded.close("The test is over.")
