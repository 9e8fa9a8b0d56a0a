"""The Compare panel shows two runs side by side, or one text under two models."""

from workbench.figures.data import Figure
from workbench.ui.hub import Hub
from workbench.ui.panels.compare.models import TwoModels
from workbench.ui.panels.compare.runs import TwoRuns
from workbench.ui.panels.controls import stacked
from workbench.ui.panels.panel import Panel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.inspector import Inspector
from workbench.ui.widgets.basic import choices, column


class ComparePanel(Panel):
    title = "Compare"

    def __init__(self, hub: Hub, link: EngineLink, inspector: Inspector) -> None:
        super().__init__(hub)
        self.runs, self.models = TwoRuns(hub), TwoModels(hub, link, inspector)
        self.mode = choices("What to compare", ("Two runs", "Two models"), self.refresh)
        self._pages = stacked(self.runs, self.models)
        self.tools.append(self.mode)
        self.set_content(column(self._pages))

    def figure(self) -> Figure | None:
        return (self.runs, self.models)[self.mode.currentIndex()].figure()

    def refresh(self) -> None:
        if not self.hub.tip:
            self.show_empty(
                "Select a run with tokens, to compare it with another run or under another model."
            )
            return
        page = (self.runs, self.models)[self.mode.currentIndex()]
        self._pages.setCurrentWidget(page)
        self.setFocusProxy(self.runs.left.view if page is self.runs else self.models.source)
        self.show_content(page.refresh())
