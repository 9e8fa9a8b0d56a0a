"""Draws figures for the page, from plain data. Only `data`, `page` and `titles` can be imported without matplotlib."""
