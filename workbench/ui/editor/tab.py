"""One open document."""

from pathlib import Path

from engine.protocol.source import SourceForm, encode_source
from engine.protocol.values import Program
from workbench.programs import examples
from workbench.state.documents import Stored
from workbench.state.settings import SavedTab
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.hub import Hub

_EXAMPLES = {path.resolve(): name for name, path in examples().items()}


class Tab(CodeEdit):
    def __init__(self, hub: Hub, path: Path | None, stored: Stored) -> None:
        super().__init__(hub)
        self.path = path
        self.stored = stored
        self.launch_values: dict[str, str] = {}  # what the user has changed in the launch form
        self.setPlainText(stored.text)

    @property
    def name(self) -> str:
        return self.path.name if self.path else "untitled.py"

    @property
    def example(self) -> str | None:
        return _EXAMPLES.get(self.path) if self.path else None

    @property
    def unsaved(self) -> bool:
        return self.text != self.stored.text

    def program(self) -> Program:
        # With a BOM, the text is UTF-8 whatever its coding line says.
        return Program(self.name, encode_source(self.text, SourceForm(bom=b"\xef\xbb\xbf")))

    def saved(self) -> SavedTab:
        path = None if self.example or not self.path else str(self.path)
        keep_text = self.unsaved or not self.path
        return SavedTab(path, self.example, self.text if keep_text else None, self.stored.digest)
