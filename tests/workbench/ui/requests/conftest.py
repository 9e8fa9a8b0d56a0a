import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests import scripted_model
from tests.support import PATIENCE
from tests.workbench.ui.debugger.conftest import Debugging
from workbench.remote.addresses import Address
from workbench.ui.panels.request import RequestPanel
from workbench.ui.panels.runs import RunsPanel

CHAT = "/v1/chat/completions"


def chat(text, **more):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **more}


def send(base_url, body, route=CHAT, **headers):
    """Returns the connection, which awaits its response."""
    connection = http.client.HTTPConnection(urlsplit(base_url).netloc, timeout=PATIENCE)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", route, data, {"User-Agent": "tester/1.2 (x)", **headers})
    return connection


def post(base_url, body, route=CHAT, **headers):
    connection = send(base_url, body, route, **headers)
    try:
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


class Host(Debugging):
    """Sits at a window that sees an endpoint, while clients on other threads call that."""

    def __init__(self, user, threads):
        super().__init__(user)
        self.threads = threads
        self.url = self.wait(lambda: self.session.models and self.window.requests.base_url)
        self.runs, self.panel = self.window.panel(RunsPanel), self.window.panel(RequestPanel)

    def command(self, name):
        self.hub.changed.emit()  # The frame that enables it may not have come yet.
        super().command(name)

    def result(self, future):
        self.wait(future.done)
        return future.result()

    def begin(self, body, route=CHAT, **headers):
        return self.threads.submit(post, self.url, body, route, **headers)

    def ask(self, body, route=CHAT, **headers):
        """Returns the response, and the run of its last answer."""
        before = set(self.session.runs)
        _, response = self.result(self.begin(body, route, **headers))
        self.wait(
            lambda: (
                set(self.session.runs) - before and not any(run.request for run in self.session.live.values())
            )
        )
        return response, self.session.runs[-1]

    def row(self, run):
        self.hub.changed.emit()
        rows = map(self.runs.tree.topLevelItem, range(self.runs.tree.topLevelItemCount()))
        return next(row for row in rows if row.text(0).startswith(f"#{run.number} "))

    def open(self, run):
        """Clicks a request under Runs, and returns what the three panes show."""
        self.click_item(self.runs.tree, self.row(run))
        self.wait(lambda: self.panel.on_screen)
        self.hub.changed.emit()
        return [pane.reader.toPlainText() for pane in self.panel.panes]

    def debug_requests(self):
        self.command("Server: Debug incoming requests")
        self.wait(lambda: self.editor.name == "assistant.py" and self.window.requests.applied.breakpoints)

    def break_at(self, code):
        line = self.click_gutter(code)
        self.wait(lambda: self.window.requests.applied.lines)
        return line


@pytest.fixture(scope="session")
def scripted_gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("scripted") / "scripted.gguf"
    scripted_model.write(path, scripted_model.TEMPLATES["tags"])
    return path


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def host(threads, open_window, scripted_gguf):
    return Host(open_window(scripted_gguf, place=Address(port=0)), threads)
