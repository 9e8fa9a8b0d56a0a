"""The Shared panel lists exports, adapters and the key-value store, which runs share."""

from typing import NamedTuple

from PySide6.QtWidgets import QLineEdit

from engine.protocol.commands import ReadStore, ReleaseExport, WriteStore
from engine.protocol.errors import EngineError
from engine.protocol.spaces import Name
from engine.protocol.values import ResourceKind
from workbench.state.run_info import RunInfo
from workbench.state.spelling import counted, one_line
from workbench.state.traffic.messages import KEPT_KEYS
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, run_column, spelled, text_column
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.panel import Panel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.widgets.basic import (
    TextField,
    button,
    column,
    configure,
    exact_text,
    plain_label,
    row,
    strip,
)
from workbench.ui.widgets.table import Column, Table

Stored = tuple[Name, tuple[str, int]]  # a key, the start of its value, and its length

_LONGEST_EDIT = 100_000


class Holding(NamedTuple):
    """An export; or, without a name, an adapter that a run holds."""

    model: str
    kind: ResourceKind
    name: Name | None
    numbers: list[int]
    run: RunInfo | None


def _name(holding: Holding, viewer: str | None) -> str:
    return f"(adapter {holding.numbers[0]})" if holding.name is None else spelled(holding.name, viewer)


class SharedPanel(Panel):
    title = "Shared"

    def __init__(self, hub: Hub, link: EngineLink) -> None:
        super().__init__(hub)
        self._link = link
        self._chosen: Holding | None = None
        self._listed: object = None
        self._space: str | None = None  # This is the space of the picked key, until its name is edited.
        store_columns: list[Column[Stored]] = [
            text_column("Key in the store", "", lambda each: spelled(each[0], hub.session.user), 16),
            text_column("Value", "", lambda each: one_line(each[1][0]), 12, grows=True),
            count_column("Length", "In characters", lambda each: each[1][1]),
        ]
        origin: Column[Holding] = run_column(hub.theme, lambda each: each.run, characters=14, title="From")
        columns: list[Column[Holding]] = [
            text_column("Export", "", lambda each: _name(each, hub.session.user), 12, grows=True),
            text_column("Kind", "", lambda each: each.kind, 10),
            count_column("Size", "", lambda each: len(each.numbers), 4),
            origin._replace(spare=1),
            Column("Model", "", lambda each: each.model, 16, words=True, spare=2),
        ]
        self.holdings = Table(hub.theme, "Exports and adapters", columns)
        self.store = Table(hub.theme, "The store", store_columns)
        self.holdings.is_marked = lambda each: each == self._chosen
        self.release_button = button(
            "Release", "Those who have imported it keep what they have", self._release
        )
        self._hint = plain_label(role="muted", wrap=True)
        self.key = configure(QLineEdit(), placeholderText="Key", accessibleName="Key")
        self.value = configure(TextField(), placeholderText="Value", accessibleName="Value")
        self.filter = filter_field("Filter the keys")
        self.set_button = button("Set", "", lambda: self._write(exact_text(self.value)))
        self.delete_button = button("Delete", "", lambda: self._write(None))
        left = column(self.holdings, hint := strip(self._hint, self.release_button))
        hint.setStretch(0, 1)
        right = column(
            strip(self.filter),
            self.store,
            strip(self.key, self.set_button, self.delete_button),
            strip(self.value),
        )
        self.set_content(halves := row(left, right))
        halves.setStretch(0, 1)
        halves.setStretch(1, 1)
        self.holdings.picked_row.connect(self._choose)
        self.store.picked_row.connect(lambda each: hub.spawn(self._edit(each)))
        self.store.is_marked = lambda each: each[0] == (self.key.text(), self._space)
        for signal in (self.key.textChanged, link.switched):
            signal.connect(lambda: setattr(self, "_space", None))
        self.filter.textChanged.connect(self.refresh)

    def refresh(self) -> None:
        session = self.hub.shown
        messages, rows = session.traffic.messages, []
        live = not session.recording and session.engine == "ready"
        for name, pool in session.traffic.pools.items():
            rows += [
                Holding(name, kind, key, each.numbers, each.run) for (kind, key), each in pool.exports.items()
            ]
            for number, holders in pool.adapters.items():
                rows += [
                    Holding(name, "adapters", None, [number], run)
                    for run in holders
                    if isinstance(run, RunInfo)
                ]
        self.holdings.show_rows(rows)
        self._chosen = chosen = self._chosen if self._chosen in rows else None
        self.release_button.setEnabled(live and bool(chosen and (chosen.name is not None or chosen.run)))
        self.release_button.setText("Stop its run" if chosen and chosen.name is None else "Release")
        self._hint.setText("" if rows else "Exports, and the adapters that runs hold, are listed here.")
        wanted = self.filter.text().casefold()
        if self._listed != (listed := (messages, messages.store_edition, wanted)):
            self._listed = listed
            entries = messages.store.items()
            self.store.show_rows([entry for entry in entries if wanted in entry[0].text.casefold()])
        for widget in (self.key, self.value, self.set_button, self.delete_button):
            widget.setEnabled(live)
        exports = counted(sum(each.name is not None for each in rows), "export")
        overflowed = messages.store_overflowed
        keys = f"the first {KEPT_KEYS:,} keys" if overflowed else counted(len(messages.store), "key")
        self.show_content(f"{exports} · {keys} in the store")

    def _choose(self, holding: Holding) -> None:
        self._chosen = holding
        self.refresh()

    def _release(self) -> None:
        if (chosen := self._chosen) and chosen.name is not None:
            self._link.command(ReleaseExport(chosen.model, chosen.kind, *chosen.name))
        elif chosen and chosen.run:
            self.hub.stop_requested.emit(chosen.run)

    def _write(self, value: str | None) -> None:
        self._link.command(WriteStore(self.key.text(), value, self._space))

    async def _edit(self, entry: Stored) -> None:
        """Events carry only the start of a value, and setting that would lose the rest."""
        key, (text, length) = entry
        if length > _LONGEST_EDIT:
            self.hub.complain(
                "command",
                f"That value has {length:,} characters, too many to edit here. You can replace or delete it.",
            )
            text = ""
        elif length > len(text) and not self.hub.shown.recording:
            try:
                whole = await self._link.request(ReadStore(*key))
                text = whole or ""
            except EngineError as error:
                self.hub.complain("command", str(error))
                return
        self.key.setText(key.text)
        self._space = key.space
        self.value.setPlainText(text)
        self.store.viewport().update()
