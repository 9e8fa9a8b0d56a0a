"""Launches runs, follows them, and answers their calls for tools and modules.

The command line, `Engine`, the window and the server are adapters on this package. It has no Qt.
"""
