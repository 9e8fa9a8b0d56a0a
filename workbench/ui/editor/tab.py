"""Defines an editor tab, which holds one open document with its path and launch form."""

import asyncio
import copy
from pathlib import Path

from engine.protocol.source import SourceForm, encode_source
from engine.protocol.values import ComponentInfo, Program
from workbench.client.programs import examples, read_program
from workbench.state.workspace.documents import Stored
from workbench.state.workspace.launch_form import LaunchForm
from workbench.state.workspace.modules import defines_main
from workbench.state.workspace.settings import SavedTab, new_tab_id
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.editor.component import outline
from workbench.ui.hub import Hub

_EXAMPLES = {path.resolve(): name for name, path in examples().items()}


class Tab(CodeEdit):
    def __init__(self, hub: Hub, path: Path | None, stored: Stored) -> None:
        super().__init__(hub)
        self.path = path
        self.stored = stored
        self.id = new_tab_id()
        self.number = 1  # It tells untitled tabs apart.
        self.copy_of = ""  # An untitled tab that shows a run's module names that module and the run.
        self._forms = hub.settings.launch_forms
        self.launch_form = self._forms.setdefault(self._key, LaunchForm()) if path else LaunchForm()
        self.setPlainText(stored.text)
        self.show_component(None)

    @property
    def _key(self) -> str:
        return self.example or str(self.path)

    def saved_to(self, path: Path) -> None:
        """The text has been saved to `path`. A new file starts with a copy of the launch form."""
        if path != self.path:
            self.path, approved = path, self.launch_form.tools_approved
            self.launch_form = self._forms[self._key] = copy.deepcopy(self.launch_form)
            self.launch_form.tools_approved = approved

    @property
    def is_component(self) -> bool:
        return self.stored.component_size is not None

    def show_component(self, found: ComponentInfo | str | None) -> None:
        self.setReadOnly(self.is_component)
        size = self.stored.component_size
        if size is not None and (text := outline(size, found)) != self.text:
            self.setPlainText(text)

    def take(self, stored: Stored) -> None:
        """The file has changed on disk."""
        self.stored = stored
        self.replace_text(stored.text)
        self.show_component(None)

    @property
    def name(self) -> str:
        if self.path:
            return self.path.name
        return f"untitled-{self.number}.py" if self.number > 1 else "untitled.py"

    @property
    def title(self) -> str:
        """The name that the user sees. It tells the files `__init__.py` apart by their packages."""
        if self.path and self.name == "__init__.py":
            return f"{self.path.parent.name}/{self.name}"
        return self.name if self.path else self.copy_of or self.name

    @property
    def is_module(self) -> bool:
        return not (self.is_component or defines_main(self.text))

    @property
    def example(self) -> str | None:
        return _EXAMPLES.get(self.path) if self.path else None

    @property
    def unsaved(self) -> bool:
        return not self.is_component and self.text != self.stored.text

    async def program(self) -> Program:
        """Raises ValueError."""
        if self.path and self.is_component:
            try:
                return await asyncio.to_thread(read_program, self.path)
            except OSError as error:
                raise ValueError(f"Cannot read {self.path}: {error.strerror}.") from None
        # With a BOM, the text is UTF-8 whatever its coding line says.
        return Program(self.name, encode_source(self.text, SourceForm(bom=b"\xef\xbb\xbf")))

    def saved(self) -> SavedTab:
        path = None if self.example or not self.path else str(self.path)
        text = self.text if self.unsaved or not self.path else None
        form = None if self.path else self.launch_form
        return SavedTab(
            path, self.example, text, self.stored.digest, self.spots.listed(), form, self.id, self.number
        )
