"""Hang-ups, overload, failing programs and a dying engine, and the programs of `--program`."""

import contextlib
import gc
import http.client
import json
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest
from msgspec.structs import replace

from engine.protocol import commands, events
from engine.protocol.values import ModelOptions
from tests import scripted_model
from tests.support import PATIENCE, in_main, wait_until
from tests.workbench.server.support import Hosted, Server
from workbench.client.environment import RunEnvironment, answer_calls
from workbench.server import log
from workbench.server.endpoint.jobs import Jobs
from workbench.server.endpoint.responder import Responder
from workbench.server.limits import Limits

HELLO = [{"role": "user", "content": "Hello"}]
WAITS = "await asyncio.sleep(1000)"
BEGINS = f"request.send('content', 'So'); {WAITS}"
REQUESTS = weakref.WeakSet()  # The server still has these in memory.
LIMITS = Limits(outgoing=128 << 20, runs=6, silence=0.1)
either = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def write(path, body):
    path.write_text(in_main("request = await inferlet.chat_request()\n" + textwrap.dedent(body)))


def client_of(server, **options):
    url = f"http://127.0.0.1:{server.port}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", timeout=PATIENCE, **{"max_retries": 0} | options)


def ask(client, model="any", stream=False, **options):
    response = client.chat.completions.create(model=model, messages=HELLO, stream=stream, **options)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in response)
    return response.choices[0].message.content


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("programs") / "own.py", "pass")
    return path


@pytest.fixture(scope="module")
def shared_host(shared_home, scripted, own):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIE_WORKBENCH_HOME", str(shared_home))
        with Hosted(scripted, LIMITS, programs={"own": own}, kv_tokens=1024, threads=1) as host:
            yield host


@pytest.fixture
def host(shared_host, monkeypatch):
    """No test may leave a run, a page or a request behind."""
    start = Jobs.start
    monkeypatch.setattr(Jobs, "start", lambda jobs, router: REQUESTS.add(jobs) or start(jobs, router))
    shared_host.take_events()
    yield shared_host
    wait_until(lambda: not shared_host.ask(commands.ReadStatus()).runs)
    shared_host.ask(commands.ForgetPrefixes())
    assert {pools["pages"][0] for pools in shared_host.ask(commands.ReadStatus()).pools.values()} == {0}
    wait_until(lambda: not REQUESTS or gc.collect() < 0)


@pytest.fixture
def client(host):
    with client_of(host) as client:
        yield client


@contextlib.contextmanager
def sent(server, **body):
    """Sends a request, and hangs up at the end."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO, **body}))
        yield connection


def seen(host, kind, count=1):
    return wait_until(lambda: len(found := [it for it in host.events if type(it) is kind]) >= count and found)


def test_any_name_means_the_only_model_and_the_run_knows_its_request(host, client):
    completion = client.chat.completions.create(model="gpt-4o", messages=HELLO, n=2, seed=5)
    assert (completion.model, completion.choices[1].message.content) == ("scripted", "XYZ")
    first, second = seen(host, events.RunStarted, 2)
    assert (first.seed, first.program, json.loads(first.request.body)["messages"]) == (
        5,
        "assistant.py",
        HELLO,
    )
    assert (second.request.id, second.request.index, second.request.count) == (completion.id, 1, 2)
    assert (second.request.route, second.request.client) == ("/v1/chat/completions", client.user_agent)


def test_a_program_is_a_model_and_is_read_again_with_its_modules(client, own):
    assert [model.id for model in client.models.list()] == ["scripted", "own"]
    for version in ("one", "second"):
        own.with_name("words.py").write_text(f"WORD = {version!r}")
        write(own, f"import words\nrequest.send('content', words.WORD + ' {version}')\nreturn {{}}")
        assert ask(client, "own") == ask(client, "own", stream=True) == f"{version} {version}"


def test_no_other_run_can_read_the_modules_beside_a_program(host, own, monkeypatch):
    for name in ("words", "secret"):
        own.with_name(f"{name}.py").write_text("")
    write(own, f"import words; {BEGINS}")
    with sent(host, model="own"):
        (wanted,) = seen(host, events.ModuleWanted)
        seen(host, events.MessageSent)
        monkeypatch.setattr(RunEnvironment, "answer", (asked := []).append)
        answer_calls([replace(wanted, name="secret")], print)  # A window does this for all its engine's runs.
    assert asked == []


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_program_runs_on_any_model_and_a_chat_gets_the_recommended_samplers(host, client, own, tmp_path):
    recommended = {"general.sampling.temp": 0.5, "general.sampling.top_p": 0.75}
    scripted_model.write(path := tmp_path / "other.gguf", scripted_model.TEMPLATES["tags"], recommended)
    host.ask(commands.LoadModel(str(path), ModelOptions(256, threads=1)))
    try:
        names = ["scripted", "other", "own", "own@scripted", "own@other"]
        assert [model.id for model in client.models.list()] == names
        settings = "[request.settings.get(name) for name in ('temperature', 'top_p')]"
        write(own, f"request.send('content', f\"{{request.model.name}} {{{settings}}}\")\nreturn {{}}")
        assert ask(client, "own") == "scripted [None, None]"
        assert ask(client, "own@other", temperature=0) == "other [0.0, 0.75]"
        assert (
            client.completions.create(model="own@other", prompt="X").choices[0].text == "other [None, None]"
        )
    finally:
        host.ask(commands.UnloadModel("other"))


def test_a_request_whose_model_is_unloaded_as_it_begins_may_be_retried(host, client, own, scripted):
    host.ask(commands.LoadModel(str(scripted), ModelOptions(256, threads=1), "leaving"))
    waits = "inferlet.store['began'] = 'yes'\nwhile len(inferlet.models()) > 1: await asyncio.sleep(0.02)\n"
    own.write_text(in_main(waits + "await inferlet.chat_request()"))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, client, "own@leaving")
        seen(host, events.StoreChanged)
        host.ask(commands.UnloadModel("leaving"))
        with pytest.raises(
            openai.APIStatusError, match="leaving was unloaded as the request began"
        ) as caught:
            answer.result()
    assert (caught.value.status_code, caught.value.code) == (503, "engine_unavailable")


@either
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / 0", "ZeroDivisionError"),
        (f"inferlet.send('plain'); {WAITS}", "which a chat program may not"),
        ("request.send('content', 'So'); await asyncio.sleep(0.05); 1 / 0", "ZeroDivisionError"),
        (None, "'own.py' has failed: the server cannot read it"),
    ],
)
def test_a_failing_program_gives_an_error_that_is_not_retried(host, own, body, words, stream):
    write(own, body) if body else own.unlink(missing_ok=True)
    with client_of(host, max_retries=2) as client, pytest.raises(openai.APIError, match=words) as caught:
        ask(client, "own", stream)
    assert caught.value.code == "program_failed"
    assert sum(type(each) is events.RunStarted for each in host.events) == bool(body)


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize(
    ("body", "helper", "place"),
    [
        ("import helper", "\ndef pick(d)\n", "helper.py, line 2"),
        (
            "import helper; helper.pick(request)",
            "import json\ndef pick(r):\n    json.loads(r.prompt)",
            "helper.py, line 3",
        ),
        ("import helper; helper.call(lambda: int(request.prompt))", "def call(f): f()", "own.py, line {}"),
        ("def pick(d)", "", "own.py, line {}"),
        ("compile('(', request.prompt, 'exec')", "", "own.py, line {}"),
    ],
)
def test_a_failure_names_its_place_and_the_log_gets_nothing_else(client, own, caplog, body, helper, place):
    own.with_name("helper.py").write_text(helper)
    write(own, body)
    culprit = f"'own' ({place.format(own.read_text().partition(body)[0].count(chr(10)) + 1)})"
    with caplog.at_level("INFO", log.name), pytest.raises(openai.InternalServerError) as caught:
        client.completions.create(model="Own", prompt="private")
    assert caught.value.body["message"].startswith(f"The chat program {culprit} has failed: ")
    assert caplog.messages == [f"Failed POST '/v1/completions': 500, program_failed, {culprit}."]


def test_the_advice_in_an_error_is_for_a_client_and_not_for_the_sdk(host, client, own, tmp_path):
    own.write_text("async def main(prompt: str): ...")
    with pytest.raises(openai.InternalServerError, match="needs an argument, and a chat program gets none"):
        ask(client, "own")
    scripted_model.write(path := tmp_path / "base.gguf")
    host.ask(commands.LoadModel(str(path), ModelOptions(256, threads=1)))
    try:
        with pytest.raises(
            openai.BadRequestError, match="no chat template; send a `prompt` to /v1/completions"
        ):
            ask(client, "base")
    finally:
        host.ask(commands.UnloadModel("base"))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_complete_answer_at_its_limit_takes_no_further_pass(host, client):
    completion = client.completions.create(
        model="any", prompt="X", max_tokens=2, extra_body={"guided_regex": "YZ"}
    )
    assert completion.choices[0].finish_reason == "stop"
    seen(host, events.RunEnded)
    assert len(seen(host, events.PassSubmitted)) == 2


@either
def test_a_run_that_is_stopped_says_so(host, own, stream):
    write(own, BEGINS)
    with client_of(host, max_retries=2) as client, ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, client, "own", stream)
        host.ask(commands.Stop(seen(host, events.MessageSent)[0].run))
        assert "stopped in the workbench" in answer.exception(PATIENCE).message


@either
def test_a_hang_up_stops_every_run_of_its_request(host, own, stream):
    write(own, f"ctx = request.context(); await ctx.generate(2); {BEGINS}")
    with sent(host, model="own", stream=stream, n=100):
        wait_until(lambda: sum("So" in each.text for each in seen(host, events.MessageSent)) == 3)
    assert [(each.status, each.hung_up) for each in seen(host, events.RunEnded, 3)] == [("stopped", True)] * 3


@either
@pytest.mark.parametrize(("length", "batches"), [(600, 1), (1, 3)], ids=["prefill", "decode"])
def test_a_hang_up_stops_a_run_between_two_batches(host, stream, length, batches):
    host.ask(commands.PauseEngine())
    try:
        with sent(host, stream=stream, messages=[{"role": "user", "content": "?" * length}]):
            seen(host, events.RunStarted)
            for count in range(1, batches + 1):
                host.ask(commands.StepEngine())
                seen(host, events.BatchRan, count)
        assert seen(host, events.RunEnded)[0].status == "stopped"
        ((_, computed),) = seen(host, events.BatchRan)[-1].passes
        assert computed < 600 if length == 600 else computed == 1
    finally:
        host.ask(commands.PauseEngine(False))


def test_a_hang_up_during_the_launch_stops_the_run_as_it_starts(host):
    engine = psutil.Process(host.client.pid)
    engine.suspend()
    try:
        with sent(host):
            (jobs,) = wait_until(lambda: list(REQUESTS))
        wait_until(lambda: jobs._over)
        jobs = None
    finally:
        engine.resume()
    assert seen(host, events.RunEnded)[0].hung_up


def test_a_silent_stream_gets_comments(host, own):
    write(own, WAITS)
    with sent(host, model="own", stream=True) as connection, connection.getresponse() as response:
        assert (response.status, response.read(22)) == (200, b": waiting\n\n" * 2)


@pytest.mark.parametrize("whole_engine", [False, True])
def test_a_paused_request_keeps_its_connection_alive_and_then_gets_its_answer(host, own, whole_engine):
    waiting = f"while 'go {whole_engine}' not in inferlet.store: await asyncio.sleep(0.01)"
    write(own, f"request.send('content', 'So')\n{waiting}\nreturn {{}}")
    with sent(host, model="own") as connection:
        run = seen(host, events.MessageSent)[0].run
        host.ask(commands.PauseEngine() if whole_engine else commands.Pause(run))
        response = connection.getresponse()
        assert response.read(2) == b"\n\n"
        host.ask(commands.WriteStore(f"go {whole_engine}", "yes"))
        host.ask(commands.PauseEngine(False) if whole_engine else commands.Resume(run))
        assert json.loads(response.read())["choices"][0]["message"]["content"] == "So"


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("package", [openai, anthropic])
def test_an_error_after_the_line_breaks_makes_the_client_raise_and_starts_no_second_run(
    host, own, monkeypatch, package, retries
):
    write(own, BEGINS)
    written, send = threading.Event(), Responder._write
    monkeypatch.setattr(Responder, "_write", lambda *arguments: written.set() or send(*arguments))
    options = {"api_key": "unused", "max_retries": retries, "timeout": PATIENCE}
    root = f"http://127.0.0.1:{host.port}"
    client = (
        openai.OpenAI(base_url=f"{root}/v1", **options)
        if package is openai
        else anthropic.Anthropic(base_url=root, **options)
    )
    create = client.chat.completions.create if package is openai else client.messages.create
    with client, ThreadPoolExecutor(1) as threads:
        response = threads.submit(create, model="own", messages=HELLO, max_tokens=5)
        run = seen(host, events.MessageSent)[0].run
        host.ask(commands.Pause(run))
        assert written.wait(PATIENCE)
        host.ask(commands.Stop(run))
        error = response.exception(PATIENCE)
    assert type(error) is (package.InternalServerError if retries else package.APIConnectionError)
    assert not retries or "stopped" in error.message


def test_a_slow_reader_holds_its_run(host, own):
    write(
        own,
        "for _ in range(600):\n    request.send('content', 'x' * 100_000); await asyncio.sleep(0.001)\nreturn {}",
    )
    with sent(host, model="own", stream=True) as connection:
        assert seen(host, events.RunBlocked)[0].on == "reader"
        assert host.ask(commands.ReadStatus()).runs
        assert connection.getresponse().read().count(b"x" * 100_000) == 600


def test_an_answer_past_its_users_share_of_the_memory_is_stopped(client, own):
    write(own, "while True:\n    request.send('content', 'x' * 1_000_000); await asyncio.sleep(0)")
    with pytest.raises(openai.InternalServerError, match="no room for more answers"):
        ask(client, "own")


def test_a_user_past_their_share_gets_a_429_but_many_choices_take_turns(host, client, own):
    write(own, BEGINS)
    with sent(host, model="own", n=2):
        seen(host, events.MessageSent, 2)
        assert len(client.chat.completions.create(model="any", messages=HELLO, n=5).choices) == 5
        with sent(host, model="own"):
            seen(host, events.RunStarted, 8)
            with pytest.raises(openai.RateLimitError, match="Too many runs") as caught:
                ask(client, stream=True)
    assert caught.value.response.headers["retry-after"] == "1"


def test_a_full_server_gets_a_503(host, client):
    others = [host.launch(in_main(WAITS)) for _ in range(LIMITS.runs)]
    with pytest.raises(openai.InternalServerError, match="Too many runs") as caught:
        ask(client)
    assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "1")
    for run in others:
        host.ask(commands.Stop(run))


def test_a_run_that_lacks_pages_gets_a_503(host, client):
    assert not host.do("inferlet.export('all', inferlet.Page.allocate(63))").failure
    try:
        with pytest.raises(openai.InternalServerError) as caught:
            ask(client)
    finally:
        host.ask(commands.ReleaseExport("scripted", "pages", "all"))
    assert (caught.value.status_code, caught.value.code) == (503, "out_of_pages")


def test_a_request_waits_only_so_long_for_an_engine():
    with Hosted(limits=Limits(restart=0.2)) as host, client_of(host) as client:
        with pytest.raises(openai.InternalServerError, match="no model loaded"):
            ask(client)
        host.embedded.lose_engine("It has gone.")
        for attempt in (
            lambda: ask(client),
            lambda: client.get(f"http://127.0.0.1:{host.port}/health", cast_to=object),
        ):
            with pytest.raises(openai.InternalServerError) as caught:
                attempt()
            assert (caught.value.status_code, caught.value.code) == (503, "engine_unavailable")


def test_open_requests_fail_with_the_engine_and_the_next_one_works(scripted, tmp_path):
    write(own := tmp_path / "own.py", BEGINS)
    with (
        Server("--model", scripted, "--threads", 1, "--program", f"own={own}") as server,
        client_of(server) as client,
    ):
        with sent(server, model="own") as whole:
            stream = client.chat.completions.create(model="own", messages=HELLO, stream=True)
            assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "So"]
            server.engine.kill()
            assert ask(client) == "XYZ"
            assert whole.getresponse().status == 503
        with pytest.raises(openai.APIError, match="engine") as caught:
            next(stream)
        assert caught.value.code == "engine_unavailable"
