"""The Server menu: connecting to a server, accepting clients, and the endpoint with its requests."""

from functools import partial

from PySide6.QtWidgets import QMenu

from workbench.ui.panels.runs import RunsPanel
from workbench.ui.shell.debug_menu import Add
from workbench.ui.shell.parts import WindowParts
from workbench.ui.widgets.basic import no_mnemonic


class ServerMenu:
    def __init__(self, window: WindowParts, menu: QMenu, add: Add) -> None:
        self._window = window
        servers, link, requests = window.servers, window.link, window.requests
        add(menu, "Connect to a server…", servers.choose, "")
        self._reconnect = add(menu, "Reconnect", link.start, "")
        self._leave = add(menu, "Use the built-in engine", partial(link.switch, None), "")
        menu.addSeparator()
        self._accept = add(menu, "Accept clients…", servers.accept_clients, "")
        self._stop = add(menu, "Stop accepting clients", link.listener.stop, "")
        menu.addSeparator()
        self._url = add(menu, "Copy the base URL", requests.copy_url, "")
        self._lines = [
            add(menu, "Copy a request for curl", partial(requests.copy_lines, python=False), ""),
            add(menu, "Copy a request for Python", partial(requests.copy_lines, python=True), ""),
        ]
        menu.addSeparator()
        program = requests.program
        self._serve = add(
            menu, "Answer requests with this file", lambda: program.serve(program.candidate), ""
        )
        self._built_in = add(
            menu, "Answer requests with the built-in program", partial(program.serve, None), ""
        )
        menu.addSeparator()
        self._debug = add(menu, "Debug incoming requests", requests.toggle_debugging, "")
        self._debug.setCheckable(True)
        self._open = add(menu, "Open this request as a chat", requests.open_selected, "")
        self._refused = add(menu, "Refused requests…", requests.list_refusals, "")
        window.panel(RunsPanel).tree.addAction(self._open)

    def refresh(self) -> None:
        hub, link, requests = self._window.hub, self._window.link, self._window.requests
        remote, listening, url = bool(link.target), bool(link.listener.url), requests.base_url
        self._reconnect.setEnabled(remote and hub.session.engine == "dead")
        self._leave.setEnabled(remote)
        self._accept.setEnabled(not (remote or listening))
        self._stop.setEnabled(listening)
        self._url.setText("Copy the base URL" + f", {no_mnemonic(url)}" * bool(url))
        for action in (self._url, *self._lines, self._debug):
            action.setEnabled(bool(url))
        self._serve.setEnabled(bool(requests.program.candidate))
        self._built_in.setEnabled(bool(link.listener.stand_in))
        self._debug.setChecked(requests.debugging)
        request = hub.selection.run.top.request if hub.selection.run else None
        self._open.setText(f"Open this request {'in Text' if request and request.raw else 'as a chat'}")
        self._open.setEnabled(bool(request and request.input))
        self._refused.setEnabled(bool(hub.session.refused))
