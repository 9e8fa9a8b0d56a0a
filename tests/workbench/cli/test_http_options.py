"""`--program` and `--allow-origin`, for `serve` and for a window that listens."""

import json
import os
import re
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support import COMMAND, PATIENCE, in_main, wait_until
from tests.workbench.server.support import Server
from workbench import http_options
from workbench.cli.main import main
from workbench.remote import secret_files

ENDLESS = "request = await inferlet.chat_request(); request.send('content', 'So'); await asyncio.sleep(999)"


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("http://localhost:3000/", "http://localhost:3000"),
        ("HTTPS://Chat.Example:443", "https://chat.example"),
        ("http://[::1]:443", "http://[::1]:443"),
        ("app://obsidian.md", "app://obsidian.md"),
    ],
)
def test_an_origin_is_spelled_as_browsers_send_it(typed, sent):
    assert http_options.origin(typed) == sent


@pytest.mark.parametrize("command", ["serve", "--listen=0"])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--program mine.py", "must be NAME=FILE"),
        ("--program =mine.py", "must be NAME=FILE"),
        ("--program a=absent.py", "neither a file nor an example"),
        ("--program a=.", "is a folder"),
        ("--program a=empty.py", "it is empty"),
        ("--program a=mine.wasm", "it is not WebAssembly"),
        ("--program a=mine.py --program a=assistant", "has the name 'a'"),
        ("--program a=mine.py --model a=absent.gguf", "has the name 'a'"),
        ("--allow-origin *", "no path or wildcard"),
        ("--allow-origin localhost:3000", "such as http://localhost:3000"),
        ("--allow-origin http://localhost/chat", "no path or wildcard"),
        ("--allow-origin http://localhost:99999", "must be a page's origin"),
    ],
)
def test_a_bad_value_is_refused_before_anything_starts(
    tmp_path, monkeypatch, capsys, command, options, reason
):
    for name, text in (("mine.py", in_main(ENDLESS)), ("empty.py", "\n"), ("mine.wasm", "text")):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pie-workbench", command, *options.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--program=a=assistant", "--allow-origin=http://localhost:3000"])
def test_a_window_takes_them_only_if_it_listens(monkeypatch, capsys, option):
    monkeypatch.setattr(sys, "argv", ["pie-workbench", option])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert f"{option.partition('=')[0]} needs --listen" in capsys.readouterr().err


def test_serve_tells_its_base_urls_lists_the_programs_and_ends_open_requests_on_sigterm(home, tiny):
    (program := home / "endless.py").write_text(in_main(ENDLESS))
    page, fetch = "http://localhost:3000", build_opener(ProxyHandler({})).open
    options = f"--program=mine={program}", "--program=plain=assistant", f"--allow-origin={page}/"
    with Server("--model", tiny, "--kv-tokens", 256, "--threads", 1, *options) as server:
        root = f"http://127.0.0.1:{server.port}"
        assert server.process.stdout.readline() == f"Base URL for OpenAI clients: {root}/v1\n"
        assert server.process.stdout.readline() == f"Base URL for Anthropic clients: {root}\n"
        with fetch(Request(f"{root}/v1/models", headers={"Origin": page}), timeout=PATIENCE) as response:
            assert [each["id"] for each in json.load(response)["data"]] == ["tiny", "mine", "plain"]
        body = {"model": "mine", "messages": [{"role": "user", "content": "My own words"}], "stream": True}
        with fetch(f"{root}/v1/chat/completions", json.dumps(body).encode(), PATIENCE) as stream:
            server.process.terminate()
            assert b"The server is shutting down." in stream.read()
        assert server.process.wait(PATIENCE) == 0
        assert "My own words" not in server.log


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("type Newer = int\nasync def main(:\n    pass", "mine.py, line 2: SyntaxError"),
        ("async def main(topic: str): ...", "mine.py: a chat program gets no arguments, but .*--topic"),
    ],
    ids=["syntax", "arguments"],
)
def test_serve_refuses_a_program_that_cannot_start_before_it_loads_a_model(home, source, reason):
    (program := home / "mine.py").write_text(source)
    command = [*COMMAND, "serve", "--port=0", f"--model={home / 'absent.gguf'}", f"--program=mine={program}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode != 0
    assert re.search(f"Cannot use the program mine: .*{reason}", result.stderr), result.stderr


@pytest.mark.slow
def test_a_window_that_listens_lists_the_programs_for_the_listed_page(home, tiny):
    page = "http://localhost:3000"
    options = ["--listen=0", "--program=plain=assistant", f"--allow-origin={page}", "--kv-tokens=256"]
    environment = {**os.environ, "QT_QPA_PLATFORM": "offscreen"}
    with subprocess.Popen([*COMMAND, "--model", tiny, *options], env=environment) as window:
        try:
            (secret,) = wait_until(lambda: list(secret_files.folder().glob("*.secret")))
            request = Request(f"http://{secret.stem.replace('-', ':')}/v1/models", headers={"Origin": page})
            with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as response:
                assert [each["id"] for each in json.load(response)["data"]] == ["tiny", "plain"]
        finally:
            window.terminate()
