"""The window: one module or package per panel."""

import builtins

import PySide6.QtCore  # noqa: F401

# For `from __feature__`, which we do not use, PySide reads the source of every module that is imported after it.
builtins.__import__ = getattr(builtins, "__orig_import__", builtins.__import__)
