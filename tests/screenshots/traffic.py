"""Many runs at once: the Traffic layout, a sweep's results, and a client's requests."""

from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI
from PySide6.QtCore import Qt

from tests.screenshots.stage import (
    fill_form,
    finish,
    generated,
    open_file,
    scene,
    scroll_to,
    start_example,
    token_of,
)
from tests.workbench.ui.requests.conftest import Host
from workbench.client.programs import examples
from workbench.remote.addresses import Address
from workbench.ui.panels.messages import MessagesPanel
from workbench.ui.panels.pages import PagesPanel
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.panels.timeline import TimelinePanel
from workbench.ui.widgets.figure_dialog import FigureDialog

HELP_DESK = (
    "You are the help desk of a harbour. Answer in one or two short sentences, and never guess a tide. "
    "Today is {}. Be polite to every sailor who asks."
)


def with_a_crowd(stage):
    user = stage.open("Traffic")
    start_example(user, "swarm")
    user.wait(lambda: len(user.session.runs) == 4)
    for seed in (1, 2):
        start_example(user, "best_of_n", seed)
    finish(user)
    return user


@scene(with_a_crowd)
def traffic_light(user):
    run, panel = user.session.runs[4], user.show(TimelinePanel)
    user.window.hub.select_token(token := generated(run, 2)[8])
    scroll_to(user, token, 3)
    panel.view.unfolded.add(run.number)
    user.click(panel.fit_button)


@scene(with_a_crowd)
def messages_light(user):
    open_file(user, examples()["swarm"])
    user.window.hub.select_token(generated(user.session.runs[1])[0])
    user.pick(user.show(MessagesPanel).mode, "Diagram")


@scene(with_a_crowd)
def pages_dark(user):
    """Only a live run holds pages, so the engine pauses in the middle of one."""
    user.show(PagesPanel)
    user.window.layouts.docks["Console"].close()  # The run prints only at its end.
    form = fill_form(user, "best_of_n")
    form.fields["prompt"].setPlainText("Tell a long story about a lighthouse keeper and her cat.")
    form.fields["n"].setText("8")
    form.fields["max_tokens"].setText("200")
    run = user.start_run()
    user.wait(lambda: run.tree.generated > 400)
    user.command("Debug: Pause the engine")
    user.click_token(token_of(run, " lighthouse"))


def with_a_sweep(stage):
    user = stage.open("Write")
    form = fill_form(user, "self_consistency")
    form.fields["max_tokens"].setText("40")
    for name, values in (("samples", "1, 3, 5"), ("temperature", "0.4, 1.0")):
        user.click(form.sweepers[name])
        form.fields[name].setText(values)
    user.start_run()
    finish(user)
    panel = user.show(ResultsPanel)
    user.click(panel.means)
    user.click(panel.plot_button)
    return user


@scene(with_a_sweep)
def results_dark(user):
    """The table and the plot get the room of the panels that say nothing about the sweep."""
    docks = user.window.layouts.docks
    for title in ("Tokens", "Distribution", "Inferlets"):
        docks[title].close()
    user.window.resizeDocks([docks["Launch"], docks["Results"]], [170, 330], Qt.Orientation.Vertical)
    user.editor.go_to(1)
    assert user.editor.find("await asyncio.gather")
    user.editor.go_to(user.editor.cursor_line)


@scene(with_a_sweep)
def figure_light(user):
    user.command("Export: Results as a figure…")
    dialog = user.dialog(FigureDialog)
    user.wait(lambda: not dialog.preview.image.isNull())
    return dialog


def listening(stage):
    threads = stage.stack.enter_context(ThreadPoolExecutor(1))
    return Host(stage.open("Inspect", place=Address(port=0)), threads)


@scene(listening)
def request_light(host):
    with OpenAI(base_url=host.url, api_key="none") as client:
        for day, question in (
            ("Monday", "Where can I moor for a night?"),
            ("Monday", "What is a neap tide?"),
            ("Tuesday", "Why are there two tides a day?"),
        ):
            messages = [
                {"role": "system", "content": HELP_DESK.format(day)},
                {"role": "user", "content": question},
            ]
            request = {"model": "any", "messages": messages, "max_tokens": 60, "temperature": 0}
            host.result(host.threads.submit(client.chat.completions.create, **request))
    finish(host)
    host.open(host.session.runs[-1])
