"""What a server keeps of requests for its windows, and what it lets them ask for."""

import pytest

from engine.protocol import commands, events
from engine.protocol.debugging import Breakpoints, LineBreakpoint
from engine.protocol.errors import EngineError
from engine.protocol.values import HttpRequest, Program
from tests.support import in_main
from tests.workbench.server.support import Hosted, remote
from workbench.server.backlog import Backlog


def test_a_body_leaves_the_server_with_the_backlog_once_its_run_has_ended():
    backlog, request = Backlog(10_000), HttpRequest("id", "/v1/messages", "claude", "private " * 5000)
    backlog.add(events.RunStarted("a.py", "", [], 0, request=request, seq=1, run=1))
    backlog.add(events.RunEnded("finished", seq=2, run=1))
    backlog.trim()
    kept = b"".join(
        bytes(each.data) for each in (*backlog.entries.items, *backlog.ended[0].landmarks.values())
    )
    assert b"/v1/messages" in kept
    assert b"private" not in kept


def test_a_guest_cannot_debug_requests_and_a_request_that_a_window_has_paused_goes_on_when_it_leaves():
    with Hosted() as host:
        host.embedded._handoff.post(
            host.embedded._gateway.onlookers.leave, 0
        )  # `serve` has no window of its own.
        with remote(host.url, user="eve") as guest, pytest.raises(EngineError, match="Without a login"):
            guest.ask(commands.DebugRequests(Breakpoints()))
        with remote(host.url) as window:
            huge = Breakpoints([LineBreakpoint(1, "x" * (2 << 20))])
            with pytest.raises(EngineError, match="can have 1 MiB"):
                window.ask(commands.DebugRequests(huge))
            program = Program("a.py", in_main("return await inferlet.receive()").encode())
            run = host.ask(commands.Launch(program, request=HttpRequest("id", "/v1/messages", "claude")))
            window.wait_for(events.RunWaiting, run)
            window.ask(commands.Pause(run))
            window.wait_for(events.RunPaused, run)
            host.ask(commands.SendMessage(run, "on"))
        assert host.wait_for(events.RunEnded, run).value == "on"
