"""The Help menu."""

import importlib.metadata

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QDialog, QLabel, QPushButton


def test_about_gives_the_versions_and_its_button_copies_the_diagnostics(open_window, tiny):
    user = open_window(tiny)
    user.wait(lambda: user.session.models)
    QGuiApplication.clipboard().clear()
    user.command("Help: About Pie Workbench")
    dialog = user.dialog(QDialog)
    shown = [label.text() for label in dialog.findChildren(QLabel)]
    assert shown[shown.index("wasmtime") + 1] == importlib.metadata.version("wasmtime")
    user.click(next(each for each in dialog.findChildren(QPushButton) if each.text() == "Copy diagnostics"))
    copied = user.wait(QGuiApplication.clipboard().text)
    for line in ("llama-cpp-python: ", "Backend: llama.cpp", "Engine: built in, ready", "tiny.gguf: llama"):
        assert line in copied
