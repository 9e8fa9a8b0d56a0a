"""The page that searches Hugging Face, and shows a repository's models before any is downloaded."""

from dataclasses import replace
from functools import partial

from PySide6.QtCore import Signal, SignalInstance
from PySide6.QtWidgets import QLineEdit, QWidget

from engine.protocol.commands import ListRepository, SearchHub
from engine.protocol.hub_names import HubName
from engine.protocol.hub_values import FIT_TOKENS, HubListing, HubModel, HubRepository
from engine.protocol.values import spelled_size
from workbench.ui.hub import Hub
from workbench.ui.model_manager.sheet import Sheet
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.models import Models
from workbench.ui.services.pending_query import Inquiry
from workbench.ui.widgets.basic import ElidedLabel, column, configure, placeholder, plain_label, push, row
from workbench.ui.widgets.table import Column, Table

_INVITATION = (
    "Search for a model by words of its name, such as qwen 4b gguf.\n"
    "Or paste owner/repo, owner/repo:QUANT, or the URL of a repository or a file."
)
_FITS = {
    "yes": "fits the memory",
    "tight": "fits only if other models or programs give up some memory",
    "no": "is too large for the memory",
}


def _verdict(model: HubModel) -> str:
    if model.problem:
        return model.problem
    if model.facts:
        return f"Its header shows a model that Pie Workbench can load. It {_FITS[model.fit]}."
    kind = "" if model.file else f"This downloads the safetensors, and converts them to {model.name}. "
    return f"{kind}By its weights alone, it {_FITS[model.fit]}."


class SearchPage(QWidget):
    download_requested = Signal(str)
    load_requested = Signal(str)

    def __init__(self, hub: Hub, link: EngineLink, models: Models) -> None:
        super().__init__()
        self._hub, self._link, self._models = hub, link, models
        self._search, self._listing = Inquiry[list[HubRepository]](hub), Inquiry[HubListing](hub)
        self._text = ""  # This was searched for.
        self._repository: HubRepository | None = None
        self._model: HubModel | None = None
        self._stored: set[str] = set()
        self.field = QLineEdit(placeholderText="Words, owner/repo or a URL", clearButtonEnabled=True)
        configure(self.field, accessibleName="Search Hugging Face", acceptDrops=False)
        self.field.returnPressed.connect(self._begin)
        self.start = push("Search", "Search Hugging Face", self._begin)
        self.stop = push("Stop", "Stop asking Hugging Face", self.cancel)
        self.repositories, self.files = self._make_repositories(), self._make_files()
        self.no_repositories, self.no_files = placeholder(), placeholder()
        self.file = ElidedLabel("heading")
        self.problem, self.verdict = (
            plain_label(role="error", wrap=True, selectable=True),
            plain_label(wrap=True),
        )
        self.sheet = Sheet("Size", "Quantization")
        tip = "Download it, and load it in place of the loaded models"
        self.load = push("Load", tip, partial(self._request, self.load_requested))
        self.load.setObjectName("primary")
        tip = "Download and convert it, without loading it"
        self.download = push("Download", tip, partial(self._request, self.download_requested))
        self._arrange()
        self.setFocusProxy(self.field)
        link.switched.connect(self._forget)  # What fits one machine may not fit another.

    def _make_repositories(self) -> Table[HubRepository]:
        columns: list[Column[HubRepository]] = [
            Column("Repository", "Its name", lambda each: each.id, 24, grows=True, words=True, ends=True),
            Column("Files", "A gated one needs HF_TOKEN", lambda each: each.kind, 18, words=True, spare=1),
            Column(
                "Downloads",
                "In the last 30 days",
                lambda each: f"{each.downloads:,}",
                10,
                lambda each: each.downloads,
            ),
        ]
        table = Table(self._hub.theme, "Repositories", columns)
        table.is_marked = lambda each: each == self._repository
        table.describe = lambda each: each.id
        table.picked_row.connect(self._open)
        return table

    def _make_files(self) -> Table[HubModel]:
        def name(model: HubModel) -> str:
            return model.name if model.file else f"{model.name}, from safetensors"

        def memory(model: HubModel) -> str:
            return "" if model.problem else spelled_size(model.memory)

        def state(model: HubModel) -> str:
            return model.verdict + ", stored" * (model.source in self._stored)

        def mark(model: HubModel) -> str | None:
            colours = self._hub.theme.colours
            marks = {"yes": colours.success, "tight": colours.warning, "no": colours.error}
            return None if model.problem else marks[model.fit]

        pool = f"With a pool of {FIT_TOKENS:,} tokens"
        columns: list[Column[HubModel]] = [
            Column("Model", "Its quantization, or its file", name, 20, grows=True, words=True, ends=True),
            Column(
                "Size", "Of the download", lambda each: spelled_size(each.size), 9, lambda each: each.size
            ),
            Column("Memory", pool, memory, 9, lambda each: each.memory, spare=1),
            Column("State", "Whether it loads, and fits the memory", state, 18, words=True, colour=mark),
        ]
        table = Table(self._hub.theme, "Models of the repository", columns)
        table.is_marked = lambda model: model == self._model
        table.is_faint = lambda model: bool(model.problem)
        table.describe = lambda model: model.source
        table.picked_row.connect(self._choose)
        table.moved_to_row.connect(self._choose)
        return table

    def _arrange(self) -> None:
        actions = row(self.load, self.download)
        actions.addStretch()
        self._chosen, self._right = QWidget(), QWidget()
        self._chosen.setLayout(column(self.file, self.verdict, self.sheet, actions, spacing=2))
        right = column(self.files, self.no_files, self.problem, self._chosen, spacing=2, grow=self.files)
        right.setStretchFactor(self.no_files, 1)
        self._right.setLayout(right)
        halves = row(column(self.repositories, self.no_repositories), self._right, spacing=4)
        halves.setStretch(0, 1)
        halves.setStretch(1, 1)
        self.setLayout(column(row(self.field, self.start, self.stop), halves, spacing=2, grow=halves))

    def cancel(self) -> None:
        """Ends the questions that are under way, and keeps the answers."""
        for inquiry in (self._search, self._listing):
            if inquiry.busy:
                inquiry.cancel()
        self._hub.touch()

    def _forget(self) -> None:
        for inquiry in (self._search, self._listing):
            inquiry.cancel()
        self._repository = self._model = None

    def _begin(self) -> None:
        self._forget()
        self._text = self.field.text().strip()
        if self._text:
            self._link.start()
            self._search.ask(self._text, self._find)
        self.refresh()

    async def _find(self) -> list[HubRepository]:
        found = await self._link.request(SearchHub(self._text))
        self.repositories.scrollToTop()
        if len(found) == 1:
            self._open(found[0])
        return found

    def _open(self, repository: HubRepository) -> None:
        if repository != self._repository or not (self._listing.busy or self._listing.answer):
            self._repository, self._model = repository, None
            # A pasted name may have a revision, and a quantization or a file.
            name = replace(HubName.parse(self._text) or HubName(""), id=repository.id)
            self._listing.cancel()
            self._listing.ask(name, partial(self._link.request, ListRepository(str(name))))
        self.refresh()

    def _choose(self, model: HubModel) -> None:
        self._model = model
        self.refresh()

    def _request(self, signal: SignalInstance) -> None:
        if self._model:
            signal.emit(self._model.source)

    def refresh(self) -> None:
        search, found = self._search, self._search.answer or []
        self.start.setVisible(not (asking := search.busy or self._listing.busy))
        self.stop.setVisible(asking)
        self.repositories.show_rows(found)
        self.repositories.setVisible(bool(found))
        self.no_repositories.setVisible(not found)
        if search.busy or search.problem:
            self.no_repositories.setText(str(search.problem or "Asking Hugging Face…"))
        else:
            nothing = f"No language model on Hugging Face has “{self._text}” in its name."
            self.no_repositories.setText(_INVITATION if search.answer is None else nothing)
        self._right.setVisible(bool(found))
        self._show_listing(self._listing.answer)

    def _show_listing(self, listing: HubListing | None) -> None:
        self.problem.setText((listing and listing.problem) or "")
        self.problem.setVisible(bool(self.problem.text()))
        ready = (model for model in self._models.stored if not (model.unconverted or model.problem))
        self._stored = {name for model in ready for name in (model.source, *model.aliases)}
        self.files.show_rows(listing.models if listing else [])
        self.files.setVisible(bool(listing))
        self.no_files.setVisible(not listing)
        waiting = "Reading the start of each of its files…" if self._listing.busy else None
        self.no_files.setText(
            str(self._listing.problem or waiting or "Click a repository to see its models.")
        )
        if listing and not self._model:
            meant = [model for model in listing.models if model.source == listing.meant]
            self._model = next(iter(meant or listing.models[: len(listing.models) == 1]), None)
            if self._model:
                self.files.put_cursor(self._model)
        self._chosen.setVisible(bool(listing and self._model))
        if listing and (model := self._model):
            self.file.setText(model.file or model.source)
            self.verdict.setText(_verdict(model))
            self.sheet.show_facts(model.facts)
            usable = not (model.problem or self._models.loading or self._models.pulling)
            self.load.setEnabled(usable)
            self.download.setEnabled(usable and model.source not in self._stored)
