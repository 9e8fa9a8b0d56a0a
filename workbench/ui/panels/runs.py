"""The Runs panel lists the runs, newest first. Under each are the runs that it launched, in launch order."""

from functools import partial

from PySide6.QtCore import QEvent, QModelIndex, QPersistentModelIndex, QSize, Qt, SignalInstance
from PySide6.QtGui import QColor, QKeyEvent, QKeySequence, QPainter
from PySide6.QtWidgets import (
    QHeaderView,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTreeWidget,
    QTreeWidgetItem,
)

from workbench.state.analysis.result_cells import brief
from workbench.state.session.run_state import RunState, offshoots_of, original_of
from workbench.state.session.served import caption, first_words
from workbench.state.spelling import one_line
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import column, configure, plain_tooltip

_USER = 2  # the column
_USER_WIDTH = 16 * GAP
_SECOND_LINE = Qt.ItemDataRole.UserRole
_ICONS = {
    "running": "play-circle",
    "waiting": "message-processing",
    "paused": "pause-circle",
    "finished": "check-circle",
    "failed": "close-circle",
    "stopped": "stop-circle",
    "disconnected": "lan-disconnect",
}


def _name(run: RunState, original: RunState | None) -> str:
    if run.request:
        return run.request.words or "request"
    if run.origin:
        return f"what-if of #{original.number}" if original else f"what-if of {run.program}"
    if run.repeated_input:
        return first_words(run.repeated_input) or run.program
    if run.provenance.place and run.provenance.setting:
        return f"({one_line(', '.join(map(brief, run.provenance.setting.values())))}) {run.program}"
    if run.parent and run.parent.program == run.program:
        return f"{run.entry}()"
    return run.program if run.entry == "main" else f"{run.entry}() of {run.program}"


def _state(run: RunState) -> str:
    if run.status == "running" and run.progress.share is not None:
        return f"{int(100 * run.progress.share)}%"
    if run.provenance.kept:
        return "kept"
    if run.request and run.request.hung_up:
        return "hung up"
    return f"{run.ended - run.started:.1f} s" if run.ended and run.status == "finished" else run.status


def _names_user(run: RunState) -> bool:
    return bool(run.user and (run.recording or not run.own) and not run.request)


def _second_line(run: RunState) -> str:
    if not (request := run.request):
        return f"repeat of #{run.repeats}" if run.repeats else ""
    user = run.user if not run.own and run.user != "anonymous" else ""
    return " · ".join(filter(None, [request.place, caption(request.http), user and one_line(user)]))


class _TwoLines(QStyledItemDelegate):
    """Gives a request's row a second line. That runs across all the columns, so each cell draws its share."""

    def __init__(self, tree: QTreeWidget, hub: Hub) -> None:
        super().__init__(tree)
        self._tree, self._theme = tree, hub.theme

    def sizeHint(self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex) -> QSize:
        second = index.sibling(index.row(), 0).data(_SECOND_LINE)
        return super().sizeHint(option, index) + QSize(0, option.fontMetrics.height() if second else 0)

    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        first = index.sibling(index.row(), 0)
        if not (second := first.data(_SECOND_LINE)):
            super().paint(painter, option, index)
            return
        tree, metrics, upper = self._tree, option.fontMetrics, QStyleOptionViewItem(option)
        tree.style().drawPrimitive(QStyle.PrimitiveElement.PE_PanelItemViewItem, option, painter, tree)
        upper.rect = option.rect.adjusted(0, 0, 0, -metrics.height())
        super().paint(painter, upper, index)
        box = tree.visualRect(first).adjusted(2 * GAP, upper.rect.height() - GAP + 1, 0, 0)
        box.setRight(tree.viewport().width() - 2)
        painter.save()
        painter.setClipRect(option.rect)
        painter.setPen(QColor(self._theme.colours.muted))
        painter.drawText(box, metrics.elidedText(second, Qt.TextElideMode.ElideRight, box.width()))
        painter.restore()


class RunsPanel(Panel):
    title = "Runs"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._items: dict[RunState, QTreeWidgetItem] = {}
        self._drawn: dict[RunState, object] = {}
        self.tree = configure(
            QTreeWidget(), columnCount=3, headerHidden=True, rootIsDecorated=False, accessibleName=self.title
        )
        self.tree.setItemDelegate(_TwoLines(self.tree, hub))
        self.tree.setIndentation(3 * GAP)
        self.tree.header().setResizeContentsPrecision(0)  # Only the rows in view are measured.
        self.tree.header().setStretchLastSection(False)
        self.tree.header().setMinimumSectionSize(0)
        self.tree.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.tree.header().setSectionResizeMode(1, QHeaderView.ResizeMode.ResizeToContents)
        self.tree.header().setSectionResizeMode(_USER, QHeaderView.ResizeMode.ResizeToContents)
        self.tree.header().moveSection(_USER, 1)
        self.tree.itemSelectionChanged.connect(self._on_pick)
        self.tree.itemClicked.connect(lambda: self._open_request(hub.panel_offered))
        self.tree.itemDoubleClicked.connect(lambda: self._open_request(hub.panel_requested))
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        self.set_content(column(self.tree, margin=1))

    def refresh(self) -> None:
        runs = self.hub.runs
        if not runs:
            earlier = "Earlier runs", partial(self.hub.panel_requested.emit, "Recordings")
            self.show_empty("Press Run (F5), and each run is listed here.", action=earlier)
            return
        self.tree.blockSignals(True)
        # While the user is further down, new rows must not move the others.
        held = self.tree.itemAt(0, 0) if self.tree.verticalScrollBar().value() else None
        count = len(self._items), next(reversed(self._items), None)
        for run in self._items.keys() - set(runs):
            self._remove(run)
        offshoots = [run for run in runs if run.origin]
        for run in runs:
            if run not in self._items:
                self._add(run)
            kin = original_of(run, runs), offshoots_of(run, offshoots)
            words = run.request.words if run.request else run.repeats
            look = _state(run), run.name, run.pinned, run.provenance, kin, words, self.hub.theme.colours
            if self._drawn.get(run) != look:
                self._drawn[run] = look
                self._draw(run, self._items[run], *kin)
        self.tree.setColumnHidden(_USER, not any(map(_names_user, runs)))
        if (
            held
            and held in self._items.values()
            and count != (len(self._items), next(reversed(self._items), None))
        ):
            self.tree.scrollToItem(held, QTreeWidget.ScrollHint.PositionAtTop)
        selected = self.hub.selection.run
        if selected in self._items and not self._items[selected].isSelected():
            self.tree.setCurrentItem(self._items[selected])
        self.tree.blockSignals(False)
        self.show_content()

    def _add(self, run: RunState) -> None:
        self._items[run] = item = QTreeWidgetItem()
        if run.parent in self._items:
            parent = self._items[run.parent]
            parent.addChild(item)
            if parent.childCount() == 1:
                parent.setExpanded(True)
                self.tree.setRootIsDecorated(True)
        else:
            self.tree.insertTopLevelItem(0, item)

    def _remove(self, run: RunState) -> None:
        """The runs that it launched take its place."""
        item = self._items.pop(run)
        del self._drawn[run]
        above = item.parent() or self.tree.invisibleRootItem()
        index = above.indexOfChild(item)
        above.insertChildren(index + 1, item.takeChildren())
        above.takeChild(index)

    def _draw(
        self, run: RunState, item: QTreeWidgetItem, original: RunState | None, offshoots: list[RunState]
    ) -> None:
        theme, numbers = self.hub.theme, ", ".join(f"#{other.number}" for other in offshoots)
        item.setText(0, f"#{run.number} {run.name or _name(run, original)}" + f" → {numbers}" * bool(numbers))
        icon = "pin" if run.pinned else "record-circle-outline" if run.recording else _ICONS[run.status]
        item.setIcon(0, theme.icon(icon, theme.run_colour(run.number)))
        item.setData(0, _SECOND_LINE, _second_line(run))
        item.setText(1, _state(run))
        item.setForeground(1, QColor(theme.colours.error if run.failure else theme.colours.muted))
        item.setTextAlignment(1, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        user = self.fontMetrics().elidedText(run.user or "", Qt.TextElideMode.ElideRight, _USER_WIDTH)
        item.setText(_USER, "" if run.request else user)
        item.setForeground(_USER, QColor(theme.colours.muted))
        item.setToolTip(_USER, plain_tooltip(f"Launched by {run.user}" if run.user else ""))
        why = f"\n{run.failure.message[:500]}" if run.failure else ""
        origin = f"\n{run.entry}(), launched by #{run.parent.number}" if run.parent else ""
        origin += f"\nLaunched by {run.user}" if run.user and not run.parent else ""
        if request := run.request:
            lines = request.http.route, request.http.client, request.place and f"Answer {request.place}"
            origin += "".join(f"\n{one_line(line)}" for line in (*lines, request.words) if line)
        origin += f"\nFrom the recording {run.recording}" if run.recording else ""
        origin += f"\nBranches off from #{original.number}" if original else ""
        origin += f"\nBranched into {numbers}" * bool(numbers)
        origin += "".join(f"\n{name} = {brief(value)}" for name, value in run.provenance.setting.items())
        why += f"\n\n{run.provenance.notes[:1000]}" * bool(run.provenance.notes)
        item.setToolTip(0, plain_tooltip(f"{run.program}: {run.status}, seed {run.seed}{origin}{why}"))

    def _on_pick(self) -> None:
        if run := next((run for run, item in self._items.items() if item.isSelected()), None):
            self.hub.select(run)

    @property
    def _on_request(self) -> bool:
        return bool((run := self.hub.selection.run) and run.top.request)

    def _open_request(self, signal: SignalInstance) -> None:
        if self._on_request:
            signal.emit("Request")

    def event(self, event: QEvent) -> bool:
        """A click leaves the focus in the list, so Ctrl+F must reach the request from here."""
        finding = isinstance(event, QKeyEvent) and event.matches(QKeySequence.StandardKey.Find)
        if not (finding and self._on_request):
            return super().event(event)
        if event.type() == QEvent.Type.KeyPress:
            self.hub.request_search_wanted.emit()
        event.accept()
        return True
