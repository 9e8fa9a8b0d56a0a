"""The dialogs for connecting to a server and for accepting clients."""

import asyncio
from argparse import ArgumentTypeError
from collections.abc import Awaitable, Callable
from pathlib import Path

from PySide6.QtWidgets import QCheckBox, QComboBox, QDialog, QFormLayout, QLineEdit, QPushButton, QWidget

from engine.protocol.errors import EngineError
from workbench import http_options
from workbench.remote.addresses import DEFAULT_PORT, LOOPBACK, Address, Target
from workbench.state.workspace.settings import SavedServer
from workbench.ui.hub import Hub
from workbench.ui.services.listener import Listener
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import (
    IconButton,
    LayoutItem,
    TextField,
    column,
    configure,
    plain_label,
    row,
    spinner,
)
from workbench.ui.widgets.files import choose_source


def _field(name: str, hint: str) -> QLineEdit:
    return configure(QLineEdit(), accessibleName=name, placeholderText=hint)


def _path(field: QLineEdit) -> Path | None:
    text = field.text().strip()
    try:
        return Path(text).expanduser() if text else None
    except RuntimeError:
        raise EngineError(f"{text} is in the home folder of no account.") from None


class _Form(QDialog):
    """A dialog that stays open until its attempt succeeds, and shows why an attempt failed."""

    def __init__(
        self, hub: Hub, parent: QWidget, title: str, verb: str, attempt: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self._hub, self._attempt = hub, attempt
        self._trying: asyncio.Task[None] | None = None
        self._fields = QFormLayout()
        self._fields.setSpacing(2 * GAP)
        self._fields.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self.note, self.problem = plain_label(role="muted", wrap=True), plain_label(role="error", wrap=True)
        self.problem.hide()
        self.go = configure(QPushButton(verb), objectName="primary", default=True)
        self.go.clicked.connect(self._begin)
        cancel = configure(QPushButton("Cancel"), autoDefault=False)
        cancel.clicked.connect(self.reject)
        self.rejected.connect(lambda: self._trying and self._trying.cancel())
        buttons = row(cancel, self.go)
        buttons.insertStretch(0)
        self.setLayout(whole := column(self.note, self.problem, buttons, margin=4, spacing=3))
        whole.insertLayout(0, self._fields)
        self.setFixedWidth(120 * GAP)

    def _add(self, title: str, field: LayoutItem) -> None:
        self._fields.addRow(plain_label(title, "muted"), field)

    def _begin(self) -> None:
        self.go.setEnabled(False)
        self._trying = self._hub.spawn(self._try())

    async def _try(self) -> None:
        try:
            await self._attempt()
        except EngineError as error:
            self.problem.setText(str(error)[:600])
            self.problem.show()
            self.go.setEnabled(True)
            self.resize(self.width(), self.heightForWidth(self.width()))
        else:
            self.accept()


class ConnectDialog(_Form):
    def __init__(self, hub: Hub, parent: QWidget, attempt: Callable[[Target], Awaitable[None]]) -> None:
        super().__init__(hub, parent, "Connect to a server", "Connect", lambda: attempt(self.target))
        self.address = configure(QComboBox(), editable=True, accessibleName="Address")
        self.address.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.address.setCompleter(None)  # type: ignore[arg-type]
        self.address.addItems([each.url for each in hub.settings.servers] or [f"localhost:{DEFAULT_PORT}"])
        self.user = _field("User", "By default, the name of this account")
        self.key = _field("Key file", "A private key, such as ~/.ssh/id_ed25519")
        self.token = _field("Token", "In place of a user and a key. It is not kept")
        self.token.setEchoMode(QLineEdit.EchoMode.Password)
        self.authority = _field("Certificate", "For wss://, if the system does not trust the server's")
        self._add("Address", self.address)
        self._add("User", self.user)
        self._add("Key file", self._browsable(self.key, "Choose a private key"))
        self._add("Token", self.token)
        self._add("Certificate", self._browsable(self.authority, "Choose a certificate"))
        self.note.setText("For a server that you have started on this machine, the address is enough.")
        self.address.activated.connect(self._recall)
        self._recall(0)
        self.address.setFocus()

    @property
    def target(self) -> Target:
        user, token = self.user.text().strip() or None, self.token.text().strip() or None
        return Target(self.address.currentText().strip(), user, _path(self.key), token, _path(self.authority))

    def show_server(self, server: SavedServer) -> None:
        self.address.setEditText(server.url)
        self.user.setText(server.user or "")
        self.key.setText(server.key or "")
        self.authority.setText(server.authority or "")
        self.token.clear()  # The token was meant for another server.

    def _recall(self, index: int) -> None:
        if recent := self._hub.settings.servers:
            self.show_server(recent[index])

    def _browsable(self, field: QLineEdit, title: str) -> LayoutItem:
        async def browse() -> None:
            if name := await choose_source(self, title):
                field.setText(name)

        hub = self._hub
        return row(field, IconButton(hub.theme, "folder-open-outline", title, lambda: hub.spawn(browse())))


class ListenDialog(_Form):
    def __init__(self, hub: Hub, parent: QWidget, listener: Listener) -> None:
        super().__init__(hub, parent, "Accept clients", "Listen", self._listen)
        self._listener, last = listener, listener.address
        self.host = _field("Host", LOOPBACK)
        self.host.setText(last.host)
        self.port = spinner("Port", 0, 65535, last.port, zero="any free one")
        self.auth = configure(QCheckBox("Require logins"), checked=last.auth)
        self.origins = _field("Web pages", "None, or origins such as http://localhost:3000")
        self.origins.setText(" ".join(last.origins))
        hint = "NAME=FILE on each line, to list one as a model"
        self.programs = configure(TextField(), accessibleName="Chat programs", placeholderText=hint)
        self.programs.setPlainText("\n".join(f"{name}={path}" for name, path in listener.programs.items()))
        self._add("Host", self.host)
        self._add("Port", self.port)
        self._add("", self.auth)
        self._add("Web pages", self.origins)
        self._add("Programs", self.programs)
        self.note.setText(
            "OpenAI's and Anthropic's clients, scripts and other windows can then use this window's engine, "
            "until it closes. Unless you require logins, anyone with an account on this machine can use it. "
            "A host that other machines can reach always requires logins."
        )
        self.host.setFocus()

    async def _listen(self) -> None:
        lines, words = self.programs.toPlainText().splitlines(), self.origins.text().replace(",", " ").split()
        try:
            origins = tuple(map(http_options.origin, words))
        except ArgumentTypeError as error:
            raise EngineError(f"Web pages: each {error}.") from None
        try:
            named = [
                await asyncio.to_thread(http_options.named_program, line) for line in lines if line.strip()
            ]
        except ArgumentTypeError as error:
            raise EngineError(f"Programs: {str(error).rstrip('.')}.") from None
        if len({*dict(named), *self._hub.session.models}) < len(named) + len(self._hub.session.models):
            raise EngineError("Programs: each needs a name that no other program and no model has.")
        self._listener.programs, host = dict(named), self.host.text().strip() or LOOPBACK
        await self._listener.listen(
            Address(host, int(self.port.value()), self.auth.isChecked(), origins=origins)
        )
