"""The manual's window: the contents or the search's hits on the left, and a page on the right."""

from PySide6.QtCore import QEvent, QObject, QSize, Qt
from PySide6.QtGui import QKeyEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import (
    QApplication,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QSplitter,
    QTreeWidget,
    QTreeWidgetItem,
    QWidget,
)

from workbench.manual.pages import Place, contents, sections
from workbench.manual.search import Hit, search
from workbench.ui.help.page_view import PageView
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    column,
    configure,
    placeholder,
    plain_label,
    strip,
)

_SIZE, _SIDE = QSize(1040, 820), 270
_Key = Qt.Key


def _card(name: str, excerpt: str) -> QWidget:
    title, text, card = ElidedLabel(), plain_label(excerpt, "muted", wrap=True), QWidget()
    title.setText(name)
    title.setStyleSheet("font-weight: 600")
    text.setAlignment(Qt.AlignmentFlag.AlignTop)
    card.setLayout(column(title, text, margin=1, grow=text))
    return card


class ManualWindow(QWidget):
    def __init__(self, hub: Hub, owner: QWidget) -> None:
        super().__init__(owner, Qt.WindowType.Window)
        self._owner = owner
        self._hits: list[Hit] = []
        self._places: dict[QTreeWidgetItem, Place] = {}
        self.page = page = PageView(hub.theme)
        self.query = configure(QLineEdit(), placeholderText="Search (Ctrl+F)", clearButtonEnabled=True)
        self.query.setAccessibleName("Search the manual")
        self.contents = configure(QTreeWidget(), accessibleName="Contents", headerHidden=True, indentation=14)
        self.hits = configure(QListWidget(), accessibleName="Search results")
        self.hits.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.nothing = placeholder("No section has all of these words.")
        back = IconButton(hub.theme, "arrow-left", "Back (Alt+Left)", page.backward)
        forward = IconButton(hub.theme, "arrow-right", "Forward (Alt+Right)", page.forward)
        side, lists = QWidget(), column(self.contents, self.hits, self.nothing)
        side.setLayout(column(strip(back, forward, self.query), lists, grow=lists))
        splitter = configure(QSplitter(), childrenCollapsible=False, handleWidth=1)
        splitter.addWidget(side)
        splitter.addWidget(page)
        splitter.setStretchFactor(1, 1)
        splitter.setSizes([_SIDE, _SIZE.width() - _SIDE])
        self.setLayout(column(splitter))
        self.resize(_SIZE.boundedTo(owner.screen().availableSize() * 0.92))
        self._list_contents()
        self._search()
        for button, available in ((back, page.backwardAvailable), (forward, page.forwardAvailable)):
            button.setEnabled(False)
            available.connect(button.setEnabled)
        self.query.textChanged.connect(self._search)
        self.query.installEventFilter(self)
        self.hits.currentRowChanged.connect(self._show_hit)
        self.contents.currentItemChanged.connect(lambda item, _: page.go_to(self._places[item]))
        self.contents.itemClicked.connect(lambda item, _: page.go_to(self._places[item]))
        for each in (self.query.returnPressed, self.hits.itemActivated, self.contents.itemActivated):
            each.connect(lambda *_: page.setFocus())
        page.arrived.connect(self._follow_page)
        for chosen, opens in (
            (page.program_chosen, hub.source_requested),
            (page.file_chosen, hub.open_requested),
        ):
            chosen.connect(self.leave)
            chosen.connect(opens)
        for keys, act in (
            ("Ctrl+F", self.start_search),
            ("Esc", self.leave),
            ("Shift+F1", self.leave),
            ("Alt+Left", page.backward),
            ("Alt+Right", page.forward),
            ("Ctrl++", page.zoomIn),
            ("Ctrl+=", page.zoomIn),
            ("Ctrl+-", page.zoomOut),
        ):
            QShortcut(QKeySequence(keys), self).activated.connect(act)

    def bring_up(self, place: Place | None = None) -> None:
        """Without a place, the window shows what it showed last."""
        self.show()
        self.raise_()
        self.activateWindow()
        if place:
            self.query.clear()
            self.page.go_to(place)
        self.page.setFocus()

    def start_search(self) -> None:
        self.query.setFocus()
        self.query.selectAll()

    def leave(self) -> None:
        self.hide()
        self._owner.activateWindow()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Up and Down in the search field move through the list below it."""
        pressed = isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress and event.key()
        if pressed in (_Key.Key_Up, _Key.Key_Down):
            return QApplication.sendEvent(self.hits if self._hits else self.contents, event)
        return False

    def _list_contents(self) -> None:
        for page, name in contents().items():
            self._places[top := QTreeWidgetItem(self.contents, [name])] = Place(page)
            for section in sections(page):
                if section.level == 2:
                    self._places[QTreeWidgetItem(top, [section.title])] = section.place

    def _search(self) -> None:
        searching, self._hits = bool(self.query.text().strip()), []
        self.hits.clear()
        self._hits = search(self.query.text())
        for section, excerpt, _ in self._hits:
            name = contents()[section.place.page] + f" › {section.title}" * (section.level > 1)
            item = QListWidgetItem(self.hits)
            item.setData(Qt.ItemDataRole.AccessibleTextRole, name)
            self.hits.setItemWidget(item, card := _card(name, excerpt))
            item.setSizeHint(QSize(0, 3 * card.fontMetrics().lineSpacing() + 4 * GAP))
        self.contents.setVisible(not searching)
        self.hits.setVisible(bool(self._hits))
        self.nothing.setVisible(searching and not self._hits)
        self.hits.setCurrentRow(0)

    def _show_hit(self, row: int) -> None:
        if 0 <= row < len(self._hits):
            self.page.go_to(self._hits[row].section.place, self._hits[row].words)

    def _follow_page(self, place: Place) -> None:
        """Selects the page or section in the contents, without going there again."""
        items = {each: item for item, each in self._places.items()}
        self.setWindowTitle(f"{contents()[place.page]} – Pie Workbench manual")
        self.contents.blockSignals(True)
        self.contents.setCurrentItem(items.get(place) or items[Place(place.page)])
        self.contents.blockSignals(False)
