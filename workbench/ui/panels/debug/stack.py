"""The Stack panel lists a halted run's tasks, with what each awaits and its frames."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QKeySequence, QShortcut
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem

from engine.protocol.debugging import FrameId, TaskStack
from engine.protocol.values import Site
from workbench.state.lines import line_in
from workbench.state.spelling import counted, one_line
from workbench.ui.debugger.controller import Debugger
from workbench.ui.debugger.marker import code_at
from workbench.ui.hub import Hub
from workbench.ui.panels.debug.halted import HaltedPanel, when
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import column, configure, plain_tooltip

_MOST_TASKS, _MOST_FRAMES = 500, 200
_ALL_OPEN = 4  # with more tasks, only the chosen one is unfolded


class StackPanel(HaltedPanel):
    title = "Stack"
    subject = "Tasks and their frames appear"

    def __init__(self, hub: Hub, debugger: Debugger) -> None:
        super().__init__(hub, debugger)
        self.items: dict[FrameId, QTreeWidgetItem] = {}
        self._tasks: dict[int, TaskStack] = {}  # by their rows
        self._drawn: object = None
        self.tree = configure(
            QTreeWidget(), columnCount=2, headerHidden=True, accessibleName="Tasks and frames"
        )
        self.tree.setUniformRowHeights(True)
        self.tree.setIndentation(3 * GAP)
        self.tree.setObjectName("dense")
        self.tree.header().setStretchLastSection(False)
        self.tree.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.tree.header().setSectionResizeMode(1, QHeaderView.ResizeMode.ResizeToContents)
        self.tree.itemSelectionChanged.connect(self._on_pick)
        self.tree.itemDoubleClicked.connect(self._enter)
        for key in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            QShortcut(QKeySequence(key), self.tree, self._enter).setContext(Qt.ShortcutContext.WidgetShortcut)
        self.set_content(column(self.tree, margin=1))

    def refresh(self) -> None:
        if not (halted := self.inspectable()):
            return
        frames = self._debugger.frames
        if not frames.tasks:
            if not self.hold_still():
                self.show_empty("Reading the tasks…" if frames.reading else "No task is left.", when(halted))
            return
        self.tree.blockSignals(True)
        if self._drawn != (drawn := (halted, id(frames.tasks), self.hub.theme.colours)):
            self._drawn, self.items, self._tasks = drawn, {}, {}
            self.tree.clear()
            own = frames.chosen[0] if frames.chosen else None
            shown = [each for row, each in enumerate(frames.tasks) if row < _MOST_TASKS or each.task == own]
            for task in shown:
                self._add(task, task.task == own or len(shown) <= _ALL_OPEN)
            if frames.chosen in self.items:
                self.tree.setCurrentItem(self.items[frames.chosen])
        self.tree.blockSignals(False)
        cut = f", the first {_MOST_TASKS}" * (len(frames.tasks) > _MOST_TASKS)
        self.show_content(f"{when(halted)} · {counted(len(frames.tasks), 'task')}{cut}")

    def _add(self, task: TaskStack, unfolded: bool) -> None:
        theme, halted = self.hub.theme, self._debugger.frames.halted
        assert halted
        state = f"awaits {one_line(task.awaits)}" if task.awaits else "running"
        self._tasks[self.tree.topLevelItemCount()] = task
        top = QTreeWidgetItem(self.tree, [f"{task.task}  {one_line(task.name)} · {state}"])
        top.setFirstColumnSpanned(True)
        made = f"\nMade at {line_in(task.module, task.line)}" if task.line else ""
        top.setToolTip(0, plain_tooltip(f"Task {task.task}, {task.name}\n{state}{made}"))
        if task.task == halted.halt.task:
            colour = theme.colours.past if halted.past else theme.colours.paused
            top.setIcon(0, theme.icon("history" if halted.past else "pause-circle", colour))
        else:
            top.setIcon(0, theme.icon("timer-sand"))
            top.setForeground(0, QColor(theme.colours.muted))
        for depth, frame in enumerate(task.frames[:_MOST_FRAMES]):
            where = (
                f"{frame.module.rpartition('/')[2]}:{frame.line}" if frame.module else f"line {frame.line}"
            )
            item = self.items[task.task, depth] = QTreeWidgetItem(top, [frame.function, where])
            item.setForeground(1, QColor(theme.colours.muted))
            item.setTextAlignment(1, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
            item.setToolTip(0, plain_tooltip(code_at(halted.run.source_of(frame.module), frame.line)))
            item.setToolTip(1, plain_tooltip(line_in(frame.module, frame.line)))
        if len(task.frames) > _MOST_FRAMES:
            QTreeWidgetItem(top, [f"and {len(task.frames) - _MOST_FRAMES:,} more"]).setDisabled(True)
        top.setExpanded(unfolded)

    def _current(self) -> tuple[TaskStack, int] | None:
        """Returns the task of the current row, and the depth of its frame."""
        frames, item = self._debugger.frames, self.tree.currentItem()
        if not (item and frames.halted and frames.tasks):
            return None
        top = item.parent() or item
        return self._tasks[self.tree.indexOfTopLevelItem(top)], max(top.indexOfChild(item), 0)

    def _on_pick(self) -> None:
        if not (current := self._current()):
            return
        task, depth = current
        if task.frames:
            self._debugger.frames.choose((task.task, depth))
        else:
            self._enter()
            self.tree.setFocus()  # The arrow keys must be able to pass this task.

    def _enter(self) -> None:
        """Puts the editor's cursor on the frame's line, or on the line that made a task without frames."""
        if (current := self._current()) and (halted := self._debugger.frames.halted):
            task, depth = current
            place = task.frames[depth] if task.frames else task
            if place.line:
                self._debugger.sources.go_to(halted.run, Site(place.module or halted.run.program, place.line))
