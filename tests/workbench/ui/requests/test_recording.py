"""What the window and `serve` keep of requests on disk."""

import stat
import sys
import threading

from PySide6.QtCore import Qt

from engine.protocol import events
from tests.support import in_main
from tests.workbench.server.support import Hosted
from tests.workbench.ui.conftest import cells
from tests.workbench.ui.requests.conftest import Host, chat, post
from workbench.recordings import format, library, requests
from workbench.remote.addresses import Address
from workbench.server import recording
from workbench.server.recording import RequestRecording
from workbench.ui.panels.recordings import RecordingsPanel


def holders(folder, marker):
    """The files that have the marker. A recording's events are compressed, so they are read too."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_size < 50 << 20)
    return {
        path
        for path in files
        if marker.encode() in path.read_bytes()
        or (format.is_recording(path) and marker in repr(list(format.read_batches(path))))
    }


def listed(host):
    panel = host.show(RecordingsPanel)
    host.pick(panel.kind, "Requests")
    return panel


def test_the_window_records_requests_apart_from_its_own_runs_and_prunes_them_whole(host, home, monkeypatch):
    monkeypatch.setattr(requests, "KEPT_REQUESTS", 2)
    own = host.start_run(in_main("return await inferlet.receive()"))
    _, pinned = host.ask(chat("marker-pinned", n=2))
    host.hub.select(pinned)
    host.command("Run: Pin or unpin this run")
    host.wait(lambda: pinned.pinned)
    for word in ("marker-oldest", "marker-middle", "marker-newest"):
        host.ask(chat(word))
    host.hub.message_entered.emit(own, "done")
    panel = listed(host)
    wanted = [f"marker-{word} · chat · tester" for word in ("newest", "middle", "pinned")]
    host.wait(lambda: cells(panel.table, "Runs") == wanted and not own.live)
    host.window.quit()

    assert holders(home, "marker-oldest") == set()
    assert {path.parent for path in holders(home, "marker-")} == {library.requests_folder()}
    (mine,) = library.Library().listing()
    assert [run.program for run in mine.runs] == [own.program]
    assert mine.whole
    assert [len(each.runs) for each in library.Library().requests()] == [1, 1, 2]


def test_filtered_recordings_are_deleted_together_and_a_new_one_is_not_among_them(host):
    for words in ("Secret one", "harmless", "secret two"):
        host.ask(chat(words))
    panel = listed(host)
    host.wait(lambda: [each.whole for each in panel.table.rows] == [True] * 3)
    assert cells(panel.table, "By") == ["window"] * 3
    host.qtbot.keyClicks(panel.filter, "SECRET")
    assert panel.detail.text().startswith("2 of 3 recordings")
    host.press(panel.table, Qt.Key.Key_A, Qt.KeyboardModifier.ControlModifier)
    host.ask(chat("secret three"))
    host.wait(lambda: len(panel.table.rows) == 3)
    assert not panel.open_button.isEnabled()
    host.click(panel.delete_button)
    assert host.agree() == "Delete these 2 recordings for good?"
    host.wait(lambda: len(panel.table.rows) == 1)
    assert [each.request.partition(" · ")[0] for each in library.Library().requests()] == [
        "secret three",
        "harmless",
    ]


def test_serve_stores_no_prompt_unless_it_records_and_the_window_opens_what_it_records(
    open_window, serve, scripted_gguf, threads, home, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    servers = [threads.submit(serve, scripted_gguf, *flags) for flags in ((), ("--record",))]
    for word, server in zip(
        ("marker-unkept", "marker-kept"), (each.result() for each in servers), strict=True
    ):
        url = f"http://127.0.0.1:{server.port}/v1"
        assert post(url, chat(word), Authorization="Bearer marker-key")[0] == 200
        assert post(url, chat(word, temperature=word))[0] == 400
        server.process.terminate()
        server.process.wait()
        assert "marker" not in server.log
    assert str(library.served_folder()) in server.log
    assert (
        holders(tmp_path, "marker-unkept") | holders(home, "marker-unkept") | holders(home, "marker-key")
        == set()
    )
    (path,) = holders(home, "marker-kept")
    if sys.platform != "win32":
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]

    host = Host(open_window(scripted_gguf, place=Address(port=0)), threads)
    panel = listed(host)
    host.wait(lambda: panel.table.rows)
    assert cells(panel.table, "By") == ["serve"]
    host.click_row(panel.table, 0)
    host.click(panel.open_button)
    recorded = host.wait(lambda: host.selected and not host.selected.live and host.selected)
    sent, prompt, answer = host.open(recorded)
    assert '"content": "marker-kept"' in sent
    assert "user\nmarker-kept" in prompt
    assert answer.endswith("XYZ")
    host.command("Run: Run again")
    host.wait(lambda: host.selected is not recorded and not host.selected.live)
    assert host.selected.value == recorded.value


def test_a_server_answers_while_its_disk_hangs_and_keeps_to_its_budget(home, scripted_gguf, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_WAITING", 50_000)
    disk, made = threading.Event(), []
    with Hosted(scripted_gguf, kv_tokens=1024) as host:

        def attach():
            made.append(RequestRecording(budget=100_000))
            made[0].recorder.call(disk.wait)
            host.embedded._gateway.followers.append(made[0])

        host.embedded._handoff.post(attach)
        url = f"http://127.0.0.1:{host.port}/v1"
        assert [post(url, chat(f"stalled {number}"))[0] for number in range(12)] == [200] * 12
        disk.set()
        made[0].recorder.call(int).result()
        assert 0 < len(library.Library().requests()) < 12
        for number in range(6):
            post(url, chat(f"later {number}"))
            made[0].recorder.call(int).result()
    made[0].recorder.close()
    kept = library.Library().requests()
    assert kept[0].request.startswith("later 5")
    assert 50_000 < sum(each.size for each in kept) <= 100_000
    assert any(type(each) is events.RunEnded for batch in format.read_batches(kept[0].path) for each in batch)
