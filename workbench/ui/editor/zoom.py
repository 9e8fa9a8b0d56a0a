"""Changes the size of the code in all editors at once. The settings keep it between starts."""

from PySide6.QtWidgets import QWidget

from workbench.ui.editor.code_edit import ZOOMS, CodeEdit
from workbench.ui.hub import Hub


class Zoom:
    def __init__(self, hub: Hub, editors: QWidget) -> None:
        self._hub, self._editors = hub, editors

    def step(self, points: int) -> None:
        settings = self._hub.settings
        settings.editor_zoom = min(max(settings.editor_zoom + points, ZOOMS[0]), ZOOMS[-1])
        for editor in self._editors.findChildren(CodeEdit):
            editor.set_zoom(settings.editor_zoom)

    def reset(self) -> None:
        self.step(-self._hub.settings.editor_zoom)
