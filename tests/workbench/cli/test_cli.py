import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import COMMAND, MODEL, alive, cli, in_main, wait_until

ENGINE = ["--model", MODEL, "--kv-tokens", "512"]


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch, quantized_gguf):
    """Writes a program into a folder that also holds files named like ours."""
    monkeypatch.chdir(tmp_path)
    for name in ("engine.py", "workbench.py", "numpy.py"):
        (tmp_path / name).write_text("raise SystemExit('imported from the working folder')")

    def write(body):
        (tmp_path / "a b.PY").write_text(in_main(body), encoding="utf-8")
        return "a b.PY"

    return write


def test_an_example_runs_with_only_its_text_on_stdout():
    done = cli("run", "completion", *ENGINE, "--threads", 1, "--kv-type", "f32", "--", "--max-tokens", 1)
    assert (done.returncode, done.stdout) == (0, "Travel guide. The capital of France is Paris\n")
    assert "--seed" in done.stderr


def test_stdin_feeds_receive_and_the_value_comes_last(script):
    name = script(
        "print('hi', end='')\nfor _ in range(600): inferlet.send((await inferlet.receive()).upper())\nreturn {'é': 1}"
    )
    crlf = "\n" if sys.platform == "win32" else "\r\n"  # On Windows, the pipe adds the "\r" itself.
    done = cli("run", name, *ENGINE, stdin="".join(f"é{n}{crlf}" for n in range(600)))
    assert done.stdout.splitlines() == ["hi", *(f"É{n}" for n in range(600)), '{"é": 1}']


def test_json_is_the_event_stream_and_a_seed_repeats_it():
    def tokens(seed):
        done = cli(
            "run",
            "completion",
            *ENGINE,
            "--json",
            "--seed",
            seed,
            "--",
            "--temperature",
            1.5,
            "--max-tokens",
            6,
        )
        stream = [json.loads(line) for line in done.stdout.splitlines()]
        assert [event["seq"] for event in stream] == list(range(1, len(stream) + 1))
        assert (stream[0]["type"], stream[-1]["status"]) == ("engine_started", "finished")
        return [event["choice"]["token"] for event in stream if event["type"] == "token_chosen"]

    assert tokens(7) == tokens(7) != tokens(8)


def test_several_models_go_by_their_aliases(script):
    name = script(
        "return inferlet.Context().model.name, inferlet.Context(inferlet.model('draft')).model.name"
    )
    assert json.loads(cli("run", name, *ENGINE, "--model", f"draft={MODEL}").stdout) == [
        "SmolLM2-135M-Instruct",
        "draft",
    ]


def test_help_lists_an_inferlets_flags():
    assert "--max-tokens INT  (default: 48)" in cli("run", "completion", "--", "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["nothing.py"], 2, "nothing.py is neither a file nor an example"),
        (["completion", "--model", "absent.gguf"], 2, "Model not found: absent.gguf"),
        (["completion", "--model", "engine.py"], 2, "is not a GGUF file"),
        (["completion", "--kv-tokens", "0"], 2, "--kv-tokens: must be a whole number"),
        (["completion", "--prompt", "x"], 2, "go after --"),
        (["completion", *ENGINE, "--", "--max-tokens", "x"], 2, "--max-tokens must be a whole number"),
        (["completion", *ENGINE, "--kv-tokens", "16"], 1, "the KV pool is exhausted"),
        (["engine.py", *ENGINE], 1, "needs a function `async def main"),
    ],
)
def test_bad_input_gets_one_message_and_its_exit_status(arguments, status, message):
    done = cli("run", *arguments)
    assert (done.returncode, done.stderr.count(message)) == (status, 1)
    assert "site-packages" not in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", None)])
def test_a_signal_leaves_no_process(script, number):
    name = script(
        "ctx = inferlet.Context()\nctx.fill('1, 2, 3,')\nprint('go')\nwhile True: await ctx.fork().generate(99)"
    )
    with subprocess.Popen(
        [*COMMAND, "run", name, *ENGINE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"go\n"
        (child,) = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert process.wait() == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not alive(child))


def test_a_signal_during_a_download_leaves_no_process(hub):
    hub.repositories["someone/slow"] = {"slow.gguf": bytes(30 << 20)}
    hub.finish_downloads.clear()
    with subprocess.Popen([*COMMAND, "run", "completion", "--model", "someone/slow"]) as process:
        wait_until(lambda: hub.downloads)
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
    assert len(children) >= 2
    if sys.platform == "win32":  # There the command cannot tidy up, and the engine sees its input close.
        wait_until(lambda: not any(map(alive, children)))
    assert not any(map(alive, children))


def test_a_dead_engine_is_reported(script):
    command = [*COMMAND, "run", script("print('go')\nawait inferlet.receive()"), *ENGINE]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        psutil.Process(process.pid).children()[0].kill()
        assert process.wait() == 1
        cause = b"exit code 15" if sys.platform == "win32" else b"signal 9"
        assert b"The engine stopped unexpectedly (" + cause in process.stderr.read()


def test_run_and_the_engines_start_import_nothing_heavy():
    code = "import sys, workbench.cli.main, workbench.cli.run, engine.service; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "engine.service" in modules
    assert not {"torch", "llama_cpp", "PySide6"} & set(modules)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lack a display")
def test_without_a_display_the_window_says_so():
    environment = {
        k: v for k, v in os.environ.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    }
    done = cli(env=environment)
    assert done.returncode == 2
    assert "no display" in done.stderr
