"""Modules that take the place of native parts of the standard library, which the sandbox lacks.

Many pure-Python packages import `bz2`, `lzma` or `ctypes` at their top and hardly ever use them.
"""
