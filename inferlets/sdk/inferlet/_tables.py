"""Text and tables, as people save them."""

import csv
import io
from typing import Any


def decode(name: str, data: bytes) -> str:
    return data.decode("utf-8-sig")


def rows(name: str, text: str) -> list[dict[str, Any]]:
    return list(csv.DictReader(io.StringIO(text, newline="")))
