"""Shows two contexts side by side, with their common tokens aligned."""

import asyncio
import weakref

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QComboBox, QWidget

from workbench.figures.data import ColouredText, Figure, Passage
from workbench.state.analysis.alignment import Block, align
from workbench.state.analysis.colour_scales import scale_of
from workbench.state.analysis.run_captions import Caption, captions_of, model_title
from workbench.state.analysis.token_figures import bar_of, spans_of
from workbench.state.analysis.token_path import Trail
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, label, one_line
from workbench.state.tokens.branches import Token
from workbench.ui.hub import Hub
from workbench.ui.services.pending_query import Inquiry
from workbench.ui.text.legend import Colouring
from workbench.ui.text.token_painter import Look, look_of
from workbench.ui.text.view import TokenView
from workbench.ui.text.wrapping import Text
from workbench.ui.widgets.basic import (
    ElidedLabel,
    button,
    choices,
    column,
    configure,
    plain_tooltip,
    row,
    single_shot,
    strip,
)

_LIVE_MS = 500


class _Side:
    def __init__(self, hub: Hub, name: str, colouring: Colouring) -> None:
        self.trail = Trail()
        self.run: RunState | None = None
        self.token: Token | None = None  # that picks its context
        self._listed: list[weakref.ref[RunState]] = []  # A hidden panel must not keep old runs in memory.
        self.picker = choices(f"The run on the {name}", (), self._pick)
        self.picker.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.context = choices(f"The context on the {name}", (), self._pick_context)
        self.context.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.model = configure(ElidedLabel("muted"), accessibleName=f"The model on the {name}")
        self._captions: list[tuple[str, str]] = []
        self.view = TokenView(hub, f"The text on the {name}", self._look)
        self._hub, self._colouring = hub, colouring

    def update(self, runs: list[RunState], captions: dict[RunState, Caption]) -> None:
        self.trail.follow(self.trail.tip_for(self.run, self.token))
        titles = [
            (
                f"#{run.number} {one_line(run.name or run.program)}",
                " · ".join(filter(None, captions[run][::-1])),
            )
            for run in runs
        ]
        if (listed := list(map(weakref.ref, runs)), titles) != (self._listed, self._captions):
            self._listed, self._captions = listed, titles
            self.picker.clear()
            for index, title in enumerate(titles):
                self.picker.addItem(text := " · ".join(filter(None, title)))
                self.picker.setItemData(index, plain_tooltip(text), Qt.ItemDataRole.ToolTipRole)
        model = self.trail.tip and self.trail.tip.branch.pieces.model
        self.model.setText(model_title(model) if model else "")
        count = len(self.run.tree.branches) if self.run else 0
        if count != self.context.count():
            self.context.clear()
            self.context.addItems([f"context {number}" for number in range(1, count + 1)])
        self.context.setVisible(count > 1)
        self.picker.setCurrentIndex(runs.index(self.run) if self.run and self.run in runs else -1)
        tip, index = self.trail.tip, self.context.currentIndex()
        if not (self.run and index >= 0 and self.run.tree.branches[index].tip is tip):
            self.context.setCurrentIndex(tip.branch.number - 1 if tip else -1)

    def _pick(self) -> None:
        self.run, self.token = self._listed[self.picker.currentIndex()](), None
        self._hub.touch()

    def _pick_context(self) -> None:
        if self.run:
            self.token = self.run.tree.branches[self.context.currentIndex()].tip
            self.trail.follow(self.token)
            self._hub.touch()

    def _look(self, token: Token) -> Look:
        return look_of(token, self._colouring.shade(token))._replace(struck=False)


class TwoRuns(QWidget):
    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName="Two runs")
        self._hub = hub
        self.colouring = colouring = Colouring(hub)
        self.left, self.right = self._sides = _Side(hub, "left", colouring), _Side(hub, "right", colouring)
        self.blocks: list[Block] = []
        self._aligning: Inquiry[list[Block]] = Inquiry(hub)
        self._selection: object = None
        self._rest = single_shot(self, _LIVE_MS, hub.touch)
        self.summary = ElidedLabel()
        self.jump_button = button(
            "First divergence", "Select the first token in which they differ", self.jump
        )
        colours = row(colouring)
        colours.addStretch()
        footing = strip(column(colours, row(self.summary, self.jump_button, grow=self.summary), spacing=1))
        panes = (
            column(
                strip(
                    column(row(side.picker, side.context, spacing=1, grow=side.picker), side.model, spacing=1)
                ),
                side.view,
                grow=side.view,
            )
            for side in self._sides
        )
        halves = row(*panes, spacing=0)
        halves.setStretch(0, 1)
        halves.setStretch(1, 1)
        self.setLayout(column(halves, footing))
        for side, other in (self._sides, self._sides[::-1]):
            side.view.verticalScrollBar().valueChanged.connect(other.view.verticalScrollBar().setValue)
            side.view.backdrop = self._backdrop
            side.view.wrapped.connect(self._line_up)

    @property
    def _divergence(self) -> int | None:
        return next((number for number, block in enumerate(self.blocks) if not block.same), None)

    def jump(self) -> None:
        if (number := self._divergence) is not None:
            self._hub.select_token((self.blocks[number].left or self.blocks[number].right)[0])
            self.left.view.reveal(self.left.view.flow.first_row(number))

    def figure(self) -> Figure | None:
        """The texts stand above each other, and each frames the first token in which they differ."""
        if not self.left.run:
            return None
        scale, number, passages = scale_of(self._hub.settings.colour_by, self.left.run), self._divergence, []
        shared = len(self.blocks[0].left) if number else 0
        for side in self._sides:
            if side.run and (tip := side.trail.tip):
                spans = spans_of(side.trail.tokens, scale.level)
                if number is not None and shared < len(spans):
                    spans[shared] = spans[shared]._replace(style="selected")
                heading = f"#{side.run.number} {side.run.program}, context {tip.branch.number}"
                passages.append(Passage(spans, ", ".join(filter(None, [heading, side.model.text()]))))
        return [ColouredText(passages, bar_of(scale), self.summary.text() * (number is not None))]

    def refresh(self) -> str:
        runs = [run for run in reversed(self._hub.runs) if run.tree.branches]
        self._follow_selection(runs)
        captions = captions_of(self._hub.runs)
        for side in self._sides:
            side.update(runs, captions)
        if self.left.run:
            self.colouring.follow(self.left.run)
        if not (self._rest.isActive() and any(side.run and side.run.live for side in self._sides)):
            self._rest.start()
            tips = [side.trail.tip for side in self._sides]
            self._aligning.ask(
                tips, lambda: asyncio.to_thread(align, *(side.trail.tokens[:] for side in self._sides))
            )
        if (blocks := self._aligning.answer) is not None and blocks is not self.blocks:
            self.blocks, scrolled = blocks, self.left.view.verticalScrollBar().value()
            self.left.view.show_text(Text(*(block.left for block in blocks)))
            self.right.view.show_text(Text(*(block.right for block in blocks)))
            self._line_up()
            self.left.view.verticalScrollBar().setValue(scrolled)
            self._summarize()
        for side in self._sides:
            side.view.show_text(side.view.text)
        return "Rows with a bar at their left differ"

    def _follow_selection(self, runs: list[RunState]) -> None:
        """A selection that neither side shows moves the left one, unless it is in the run on the right."""
        run, token = selection = self._hub.selection
        if selection != self._selection and not any(
            token in each.trail if token else each.run is run for each in self._sides
        ):
            side = self.right if run is self.right.run and run is not self.left.run else self.left
            if side is self.left and side.run and side.run is not run:
                self.right.run, self.right.token = side.run, side.token
            side.run, side.token = run, token
        self._selection = selection
        if not self.right.run:
            self.right.run = next((other for other in runs if other is not self.left.run), self.left.run)
            if self.right.run and self.right.run is self.left.run:
                self.right.token = self.right.run.tree.branches[-1].tip

    def _summarize(self) -> None:
        number = self._divergence
        self.jump_button.setEnabled(number is not None)
        if number is None:
            self.summary.setText("The two are the same. Run again, or pick another run or context.")
            return
        shared = len(self.blocks[0].left) if number else 0
        ours, theirs = (label(tokens[0].piece) if tokens else "nothing" for tokens in self.blocks[number][1:])
        self.summary.setText(f"The same for {counted(shared, 'token')}, then {ours} against {theirs}")

    def _line_up(self) -> None:
        views = self.left.view, self.right.view
        for pair in zip(*(view.text.sections for view in views), strict=False):
            pair[0].least_rows = pair[1].least_rows = max(len(section.starts) for section in pair)
        for view in views:
            view.show_text(view.text)

    def _backdrop(self, section: int) -> QColor | None:
        return None if self.blocks[section].same else QColor(self._hub.theme.colours.warning)
