"""The status bar."""

import time

from PySide6.QtWidgets import QLabel, QStatusBar

from workbench.state.spelling import counted
from workbench.ui.hub import Hub
from workbench.ui.theme import GAP
from workbench.ui.widgets import ElidedLabel, single_shot

_STATES = {"starting": "Engine starting", "ready": "Engine ready", "dead": "Engine stopped"}


class StatusBar(QStatusBar):
    def __init__(self, hub: Hub) -> None:
        super().__init__(sizeGripEnabled=False)
        self._hub = hub
        self._light = QLabel()
        self.summary = ElidedLabel("muted")
        self.setContentsMargins(2 * GAP, 0, 2 * GAP, 0)
        self.addWidget(self._light)
        self.addWidget(self.summary, 1)
        self._fade = single_shot(self, 500, self._refresh)  # the rate falls even when no event comes
        hub.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        session, colours = self._hub.session, self._hub.theme.colours
        engine_paused = session.traffic.scheduling.paused
        parts = ["Engine paused" if engine_paused else _STATES[session.engine]]
        for model in session.models.values():
            parts += [model.description, f"{model.device}, {counted(model.threads, 'thread')}"]
            parts.append(f"KV pages {session.traffic.pools[model.name].used} / {model.pages}")
        paused = sum(run.status == "paused" for run in session.live.values())
        if running := len(session.live) - paused:
            parts.append(f"{running} running")
        if paused:
            parts.append(f"{paused} paused")
        if (running or not paused) and (rate := session.tokens_per_second(time.time())):
            parts.append(f"{rate:.0f} tokens/s")
            self._fade.start()
        self.summary.setText("  ·  ".join(parts))
        colour = {"starting": colours.warning, "ready": colours.success, "dead": colours.error}[
            session.engine
        ]
        icon = self._hub.theme.icon(*(("pause", colours.paused) if engine_paused else ("circle", colour)))
        self._light.setPixmap(icon.pixmap(10))
