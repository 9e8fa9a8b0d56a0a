"""The Branches panel shows a run's forks, rewinds, rejected drafts and explorations as a tree."""

from functools import partial

from PySide6.QtGui import QResizeEvent

from workbench.figures.data import Figure
from workbench.state.analysis.fork_tree import Tree
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, label, percent
from workbench.state.tokens.branches import Token
from workbench.state.tokens.rivals import Rival, recorded
from workbench.ui.hub import Alert, Hub
from workbench.ui.panels.branches.view import TreeView
from workbench.ui.panels.panel import Panel
from workbench.ui.services.inspector import MOST_EXPLORED, Inspector, Reach
from workbench.ui.style.theme import GAP
from workbench.ui.text.extents import fenced
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    button,
    column,
    no_mnemonic,
    plain_label,
    plain_tooltip,
    row,
    single_shot,
    spinner,
    strip,
)

_LIVE_MS = 300
_RIVALS, _LONGEST_LABEL = 5, 12


class BranchesPanel(Panel):
    title = "Branches"

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        super().__init__(hub)
        self._inspector = inspector
        self.view = TreeView(hub)
        self._grown: tuple[RunState, list[int]] | None = None
        self._rivals: list[Rival] = []
        self._awaited: RunState | None = None  # an exploration to bring into view
        self._rest = single_shot(self, _LIVE_MS, hub.touch)
        self._lead = ElidedLabel("muted")
        self.rival_buttons = [button("", "", partial(self._explore_rival, index)) for index in range(_RIVALS)]
        self.depth_box = spinner("Depth: how many tokens to go on for", 1, 64, 4)
        self.width_box = spinner("Width: the most rivals to try at each token", 1, 32, 3)
        self.mass_box = spinner("Mass: no more rivals once those before hold this much", 0.05, 1, 0.8, 0.05)
        self.expand_button = button(
            "Expand", f"Grow up to {MOST_EXPLORED} tokens in the place of the selected one", self.expand
        )
        reach = row()
        for name, box in (("Depth", self.depth_box), ("Width", self.width_box), ("Mass", self.mass_box)):
            reach.addWidget(plain_label(name, "muted"))
            reach.addWidget(box)
        reach.addWidget(self.expand_button)
        reach.addWidget(key := ElidedLabel("muted"), 1)
        key.setText("  Numbers are cumulative log-probabilities")
        self._instead = plain_label("Explore instead", "muted")
        rivals = row(self._instead, *self.rival_buttons, self._lead, spacing=1)
        rivals.setStretch(rivals.count() - 1, 1)
        self._lead.setMinimumHeight(self.expand_button.sizeHint().height())
        self.tools.append(self.view.colouring)
        for icon, name, factor in (
            ("magnify-minus-outline", "Zoom out (−)", 0.8),
            ("magnify-plus-outline", "Zoom in (+)", 1.25),
        ):
            self.tools.append(IconButton(hub.theme, icon, name, partial(self.view.zoom_by, factor)))
        self.set_content(column(self.view, strip(column(rivals, reach, spacing=1))))
        self.setFocusProxy(self.view)
        hub.explored.connect(self._await)

    def expand(self) -> None:
        if token := self.hub.selection.token:
            reach = Reach(int(self.depth_box.value()), int(self.width_box.value()), self.mass_box.value())
            self._inspector.explore(token, reach)

    def figure(self) -> Figure | None:
        run = self.hub.selection.run
        return [self.view.diagram(run.explored)] if run else None

    def refresh(self) -> None:
        run, token = self.hub.selection
        root = run and run.explored
        grafts = (each for each in self.hub.runs if each.tree.graft and each.explored is root)
        runs = [root, *grafts] if root else []
        if root and (grown := (root, [each.tree.edition for each in runs])) != self._grown:
            other = not self._grown or self._grown[0] is not root
            if other or not self._rest.isActive() or (token and not self.view.tree.node_of(token.original)):
                self._grown = grown
                self._rest.start()
                self.view.show_tree(Tree(runs), other)
        self._watch_exploration()
        if not (root and self.view.tree.roots):
            self.show_empty(
                "A run's forks, beams and rejected drafts form a tree here, and you can grow it further."
            )
            return
        ends = sum(node.leaves for node in self.view.tree.roots)
        exploring = " · exploring…" * any(each.live for each in runs[1:])
        self.show_content(f"#{root.number} {root.program} · {counted(ends, 'end')}{exploring}")
        self.view.colouring.follow(root)
        self.view.follow_selection()
        self._show_rivals(token)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._show_rivals(self.hub.selection.token)

    def _await(self, run: RunState) -> None:
        self._awaited = run
        self.wanted.emit()

    def _watch_exploration(self) -> None:
        if not (run := self._awaited):
            return
        if run.failure:
            self.hub.noticed.emit(Alert("explore", f"The exploration failed: {run.failure.message}", True))
        elif run.tree.graft and (node := self.view.tree.node_of(run.tree.graft.stock)):
            if grown := [child for child in node.children if child.first.branch.run is run]:
                self.view.reveal(grown[0].first, below=True)
            elif run.live or self._rest.isActive():
                return
        self._awaited = None

    def _show_rivals(self, token: Token | None) -> None:
        self._rivals = [rival for rival in recorded(token) if rival.id != token.id][:_RIVALS] if token else []
        self._instead.setVisible(bool(self._rivals))
        self._lead.setText(
            "" if token else "Select a token to explore what else could have come in its place."
        )
        self.expand_button.setEnabled(bool(token and token.previous))
        for each, rival in zip(self.rival_buttons, self._rivals, strict=False):
            name = label(rival.piece)
            short = name[:_LONGEST_LABEL] + "…" * (len(name) > _LONGEST_LABEL)
            each.setText(no_mnemonic(f"{fenced(short)} {percent(rival.probability)}"))
            each.setToolTip(plain_tooltip(f"Go on from {name} with the likeliest tokens"))
        room = self.width() - self._instead.sizeHint().width() - 6 * GAP
        for index, each in enumerate(self.rival_buttons):  # a squeezed button would cut its percentage
            room -= each.sizeHint().width() + GAP
            each.setVisible(index < len(self._rivals) and room > 0)

    def _explore_rival(self, index: int) -> None:
        if token := self.hub.selection.token:
            self._inspector.explore(token, Reach(), self._rivals[index].id)
