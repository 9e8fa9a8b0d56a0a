"""Shows one page of the manual at a time, and follows its links."""

from collections.abc import Collection
from html import escape

from PySide6.QtCore import QPoint, Qt, QUrl, Signal
from PySide6.QtGui import QDesktopServices, QImage, QResizeEvent, QTextCursor, QTextDocument
from PySide6.QtWidgets import QFrame, QTextBrowser, QTextEdit

from workbench.manual.pages import CODE_ROOT, ROOT, Place, contents
from workbench.manual.rendering import PAGE_SCHEME, PROGRAM_SCHEME, address_of, render
from workbench.ui.editor.highlighting import lex
from workbench.ui.style.theme import GAP, Theme, code_font, tint
from workbench.ui.widgets.basic import configure, single_shot
from workbench.ui.widgets.offsets import Offsets

_MARGIN = 5 * GAP
_STYLE = """
p, li {{ line-height: 118%; }}
p {{ margin-top: 8px; margin-bottom: 8px; }}
h2, h3 {{ margin-top: 22px; margin-bottom: 6px; }}
a {{ color: {accent}; text-decoration: none; }}
code, pre {{ font-family: "{code}"; }}
code {{ background-color: {window}; }}
pre {{ white-space: pre-wrap; margin: 0; }}
table.grid {{ border-collapse: collapse; margin-top: 8px; margin-bottom: 8px; }}
th, td.cell {{ border: 1px solid {border}; padding: 5px; }}
th {{ background-color: {window}; text-align: left; }}
table.code {{ background-color: {window}; margin-top: 8px; margin-bottom: 8px; }}
td.code {{ padding: 8px; }}
p.offer {{ margin-top: 8px; margin-bottom: 0; }}
"""


def _place_of(url: QUrl) -> Place:
    return Place(url.path().lstrip("/"), url.fragment())


class PageView(QTextBrowser):
    arrived = Signal(object)  # It carries the Place that is now shown.
    program_chosen = Signal(str)
    file_chosen = Signal(object)  # It carries the Path of an example that a page links to.

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Page of the manual", openLinks=False)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.document().setDocumentMargin(_MARGIN)
        self._theme = theme
        self._programs: list[str] = []
        self._refit = single_shot(self, 200, self._render_again)
        self.anchorClicked.connect(self._follow)
        self.sourceChanged.connect(lambda _: self.setExtraSelections([]))
        self.sourceChanged.connect(lambda url: self.arrived.emit(_place_of(url)))
        theme.changed.connect(self._render_again)

    @property
    def place(self) -> Place:
        return _place_of(self.source())

    def go_to(self, place: Place, words: Collection[str] = ()) -> None:
        """Shows a place, and marks `words` on its page. A place below a heading has its block marked."""
        url = QUrl(address_of(place))
        self.setSource(url, QTextDocument.ResourceType.HtmlResource)
        self.scrollToAnchor(place.anchor)  # The browser does not scroll if it has this address already.
        start = self._position_of(place.anchor)
        marks = [cursor for word in words for cursor in self._find_all(word)]
        if place.anchor.startswith("line-"):
            marks.append(row := self._cursor_at(start))
            row.movePosition(QTextCursor.MoveOperation.EndOfBlock, QTextCursor.MoveMode.KeepAnchor)
        self._mark(marks)
        first = min((each.position() for each in marks if each.position() >= start), default=start)
        below = self.cursorRect(self._cursor_at(first)).bottom() - self.viewport().height() // 2
        bar = self.verticalScrollBar()
        if below > self.viewport().height() // 3:
            bar.setValue(bar.value() + below)
        elif bar.value() < bar.maximum():
            bar.setValue(bar.value() - _MARGIN)  # The place would otherwise touch the top edge.

    def loadResource(self, kind: int, url: QUrl | str) -> object:
        name = _place_of(QUrl(url)).page
        if kind == QTextDocument.ResourceType.ImageResource.value:
            return self._picture(name)
        colours = vars(self._theme.colours)
        self.document().setDefaultStyleSheet(_STYLE.format(**colours, code=code_font().family()))
        html, self._programs = render(name, self._highlight)
        return html

    def focusNextPrevChild(self, forward: bool) -> bool:
        """Tab goes to the first link in view. Qt goes on from the selection, or else from the page's start."""
        if not (self.textCursor().hasSelection() and self.viewport().rect().intersects(self.cursorRect())):
            edge = self.cursorForPosition(QPoint(0, _MARGIN if forward else self.height() - _MARGIN))
            self.setTextCursor(self._cursor_at(max(edge.position() - 1, 0), edge.position()))
        return super().focusNextPrevChild(forward)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if event.oldSize().width() > 0 and abs(event.size().width() - event.oldSize().width()) > _MARGIN:
            self._refit.start()

    def _picture(self, name: str) -> QImage:
        """Scales a picture to the page's width, since Qt's own scaling makes small text unreadable."""
        picture, ratio = QImage(str(ROOT / name)), self.devicePixelRatioF()
        width = min(picture.width(), self.width() - 3 * _MARGIN)
        picture = picture.scaledToWidth(round(width * ratio), Qt.TransformationMode.SmoothTransformation)
        picture.setDevicePixelRatio(ratio)
        return picture

    def _highlight(self, code: str) -> str:
        lines = []
        for line, spans in zip(code.split("\n"), lex(code), strict=False):
            parts, done, offsets = [], 0, Offsets(line)
            for position, length, colour in spans:
                start, end = offsets.index(position), offsets.index(position + length)
                style = f"color: {getattr(self._theme.colours, colour)}"
                parts += [escape(line[done:start]), f'<span style="{style}">{escape(line[start:end])}</span>']
                done = end
            lines.append("".join([*parts, escape(line[done:])]))
        return "\n".join(lines)

    def _render_again(self) -> None:
        """Keeps the reader's place while the colours or the pictures' sizes change."""
        if not self.source().isEmpty():
            top, marks = self.cursorForPosition(QPoint(0, 0)).position(), self.extraSelections()
            ranges = [(each.cursor.anchor(), each.cursor.position()) for each in marks]
            self.reload()
            self._mark([self._cursor_at(*each) for each in ranges])
            bar = self.verticalScrollBar()
            bar.setValue(bar.value() + self.cursorRect(self._cursor_at(top)).top() if top else 0)

    def _follow(self, url: QUrl) -> None:
        page = _place_of(url).page
        if url.scheme() == PROGRAM_SCHEME:
            self.program_chosen.emit(self._programs[int(page)])
        elif url.scheme() != PAGE_SCHEME:
            QDesktopServices.openUrl(url)
        elif page in contents():
            self.go_to(_place_of(url))
        elif (path := CODE_ROOT / page).is_file():
            self.file_chosen.emit(path)
        else:
            QDesktopServices.openUrl(QUrl.fromLocalFile(path))

    def _cursor_at(self, start: int, end: int | None = None) -> QTextCursor:
        cursor = QTextCursor(self.document())
        cursor.setPosition(start)
        cursor.setPosition(start if end is None else end, QTextCursor.MoveMode.KeepAnchor)
        return cursor

    def _position_of(self, anchor: str) -> int:
        block = self.document().begin()
        while anchor and block.isValid():
            if any(anchor in each.format.anchorNames() for each in block.textFormats()):
                return block.position()
            block = block.next()
        return 0

    def _find_all(self, word: str) -> list[QTextCursor]:
        found, whole = [QTextCursor(self.document())], QTextDocument.FindFlag.FindWholeWords
        while not (cursor := self.document().find(word, found[-1], whole)).isNull():
            found.append(cursor)
        return found[1:]

    def _mark(self, cursors: list[QTextCursor]) -> None:
        selections = []
        for cursor in cursors:
            selections.append(selection := QTextEdit.ExtraSelection())
            selection.cursor = cursor
            selection.format.setBackground(tint(self._theme.colours.paused, 0.35))
        self.setExtraSelections(selections)
