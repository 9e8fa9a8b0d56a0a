"""Draws figures for the page, from plain data. `data`, `page`, `ranges` and `titles` need no matplotlib."""
