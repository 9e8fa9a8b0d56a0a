"""The Pages panel maps the KV pool and its recurrent states, and shows the selected page and the selected mask."""

import math

import numpy as np
from PySide6.QtWidgets import QWidget

from engine.protocol.commands import ForgetPrefixes
from engine.protocol.values import spelled_size
from workbench.figures.data import ColourBar, Figure, HeatMap
from workbench.state.run_info import RunInfo
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, duration, label, one_line
from workbench.state.traffic.activity import PassRecord, QueueState
from workbench.state.traffic.pools import Happening, Page, PoolState
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import run_column, text_column, title_of
from workbench.ui.panels.pages.grid import PoolMap
from workbench.ui.panels.pages.mask import MaskPicture
from workbench.ui.panels.panel import Panel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.style.theme import GAP, code_font
from workbench.ui.widgets.basic import button, choices, column, plain_label, row, strip
from workbench.ui.widgets.table import Column, Table

_MOST_HOLDERS, _MOST_PAGES = 6, 12
_EXPORTED_ROW = 16  # A figure has this many pages in a row.
_KEY = "Filled to its tokens · green ring: cached · dot: shared · corner: exported · frame: the pass reads it"


def _holder(holder: str | QueueState | RunInfo) -> str:
    if isinstance(holder, str):
        return f"the export {one_line(holder)[:40]!r}"
    return f"#{holder.run.number} {holder.name}" if isinstance(holder, QueueState) else title_of(holder)


def _holders(page: Page, cached: bool) -> str:
    names = [_holder(each) for each in list(page.holders)[:_MOST_HOLDERS]]
    more = f" and {len(page.holders) - len(names)} more" * (len(page.holders) > len(names))
    if not names:
        return (
            "Cached: free, but kept for a prompt that begins with the same tokens" if cached else "Free now"
        )
    return f"Held by {', '.join(names)}{more}"


def _states(pool: PoolState) -> str:
    kept, slots, size = pool.states.total(), pool.info.states, pool.info.state_bytes
    memory = f"{spelled_size(kept * size)} of {spelled_size(slots * size)}"
    return f"Recurrent state: {kept:,} of {slots:,} slots in use · {memory}"


def _about(page: Page, pool: PoolState) -> str:
    kept = pool.states[page.number]
    states = f" · {counted(kept, 'checkpoint')}" * bool(kept)
    holders = _holders(page, page.number in pool.cached)
    return f"Page {page.number} · {page.filled} of {len(page.slots)} slots{states}\n{holders}"


def _text(page: Page) -> str:
    """It may wrap between any two tokens."""
    pieces = (
        slot and slot[0].branch.pieces[slot[0].trace.event.tokens[slot[1]]]
        for slot in page.slots[: page.filled]
    )
    return "\u200b".join("□" if piece is None else label(piece)[:24] for piece in pieces)


def _pages(record: PassRecord) -> str:
    shown = ", ".join(map(str, record.pages[:_MOST_PAGES])) + ", …" * (len(record.pages) > _MOST_PAGES)
    what = (
        f"After the reused pass {record.id}, its context has" if record.reused else f"Pass {record.id} reads"
    )
    return f"{what} {counted(len(record.pages), 'page')}: {shown}"


def _by(record: PassRecord) -> str:
    return f" as pass {record.id}" if record.reused else f" from pass {record.id} on"


def _happening(happening: Happening) -> str:
    return one_line(happening.what) + (_by(happening.record) if happening.record else "")


class PagesPanel(Panel):
    title = "Pages"
    shows_all_runs = True

    def __init__(self, hub: Hub, link: EngineLink) -> None:
        super().__init__(hub)
        self.page: Page | None = None
        self._selection: object = None
        self.model = choices("The model whose pool is shown", (), self.refresh)
        self.map, self.picture = PoolMap(hub.theme), MaskPicture(hub.theme)
        self.about, self.reads = plain_label(wrap=True), plain_label(wrap=True)
        self.text = plain_label(wrap=True)
        self.text.setFont(code_font())
        columns: list[Column[Happening]] = [
            Column("Ago", "", lambda each: duration(max(hub.now - each.time, 0)), 8, lambda each: each.time),
            run_column(hub.theme, lambda each: each.run, characters=4),
            text_column("History", "", _happening, 12, grows=True),
        ]
        self.history = Table(hub.theme, "The page's history", columns)
        self.history.picked_row.connect(
            lambda each: hub.select_evidence(each.run, each.record) if each.record else None
        )
        self.key, self.states = plain_label(role="muted", wrap=True), plain_label(wrap=True)
        self.states.setToolTip(
            "A pass goes on from a checkpoint. Without one, it first replays earlier tokens"
        )
        self.forget_button = button(
            "Forget cached",
            "Empty the prefix cache of every model, so that the next prompt is computed afresh",
            lambda: link.command(ForgetPrefixes()),
        )
        footing = strip(self.key, self.forget_button)
        footing.setStretch(0, 1)
        summary = strip(column(self.about, self.text))
        self._side = QWidget()
        self._side.setMaximumWidth(92 * GAP)
        self._side.setLayout(side := column(summary, self.history, strip(self.reads), strip(self.picture)))
        side.setStretch(1, 1)
        side.setStretch(3, 1)
        pool = column(strip(self.model, self.states), self.map, footing, grow=self.map)
        self.set_content(halves := row(pool, self._side, spacing=0))
        halves.setStretch(0, 3)
        halves.setStretch(1, 2)
        self.setFocusProxy(self.map)
        self.map.picked.connect(lambda page: hub.select_evidence(page.owner or hub.selection.run, page))

    def figure(self) -> Figure | None:
        """A large pool ends with the row of its last page in use."""
        pool = self.hub.shown.traffic.pools[self.model.currentText()]
        kept = [page for page in pool.pages.values() if page.holders or page.number in pool.cached]
        last = max([min(pool.info.pages, 4 * _EXPORTED_ROW), *(page.number for page in kept)])
        rows = math.ceil(last / _EXPORTED_ROW)
        filled = np.full((rows, _EXPORTED_ROW), np.nan)
        for page in kept:
            filled.flat[page.number - 1] = page.filled
        colours = ColourBar("Tokens in the page", "amount", 0, pool.info.page_size)
        starts = [str(1 + number * _EXPORTED_ROW) for number in range(rows)]
        title = f"{self.detail.text()}. Grey pages are free."
        return [HeatMap(filled, "Offset in the row", "First page", colours, (), starts, title)]

    def refresh(self) -> None:
        pools, record = self.hub.shown.traffic.pools, self.hub.record
        if not pools:
            self.show_empty("The KV pool appears here once a model is loaded.")
            return
        if list(pools) != [self.model.itemText(index) for index in range(self.model.count())]:
            self.model.clear()
            self.model.addItems(list(pools))
        self.model.setVisible(len(pools) > 1)
        if self._selection != (selection := (self.hub.selection, self.hub.focus)):
            self._selection, self.page = selection, self._selected_page(pools)
            if record:
                self.model.setCurrentText(record.queue.model)
        pool = pools[self.model.currentText()]
        own = record if record and record.queue.model == pool.info.name else None
        page = self.page if self.page and pool.pages.get(self.page.number) is self.page else None
        self.map.show_pool(pool, page, own.pages if own else ())
        self.about.setText(
            _about(page, pool) if page else "Select a page for its tokens, holders and history."
        )
        self.states.setText(_states(pool))
        self.states.setVisible(bool(pool.info.states))
        self.key.setText(_KEY + " · violet bar: a checkpoint of recurrent state" * bool(pool.info.states))
        self.text.setText(_text(page) if page else "")
        self.history.show_rows(list(page.history)[::-1] if page else [])
        self.reads.setText(_pages(own) if own else "Select a token or a pass for its pages and its mask.")
        self.picture.show_pass(own)
        self.forget_button.setVisible(not self.hub.shown.recording)
        cached = f" · {spare:,} cached" if (spare := pool.spare) else ""
        self.show_content(f"{pool.info.name} · {pool.used:,} of {pool.info.pages:,} pages in use{cached}")

    def _selected_page(self, pools: dict[str, PoolState]) -> Page | None:
        token = self.hub.selection.token
        if isinstance(self.hub.focus, Page):
            return self.hub.focus
        if not (token and token.write):
            return None
        record = RunState.of(token.branch.run).find_pass(token.write.trace.event.pass_id)
        if not (record and (pool := pools.get(record.queue.model))):
            return None
        index = (record.cached + token.write.row) // pool.info.page_size
        return pool.pages.get(record.pages[index]) if index < len(record.pages) else None
