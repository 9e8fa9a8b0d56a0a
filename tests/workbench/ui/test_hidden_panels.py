"""A panel that the user has looked at once must not keep old runs in memory."""

import gc
import weakref

from tests.support import in_main
from workbench.state.session import session as sessions
from workbench.ui.panels import messages
from workbench.ui.panels import panel as panels
from workbench.ui.panels.compare import ComparePanel
from workbench.ui.panels.messages import MessagesPanel
from workbench.ui.panels.metrics import MetricsPanel
from workbench.ui.panels.timeline import TimelinePanel

TALKER = in_main("""
    ctx = inferlet.Context()
    ctx.fill("The harbour")
    await ctx.generate(2, 0)
    for _ in range(30):
        inferlet.send("hello")
""")


def test_a_run_that_leaves_the_list_is_freed_though_hidden_panels_have_shown_it(
    open_window, tiny, monkeypatch
):
    monkeypatch.setattr(sessions, "KEPT_RUNS", 3)
    monkeypatch.setattr(panels, "_STALE_RUNS", 4)
    monkeypatch.setattr(
        messages, "KEPT_MESSAGES", 10
    )  # A full log holds still for a reader who has scrolled up.
    user = open_window(tiny)
    first = weakref.ref(user.run(TALKER))
    for _ in range(2):
        user.run()  # The panels of the selection now show these.
    bar = user.show(MessagesPanel).log.verticalScrollBar()
    assert bar.maximum()
    bar.setValue(0)
    for kind in (ComparePanel, MessagesPanel, MetricsPanel, TimelinePanel):
        (panel := user.show(kind)).parentWidget().hide()
        assert not panel.on_screen
    for _ in range(22):
        user.run()

    def is_freed():
        gc.collect()
        return first() is None

    user.wait(is_freed)
    assert [row.run for row in user.show(MetricsPanel).table.rows[1:]] == user.session.runs[::-1]
