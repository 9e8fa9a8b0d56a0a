"""A model spread over two RPC workers, and what happens when one is lost."""

import asyncio
import contextlib
import faulthandler
import gc
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from benchmarks.callers import post
from engine.backend import lost_workers
from engine.backend.backend import Backend
from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions
from tests.engine.api.pie.support import softmax
from tests.mock_device import listens, spare_port
from tests.reference import Reference
from tests.support import COMMAND, PATIENCE, Engine, cli, in_main, wait_until
from tests.workbench.server.support import Server, remote
from workbench.server import worker_relay

X = list(range(40, 77))
FORKS_AND_MASKS = f"""
    ctx = inferlet.Context()
    for token in {X}:
        ctx.append(token)
    await ctx.distribution()
    left, right = ctx.fork(), ctx.fork()
    left.append(7)
    right.hide(2, 20)
    right.append(9)
    found = await asyncio.gather(left.distribution(64), right.distribution(64))
    return [(each.ids, each.probs) for each in found]
    """


@contextlib.contextmanager
def worker(port):
    command = [*COMMAND, "worker", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: listens(port))
            yield process
        finally:
            process.kill()


@pytest.fixture
def ports():
    return spare_port(), spare_port()


def spread(tiny, ports, *flags):
    workers = ",".join(f"127.0.0.1:{port}" for port in ports)
    return ["--model", tiny, "--rpc", workers, "--kv-type", "f32", "--threads", 1, *flags]


def test_logits_under_forks_and_masks_equal_the_local_ones(tiny, ports):
    with worker(ports[0]) as one, worker(ports[1]) as two:
        processes = [psutil.Process(each.pid) for each in (one, two)]
        idle = [each.memory_info().rss for each in processes]
        assert {each.laddr.ip for each in processes[0].net_connections()} == {"127.0.0.1"}
        with Server(*spread(tiny, ports)) as server, remote(server.url) as client:
            ours = client.do(FORKS_AND_MASKS).value
            assert client.wait_for(
                events.ModelLoaded
            ).model.device == "worker 127.0.0.1:{}, worker 127.0.0.1:{}".format(*ports)
            # One layer's pool is 16 MB.
            assert all(each.memory_info().rss > rss + 15e6 for each, rss in zip(processes, idle, strict=True))
    with Engine(tiny, kv_type="f32", threads=1) as local:
        theirs = local.do(FORKS_AND_MASKS).value
    visible = np.tri(38, dtype=bool)
    visible[37, 2:20] = False
    reference = Reference(tiny.parent)
    expected = reference.logits([*X, 7])[-1], reference.logits([*X, 9], None, visible)[-1]
    for (ids, probs), (local_ids, local_probs), logits in zip(ours, theirs, expected, strict=True):
        assert ids == local_ids
        assert probs == pytest.approx(local_probs, rel=1e-5)
        assert probs == pytest.approx(softmax(logits)[ids], rel=1e-3)


def generating(model, then="pass"):
    return in_main(
        f"ctx = inferlet.Context(inferlet.model({model!r})); ctx.fill('One')\n"
        f"while True:\n    await ctx.fork().generate(max_tokens=9, temperature=1.0)\n    {then}"
    )


@pytest.mark.parametrize(
    ("fate", "busy", "reason"),
    [
        (signal.SIGKILL, True, "was lost"),
        (signal.SIGKILL, False, "was lost"),
        (signal.SIGSTOP, True, "has not answered for 3 s"),
        (signal.SIGSTOP, False, "has not answered for 3 s"),
    ],
    ids=["killed in a batch", "killed while idle", "frozen in a batch", "frozen while idle"],
)
@pytest.mark.slow
def test_a_lost_worker_fails_only_its_models_runs_and_may_come_back(
    tiny, ports, tmp_path, fate, busy, reason
):
    message = f"the model failed: The RPC worker at 127.0.0.1:{ports[1]} {reason}."
    with worker(ports[0]), contextlib.ExitStack() as second:
        victim = second.enter_context(worker(ports[1]))
        flags = spread(tiny, ports, "--rpc-timeout", 3, "--model", f"local={shutil.copy(tiny, tmp_path)}")
        with Server(*flags) as server, remote(server.url) as client:
            engine, before = server.engine, client.do(FORKS_AND_MASKS).value
            bystander = client.launch(generating("local", "await inferlet.receive()"))
            client.wait_for(events.RunWaiting, bystander)
            run = client.launch(generating("tiny", "pass" if busy else "await inferlet.receive()"))
            client.wait_for(events.TokenChosen if busy else events.RunWaiting, run)
            victim.send_signal(fate)
            lost = client.finish(run)
            assert lost.failure.message == message
            # The relay's zeros would make all 320 tokens equally likely.
            assert max(each.choice.distribution.entropy for each in lost.of(events.TokenChosen)) < np.log(319)

            assert not client.of_run(bystander).of(events.RunEnded)
            client.take_events()
            client.ask(commands.SendMessage(bystander, "Go on"))
            client.wait_for(events.TokenChosen, bystander)
            assert client.do(FORKS_AND_MASKS).failure.message == message  # It does not get the other model.
            assert [complete(server, name) for name in ("tiny", "local")] == [503, 200]

            second.close()
            with worker(ports[1]):
                wait_until(lambda: "The workers are back" in server.log)
                assert client.do(FORKS_AND_MASKS).value == before
                assert client.ask(commands.ReadStatus()).runs == [bystander]
                with remote(server.url) as newcomer:
                    newcomer.ask(commands.ReadStatus())
                    loads = [each for each in newcomer.events if isinstance(each, events.ModelLoaded)]
                    assert [each.model.name for each in loads] == ["tiny", "local", "tiny"]
                assert server.engine == engine
                # The engine has freed the first load, so only its two new connections to the relay remain.
                wait_until(lambda: len(engine.net_connections()) == 2)
                client.ask(commands.UnloadModel("tiny"))


def complete(server, model):
    body = {"model": model, "prompt": "One", "max_tokens": 2}
    return post(f"http://127.0.0.1:{server.port}/v1", "completions", body)[0]


@pytest.mark.slow
def test_a_server_whose_only_model_has_lost_a_worker_refuses_launches_until_it_is_back(tiny, ports):
    with contextlib.ExitStack() as first:
        first.enter_context(worker(ports[0]))
        with Server(*spread(tiny, ports[:1])) as server, remote(server.url) as client:
            first.close()
            wait_until(lambda: "cannot be reached" in server.log)
            with pytest.raises(EngineError, match=f"127.0.0.1:{ports[0]}"):
                client.launch(in_main("pass"))
            with worker(ports[0]):
                wait_until(lambda: "The workers are back" in server.log)
                assert len(client.do(FORKS_AND_MASKS).value) == 2


@pytest.mark.slow
def test_a_load_may_lose_its_worker_at_any_request_without_an_abort(tiny, ports, monkeypatch):
    """The relay shares the GIL with the load here, so this also hangs if a call keeps it while it waits."""
    pass_request, sockets = worker_relay._Link.pass_request, len(psutil.Process().net_connections())
    monkeypatch.setattr(lost_workers, "reasons", {})
    monkeypatch.setattr(worker_relay, "_LINGER_SECONDS", 0.5)

    def give_up(relay):
        lost_workers.reasons.update(dict.fromkeys(relay.addresses, relay.loss))
        relay.stand_in()

    def load(options):
        try:
            Backend(tiny, options).close()
        except EngineError as error:
            return str(error)
        finally:
            gc.collect()

    async def load_until(left):
        """Cuts the connection after so many requests. Returns whether the load got that far, and its error."""

        async def counted(link, reader):
            nonlocal left
            await pass_request(link, reader)
            if link in relay._links and (left := left - 1) == 0:
                link._remote.transport.abort()

        relay = worker_relay.Relay([f"127.0.0.1:{ports[0]}"], 60, give_up)
        monkeypatch.setattr(worker_relay._Link, "pass_request", counted)
        await relay.open()
        options = ModelOptions(256, threads=1, workers=relay.workers, relays=relay.addresses)
        error = await asyncio.to_thread(load, options)
        await asyncio.to_thread(gc.collect)
        relay.stand_in()
        return left <= 0, error

    async def load_all():
        requests, errors = 1, []
        while (outcome := await load_until(requests))[0]:
            requests += 1 + requests // 16
            errors.append(outcome[1])
        assert outcome[1] is None
        assert errors.count(f"The RPC worker at 127.0.0.1:{ports[0]} was lost.") > 20
        await asyncio.to_thread(wait_until, lambda: len(psutil.Process().net_connections()) <= sockets)

    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
    try:
        with worker(ports[0]):
            asyncio.run(load_all())
    finally:
        faulthandler.cancel_dump_traceback_later()


def test_a_server_says_where_its_model_runs(tiny, ports):
    with worker(ports[0]), Server(*spread(tiny, ports[:1], "--gpu-layers", 1)) as server:
        wait_until(lambda: "tiny runs on: " in server.log)
        assert f"tiny runs on: worker 127.0.0.1:{ports[0]}, 1 of " in server.log


def test_a_server_does_not_start_without_its_workers(tiny, ports):
    done = cli("serve", "--port", 0, *spread(tiny, ports))
    assert (done.returncode, done.stdout) == (2, "")
    assert f"The RPC worker at 127.0.0.1:{ports[0]} cannot be reached" in done.stderr
    for half in ("50052", "127.0.0.1"):
        assert "must be different HOST:PORT" in cli("serve", "--rpc", half).stderr


def test_a_worker_whose_port_is_taken_says_so_and_offers_nothing():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("worker", "--port", port := taken.getsockname()[1])
    assert (done.returncode, done.stdout) == (2, "")
    assert f"Cannot listen on 127.0.0.1, port {port}: Address already in use." in done.stderr
