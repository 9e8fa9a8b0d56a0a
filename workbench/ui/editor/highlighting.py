"""Colours Python syntax. It lexes whole documents, since one line does not show whether it is in a string."""

import asyncio

from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer
from pygments.token import Token, is_token_subtype
from PySide6.QtGui import QColor, QSyntaxHighlighter
from PySide6.QtWidgets import QPlainTextEdit

from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import single_shot

Span = tuple[int, int, str]  # start and length in UTF-16 units, and the name of a theme colour

_LONGEST = 300_000  # characters; beyond this, lexing at each pause would make typing lag
_COLOURS = (
    (Token.Comment, "muted"),
    (Token.Keyword.Constant, "number"),
    (Token.Keyword, "keyword"),
    (Token.Operator.Word, "keyword"),
    (Token.String.Interpol, "number"),
    (Token.String, "string"),
    (Token.Number, "number"),
    (Token.Name.Function, "accent"),
    (Token.Name.Class, "accent"),
    (Token.Name.Decorator, "accent"),
    (Token.Name.Builtin, "accent"),
    (Token.Name.Exception, "accent"),
)


def qt_length(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def lex(text: str, lexer: Lexer | None = None) -> list[list[Span]]:
    """Returns the coloured spans of each line. The language is Python unless a `lexer` is given."""
    lines: list[list[Span]] = [[]]
    offset = 0
    for _, kind, value in (lexer or PythonLexer()).get_tokens_unprocessed(text + "\n"):
        colour = next((name for family, name in _COLOURS if is_token_subtype(kind, family)), None)
        for index, part in enumerate(value.split("\n")):
            if index:
                lines.append([])
                offset = 0
            length = qt_length(part)
            if colour and length:
                lines[-1].append((offset, length, colour))
            offset += length
    return lines


class Highlighter(QSyntaxHighlighter):
    def __init__(self, hub: Hub, editor: QPlainTextEdit) -> None:
        super().__init__(editor.document())
        self._hub = hub
        self._lines: list[list[Span]] = []
        self._lexing: asyncio.Task[None] | None = None
        self._pause = single_shot(editor, 30, self._start)
        self._editor = editor
        editor.document().contentsChange.connect(self._on_edit)
        hub.theme.changed.connect(self.rehighlight)

    def highlightBlock(self, _: str) -> None:
        number = self.currentBlock().blockNumber()
        for start, length, colour in self._lines[number] if number < len(self._lines) else ():
            self.setFormat(start, length, QColor(getattr(self._hub.theme.colours, colour)))

    def stop(self) -> None:
        self._pause.stop()
        if self._lexing:
            self._lexing.cancel()

    def _on_edit(self, position: int, _removed: int, added: int) -> None:
        """Keep `_lines` aligned with the blocks, so that only changed lines are painted again."""
        document = self._editor.document()
        first = document.findBlock(position).blockNumber()
        last = document.findBlock(min(position + added, document.characterCount() - 1)).blockNumber()
        growth = document.blockCount() - len(self._lines)
        if growth or last > first:
            self._lines[first : last + 1 - growth] = [[(0, 0, "text")] for _ in range(first, last + 1)]
        self.stop()
        self._pause.start()

    def _start(self) -> None:
        self._lexing = self._hub.spawn(self._relex())

    async def _relex(self) -> None:
        document = self._editor.document()
        text = document.toRawText().replace("\u2029", "\n")
        count = document.blockCount()
        lines = (await asyncio.to_thread(lex, text))[:count] if len(text) <= _LONGEST else [[]] * count
        old, self._lines = self._lines, lines
        for number, spans in enumerate(lines):
            if spans != (old[number] if number < len(old) else None) and len(text) <= _LONGEST:
                self.rehighlightBlock(document.findBlockByNumber(number))
