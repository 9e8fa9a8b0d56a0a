"""Holds what the window shows and remembers. Nothing here imports Qt."""
