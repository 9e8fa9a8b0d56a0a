"""The Runs panel lists the runs, newest first. Under each are the runs that it launched, in launch order."""

from functools import partial

from PySide6.QtCore import QEvent, QModelIndex, QObject, QPersistentModelIndex, QSize, Qt, SignalInstance
from PySide6.QtGui import QColor, QFont, QFontMetrics, QKeyEvent, QKeySequence, QPainter
from PySide6.QtWidgets import (
    QHeaderView,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTreeWidget,
    QTreeWidgetItem,
)

from workbench.state.analysis.result_cells import brief
from workbench.state.analysis.run_captions import Caption, captions_of
from workbench.state.session.run_state import RunState, offshoots_of, original_of
from workbench.state.session.served import caption as caption_of_request
from workbench.state.session.served import first_words
from workbench.state.spelling import one_line
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import column, configure, plain_tooltip

_USER = 2  # the column
_USER_WIDTH = 16 * GAP
_SUBJECT, _MODEL = Qt.ItemDataRole.UserRole, Qt.ItemDataRole.UserRole + 1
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


def _subject(run: RunState, caption: Caption) -> str:
    """The first line of a request, or of its repeat, has the prompt already."""
    if not (request := run.request):
        return f"repeat of #{run.repeats}" if run.repeats else "" if run.repeated_input else caption.subject
    user = run.user if not run.own and run.user != "anonymous" else ""
    return " · ".join(
        filter(None, [request.place, caption_of_request(request.http), user and one_line(user)])
    )


def _further_lines(index: QModelIndex | QPersistentModelIndex) -> list[tuple[str, Qt.TextElideMode]]:
    """The names of models often differ only at their ends, so a long one loses its middle."""
    first, cut = index.sibling(index.row(), 0), Qt.TextElideMode
    lines = (first.data(_SUBJECT), cut.ElideRight), (first.data(_MODEL), cut.ElideMiddle)
    return [line for line in lines if line[0]]


class _Lines(QStyledItemDelegate):
    """Draws a run's subject and its model under its name. They cross all columns, so each cell draws its share."""

    def __init__(self, tree: QTreeWidget, hub: Hub) -> None:
        super().__init__(tree)
        self._tree, self._theme, self._font = tree, hub.theme, QFont(tree.font())
        self._font.setPointSizeF(0.9 * self._font.pointSizeF())
        self._metrics = QFontMetrics(self._font)

    def sizeHint(self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex) -> QSize:
        return super().sizeHint(option, index) + QSize(0, self._metrics.height() * len(_further_lines(index)))

    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        if not (lines := _further_lines(index)):
            super().paint(painter, option, index)
            return
        tree, metrics, upper = self._tree, self._metrics, QStyleOptionViewItem(option)
        tree.style().drawPrimitive(QStyle.PrimitiveElement.PE_PanelItemViewItem, option, painter, tree)
        upper.rect = option.rect.adjusted(0, 0, 0, -metrics.height() * len(lines))
        super().paint(painter, upper, index)
        box = tree.visualRect(index.sibling(index.row(), 0)).adjusted(2 * GAP, upper.rect.height() - 2, 0, 0)
        box.setRight(tree.viewport().width() - 2)
        painter.save()
        painter.setClipRect(option.rect)
        painter.setFont(self._font)
        painter.setPen(QColor(self._theme.colours.muted))
        painter.setLayoutDirection(Qt.LayoutDirection.LayoutDirectionAuto)
        side = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignAbsolute
        for text, cut in lines:
            painter.drawText(box, side, metrics.elidedText(text, cut, box.width()))
            box.translate(0, metrics.height())
        painter.restore()


class RunsPanel(Panel):
    title = "Runs"
    shows_all_runs = True

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._items: dict[RunState, QTreeWidgetItem] = {}
        self._drawn: dict[RunState, object] = {}
        self.tree = configure(
            QTreeWidget(), columnCount=3, headerHidden=True, rootIsDecorated=False, accessibleName=self.title
        )
        self.tree.setItemDelegate(_Lines(self.tree, hub))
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
        self.tree.itemDoubleClicked.connect(lambda: self._open_request(hub.focus_requested))
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        self.set_content(column(self.tree, margin=1))
        self.setFocusProxy(self.tree)
        self.tree.installEventFilter(self)

    def refresh(self) -> None:
        runs = self.hub.runs
        if not runs:
            earlier = "Earlier runs", partial(self.hub.focus_requested.emit, "Recordings")
            self.show_empty("Press Run (F5), and each run is listed here.", action=earlier)
            return
        self.tree.blockSignals(True)
        # While the user is further down, new rows must not move the others.
        held = self.tree.itemAt(0, 0) if self.tree.verticalScrollBar().value() else None
        count = len(self._items), next(reversed(self._items), None)
        for run in self._items.keys() - set(runs):
            self._remove(run)
        offshoots = [run for run in runs if run.origin]
        captions = captions_of(runs)
        for run in runs:
            if run not in self._items:
                self._add(run)
            kin = original_of(run, runs), offshoots_of(run, offshoots)
            words = run.request.words if run.request else run.repeats
            look = (
                _state(run),
                run.name,
                run.pinned,
                run.provenance,
                kin,
                words,
                captions[run],
                self.hub.theme.colours,
            )
            if self._drawn.get(run) != look:
                self._drawn[run] = look
                self._draw(run, self._items[run], captions, *kin)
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
        self,
        run: RunState,
        item: QTreeWidgetItem,
        captions: dict[RunState, Caption],
        original: RunState | None,
        offshoots: list[RunState],
    ) -> None:
        theme, numbers = self.hub.theme, ", ".join(f"#{other.number}" for other in offshoots)
        item.setText(0, f"#{run.number} {run.name or _name(run, original)}" + f" → {numbers}" * bool(numbers))
        icon = "pin" if run.pinned else "record-circle-outline" if run.recording else _ICONS[run.status]
        item.setIcon(0, theme.icon(icon, theme.run_colour(run.number)))
        subject, model = _subject(run, captions[run]), captions[run].model
        inherited = run.parent is not None and run.parent in captions and captions[run.parent].model == model
        item.setData(0, _SUBJECT, subject)
        item.setData(0, _MODEL, "" if inherited else model)
        spoken = item.text(0), _state(run), subject, model
        item.setData(0, Qt.ItemDataRole.AccessibleTextRole, ", ".join(filter(None, spoken)))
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
        origin += "".join(f"\n{line}" for line in (model, captions[run].subject * (not run.request)) if line)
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

    def eventFilter(self, _: QObject, event: QEvent) -> bool:
        """Enter goes on to what the run has produced."""
        pressed = isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress and event.key()
        if pressed not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            return False
        if item := self.tree.currentItem():
            item.setSelected(True)
            self.hub.focus_requested.emit("Request" if self._on_request else "Tokens")
        return True

    def event(self, event: QEvent) -> bool:
        """A click leaves the focus in the list, so Ctrl+F must reach the request from here."""
        finding = isinstance(event, QKeyEvent) and event.matches(QKeySequence.StandardKey.Find)
        if not (finding and self._on_request):
            return super().event(event)
        if event.type() == QEvent.Type.KeyPress:
            self.hub.request_search_wanted.emit()
        event.accept()
        return True
