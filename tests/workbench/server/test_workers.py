"""A model spread over two RPC workers, and what happens when one is lost."""

import contextlib
import signal
import subprocess

import numpy as np
import psutil
import pytest

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from tests.engine.api.pie.support import softmax
from tests.mock_device import listens, spare_port
from tests.reference import Reference
from tests.support import COMMAND, Engine, cli, in_main, wait_until
from tests.workbench.server.support import Server, remote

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


@pytest.mark.parametrize(
    ("fate", "busy", "reason"),
    [(signal.SIGKILL, True, "was lost"), (signal.SIGSTOP, False, "has not answered for 3 s")],
    ids=["killed in a batch", "frozen while idle"],
)
@pytest.mark.slow
def test_a_lost_worker_fails_the_runs_with_its_address_and_may_come_back(tiny, ports, fate, busy, reason):
    body = "ctx = inferlet.Context(); ctx.fill('One')\nwhile True:\n    await ctx.fork().generate(max_tokens=9)\n"
    with worker(ports[0]), contextlib.ExitStack() as second:
        victim = second.enter_context(worker(ports[1]))
        with Server(*spread(tiny, ports, "--rpc-timeout", 3)) as server:
            with remote(server.url) as client:
                run = client.launch(in_main(body + ("" if busy else "    await inferlet.receive()")))
                client.wait_for(events.TokenChosen if busy else events.RunWaiting, run)
                victim.send_signal(fate)
                assert wait_until(lambda: client.death) == f"The RPC worker at 127.0.0.1:{ports[1]} {reason}."
            second.close()
            wait_until(lambda: "cannot be reached" in server.log)
            with remote(server.url) as client, pytest.raises(EngineError, match=f"127.0.0.1:{ports[1]}"):
                client.launch(in_main("pass"))
            with worker(ports[1]):
                wait_until(lambda: "The engine is back" in server.log)
                with remote(server.url) as client:
                    assert len(client.do(FORKS_AND_MASKS).value) == 2
                    client.ask(commands.UnloadModel("tiny"))


def test_a_server_does_not_start_without_its_workers(tiny, ports):
    done = cli("serve", "--port", 0, *spread(tiny, ports))
    assert (done.returncode, done.stdout) == (2, "")
    assert f"The RPC worker at 127.0.0.1:{ports[0]} cannot be reached" in done.stderr
    assert "must be different HOST:PORT" in cli("serve", "--rpc", "50052").stderr
