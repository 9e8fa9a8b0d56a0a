"""Searches the manual's sections, with SQLite's full-text index."""

import re
import sqlite3
from functools import cache
from typing import NamedTuple

from workbench.manual.pages import Section, contents, sections

_MOST_HITS, _MOST_WORDS = 40, 16
_OPEN, _CLOSE = "\x02", "\x03"
_MARKED = re.compile(f"{_OPEN}(.*?){_CLOSE}")
# A word counts most in a section's title, and then in its page's name. The SDK's page counts more,
# since it defines what other pages mention. The changelog comes last.
_QUERY = f"""
    SELECT rowid, snippet(manual, 2, '', '', '…', 10),
        highlight(manual, 1, '{_OPEN}', '{_CLOSE}') || highlight(manual, 2, '{_OPEN}', '{_CLOSE}')
    FROM manual WHERE manual MATCH ?
    ORDER BY page = 'Changelog', bm25(manual, 3, 8, 1) * (1 + (page = 'The SDK') / 5.0) LIMIT {_MOST_HITS}
"""


class Hit(NamedTuple):
    section: Section
    excerpt: str
    words: frozenset[str]  # These are the matches as the section spells them.


@cache
def _index() -> tuple[sqlite3.Connection, list[Section]]:
    found = [section for page in contents() for section in sections(page)]
    database = sqlite3.connect(":memory:")
    database.execute("CREATE VIRTUAL TABLE manual USING fts5(page, title, text, tokenize = porter)")
    database.executemany(
        "INSERT INTO manual (rowid, page, title, text) VALUES (?, ?, ?, ?)",
        [(row, contents()[each.place.page], each.title, each.text) for row, each in enumerate(found)],
    )
    return database, found


def search(query: str) -> list[Hit]:
    """Returns the sections that have every word of the query, best first. The last word may be unfinished."""
    words = re.findall(r"\w+", query)[:_MOST_WORDS]
    if not words:
        return []
    database, found = _index()
    # The quotes keep a word such as NOT from being an operator.
    rows = database.execute(_QUERY, [" ".join(f'"{word}"' for word in words) + "*"])
    return [Hit(found[row], excerpt, frozenset(_MARKED.findall(text))) for row, excerpt, text in rows]
