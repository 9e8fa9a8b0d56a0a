"""The status bar, which shows the state of the engine, its models and the live runs."""

import time

from PySide6.QtWidgets import QLabel, QProgressBar, QStatusBar

from workbench.state.spelling import counted
from workbench.ui.hub import Hub
from workbench.ui.servers.requests import Requests
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import ElidedLabel, button, configure, plain_label, single_shot

_STATES = {"starting": "Engine starting", "ready": "Engine ready", "dead": "Engine stopped"}
_LINK_STATES = {"starting": "Connecting to", "ready": "Connected to", "dead": "Not connected to"}


class StatusBar(QStatusBar):
    def __init__(self, hub: Hub, link: EngineLink, requests: Requests) -> None:
        super().__init__(sizeGripEnabled=False)
        self._link = link
        self._hub = hub
        self._light = QLabel()
        self.summary = ElidedLabel("muted")
        self.setContentsMargins(2 * GAP, 0, 2 * GAP, 0)
        self.addWidget(self._light)
        self.addWidget(self.summary, 1)
        self.progress = plain_label(role="muted")
        self._bar = configure(QProgressBar(), textVisible=False, accessibleName="Progress of the run")
        self._bar.setFixedWidth(25 * GAP)
        self.addPermanentWidget(self.progress)
        self.addPermanentWidget(self._bar)
        self.refused = button("", "List them, with the reasons", lambda: hub.spawn(requests.list_refusals()))
        self.addPermanentWidget(self.refused)
        self.listening = plain_label(role="muted", selectable=True)
        self.addPermanentWidget(self.listening)
        self._fade = single_shot(self, 500, self._refresh)  # The token rate falls even when no event comes.
        hub.changed.connect(self._refresh)
        self._refresh()

    def _show_progress(self) -> None:
        """Shows the progress of the selected run, or else of the newest run that reports any."""
        selected, now = self._hub.selection.run, time.time()
        runs = sorted(self._hub.session.live.values(), key=lambda run: (run is not selected, -run.number))
        run, found = next(((run, found) for run in runs if (found := run.outlook(now))), (None, None))
        self.progress.setText(f"#{run.number} · {found.text}" if run and found else "")
        self._bar.setVisible(bool(found and found.share is not None))
        if found:
            self._bar.setValue(round(100 * (found.share or 0)))
            self._fade.start()

    def _refresh(self) -> None:
        self._show_progress()
        session, colours = self._hub.session, self._hub.theme.colours
        engine_paused = session.traffic.scheduling.paused
        link = self._link
        lost = bool(link.login and link.login.trouble)
        parts = ["Engine paused"] if engine_paused else [] if link.target else [_STATES[session.engine]]
        if link.target:
            who = f" as {link.login.user}{' (administrator)' * link.login.admin}" if link.login else ""
            state = "Reconnecting to" if lost else _LINK_STATES[session.engine]
            parts.insert(0, f"{state} {link.target.url}{who}")
        listener = link.listener
        url, logins = listener.base_url, ", with logins" * listener.locked
        program = f", with {listener.stand_in.name}" if listener.stand_in else ""
        self.listening.setText(url and f"Listening on {url}{logins}{program}")
        self.listening.setToolTip(
            url and f"Scripts, Pie's clients and other windows connect to {listener.url}"
        )
        self.refused.setText(counted(session.refused, "refused request"))
        self.refused.setVisible(bool(session.refused))
        parts += ["Debugging incoming requests"] * session.debugs_requests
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
        lights = {"starting": colours.warning, "ready": colours.success, "dead": colours.error}
        colour = lights["starting" if lost else session.engine]
        icon = self._hub.theme.icon(*(("pause", colours.paused) if engine_paused else ("circle", colour)))
        self._light.setPixmap(icon.pixmap(10))
