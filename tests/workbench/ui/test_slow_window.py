"""The window's tables have every row, however far it falls behind and whichever runs its list shows."""

import csv
import io

import psutil

from engine.protocol import commands
from tests.support import NOISY, wait_until, wait_until_idle
from tests.workbench.server.support import Cable, Hosted
from workbench.remote.addresses import Target
from workbench.server.limits import Limits
from workbench.state.session.session import KEPT_RUNS
from workbench.ui.panels.results import ResultsPanel

CHILDREN = """
import inferlet
async def item(i: int):
    inferlet.log(i=i, correct=i < 100)
async def main():
    await inferlet.map(lambda i: inferlet.launch(item, i=i), range(300), 4)
"""
IN_TWO_PARTS = """
import inferlet
async def main():
    for i in range(40):
        if i % 20 == 0:
            await inferlet.receive()
        inferlet.log(i=i, text="x" * 2000)
    await inferlet.receive()
"""


def numbers(run):
    return [row.values["i"] for row in run.results.rows]


def test_a_window_that_stands_still_gets_every_row_and_can_stop_its_runs(open_window, tiny):
    user = open_window(tiny)
    endless, run = user.start_run(NOISY.replace("300", "1_000_000")), user.start_run(NOISY)
    wait_until_idle(psutil.Process(user.window.link.pid))  # Qt's loop does not turn meanwhile.
    user.wait(lambda: not run.live)
    assert (run.status, numbers(run)) == ("finished", list(range(300)))
    assert "its results to be read" in run.activity.pauses.items
    user.command("Run: Stop all")
    user.wait(lambda: endless.status == "stopped")


def test_the_rows_of_runs_that_have_left_the_list_stay_in_the_table_and_its_export(
    open_window, tiny, tmp_path
):
    user = open_window(tiny)
    run = user.run(CHILDREN)
    assert (user.session.runs[0], len(user.session.runs)) == (run, 1 + KEPT_RUNS)
    saved = user.save("Export: Results as CSV or JSON Lines…", tmp_path / "rows.csv")
    rows = list(csv.DictReader(io.StringIO(saved.decode("utf-8-sig"))))
    assert sorted(int(row["i"]) for row in rows) == list(range(300))
    assert sum(row["correct"].lower() == "true" for row in rows) == 100


def test_rows_outlast_a_gap_and_an_onlooker_is_told_that_it_lacks_some(open_window, tiny):
    with Hosted(tiny, Limits(backlog=10_000), kv_tokens=256, threads=1) as host, Cable(host.port) as cable:
        user = open_window(place=Target(cable.url, "ada"))
        run = user.start_run(IN_TWO_PARTS)
        cable.pull()
        host.ask(commands.SendMessage(run.id, ""))
        wait_until(lambda: host.of_run(run.id).events[-1].seq > 25)
        cable.plug()
        user.wait(lambda: len(run.results.rows) == 20)

        user.command("Server: Use the built-in engine")
        host.ask(commands.SendMessage(run.id, ""))
        user.window.link.switch(Target(cable.url, "ada"))
        again = user.wait(lambda: run.successor)
        user.wait(lambda: 39 in numbers(again))
        assert (numbers(again), again.results.incomplete) == (list(range(40)), False)

        onlooker = open_window(place=Target(host.url))
        onlooker.window.hub.select(onlooker.wait(lambda: onlooker.session.runs)[0])
        panel = onlooker.show(ResultsPanel)
        onlooker.wait(lambda: "rows are missing" in panel.notes.toolTip())
