"""Owns a run's life: it launches the run, follows it, and answers its calls for tools and modules. It has no Qt.

The command line, `Engine`, the window and the server are adapters on this package.
"""
