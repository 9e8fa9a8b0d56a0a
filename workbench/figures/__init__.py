"""Draws figures for the page, from plain data. Only `data` and `page` can be imported without matplotlib."""
