"""The editable list of the LoRA files that are loaded with one model."""

import json

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from engine.protocol.values import LoraFile
from workbench.state.workspace.model_options import with_lora
from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import ElidedLabel, button, column, row
from workbench.ui.widgets.files import choose_for_engine
from workbench.ui.widgets.table import Column, Table

_FILTERS = "LoRA files (*.gguf *.GGUF adapter_config.json);;All files (*)"
_MOST_ROWS = 4


def _call(lora: LoraFile) -> str:
    return f"ctx.use_adapter({json.dumps(lora.name, ensure_ascii=False)})"


class LoraList(QWidget):
    edited = Signal()

    def __init__(self, hub: Hub, fixed: bool) -> None:
        """With `fixed`, the command line has set the files, and the list cannot be edited."""
        super().__init__()
        self.files: tuple[LoraFile, ...] = ()
        self._hub, self._fixed = hub, fixed
        self._title = ElidedLabel("muted")
        columns: list[Column[LoraFile]] = [
            Column("In an inferlet", "How a context picks it", _call, 32, grows=True, words=True),
            Column("Path", "Where it is", lambda lora: lora.path, 16, grows=True, words=True, ends=True),
        ]
        self.table = Table(hub.theme, "LoRA files", columns)
        self.table.describe = lambda lora: f"{_call(lora)}\n{lora.path}"
        self.table.is_marked = lambda lora: lora == self._chosen
        self.add_file = button("Add file…", "A LoRA in a GGUF file", lambda: hub.spawn(self._add(False)))
        self.add_folder = button(
            "Add PEFT folder…", "A LoRA that PEFT saved", lambda: hub.spawn(self._add(True))
        )
        self.remove = button("Remove", "Take the marked one off the list. Its files stay", self._remove)
        heading = row(self._title, self.add_file, self.add_folder, self.remove, spacing=1, grow=self._title)
        self.setLayout(column(heading, self.table, spacing=1))
        self.show_files(())

    def show_files(self, files: tuple[LoraFile, ...]) -> None:
        self.files, table = files, self.table
        table.show_rows(files)
        rows = min(len(files), _MOST_ROWS) * table.verticalHeader().defaultSectionSize()
        table.setFixedHeight(table.horizontalHeader().sizeHint().height() + rows)
        table.setVisible(bool(files))
        note = ", set by the command line" if self._fixed else "" if files else ": none"
        self._title.setText(f"LoRA files{note}")
        for control in (self.add_file, self.add_folder):
            control.setVisible(not self._fixed)
        self.remove.setVisible(bool(files) and not self._fixed)

    @property
    def _chosen(self) -> LoraFile:
        return self.table.rows[max(self.table.currentIndex().row(), 0)]

    async def _add(self, folder: bool) -> None:
        title, filters = ("Add a PEFT folder", None) if folder else ("Add a LoRA file", _FILTERS)
        if path := await choose_for_engine(self._hub, self, title, filters):
            self._change(with_lora(self.files, path, remote=self._hub.remote))

    def _remove(self) -> None:
        self._change(tuple(lora for lora in self.files if lora != self._chosen))

    def _change(self, files: tuple[LoraFile, ...]) -> None:
        self.show_files(files)
        self.edited.emit()
