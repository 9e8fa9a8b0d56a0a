"""Finding an example."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QTextDocumentFragment

from inferlets import GALLERY
from workbench.state.workspace import gallery
from workbench.ui.panels.library import LibraryPanel

DOCSTRINGS = {"chat": "Talk, without a beam or <b>tags</b>.", "jacobi": "Guess many\ntokens at once."}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A full gallery but for the group Training, with one file that is in no group."""
    names = [name for group, names in GALLERY.items() if group != "Training" for name in names] + ["stray"]
    files = {name: tmp_path / f"{name}.py" for name in sorted(names)}
    for name, path in files.items():
        path.write_text(f'"""{DOCSTRINGS.get(name, "An idea.")}"""\ntype Newer[T] = list[T]\n')
    monkeypatch.setattr(gallery, "examples", lambda: dict(files))
    return files


def listed(tree):
    groups = map(tree.topLevelItem, range(tree.topLevelItemCount()))
    return {
        group.text(0): [group.child(row).text(0).removesuffix(".py") for row in range(group.childCount())]
        for group in groups
    }


def find(tree, text):
    return tree.findItems(text, Qt.MatchFlag.MatchRecursive)[0]


def test_groups_follow_the_gallery_fold_and_leave_my_files_in_sight(open_window, files, tmp_path):
    (tmp_path / "mine.py").write_text("")
    user = open_window(files=[tmp_path / "mine.py"])
    user.fill_laptop_screen()
    user.command("View: Reset this layout")
    tree = user.window.panel(LibraryPanel).tree
    expected = {group: names for group, names in GALLERY.items() if group != "Training"} | {
        "Other": ["stray"]
    }
    user.wait(lambda: list(listed(tree).items()) == [("My files", ["mine"]), *expected.items()])
    for text in ("mine.py", "completion.py", "Other"):
        assert tree.viewport().rect().contains(tree.visualItemRect(find(tree, text)).center())
    actions = user.window.commands.actions
    assert [name for name in actions if name.startswith("Open example")] == [
        f"Open example: {name}.py" for names in expected.values() for name in names
    ]
    user.wait(
        lambda: (
            QTextDocumentFragment.fromHtml(find(tree, "chat.py").toolTip(0)).toPlainText()
            == DOCSTRINGS["chat"]
        )
    )

    for text in ("Basics", "Speed", "jacobi.py"):
        user.click(tree.viewport(), tree.visualItemRect(find(tree, text)).center())
    user.wait(lambda: user.editor.name == "jacobi.py")
    user.window.close()
    tree = open_window().window.panel(LibraryPanel).tree
    assert [name for name in listed(tree) if find(tree, name).isExpanded()] == ["My files", "Speed"]


def test_search_goes_by_name_group_and_docstring_and_enter_opens_the_first_match(open_window, files):
    user = open_window()
    panel = user.window.panel(LibraryPanel)
    user.wait(lambda: user.editor and "Talk" in find(panel.tree, "chat.py").toolTip(0))
    for query, expected in (
        ("MANY tokens", {"Speed": ["jacobi"]}),
        ("agents", {"Agents": GALLERY["Agents"]}),
        ("best-of-n", {"Search": ["best_of_n"]}),
        ("zzz", {"Nothing matches": []}),
    ):
        user.qtbot.keyClicks(panel.query, query)
        assert listed(panel.tree) == expected
        user.press(panel.query, Qt.Key.Key_Escape)
    assert not find(panel.tree, "Agents").isExpanded()

    user.qtbot.keyClicks(panel.query, "beam\r")
    assert list(listed(panel.tree).items()) == [("Search", ["beam_search"]), ("Basics", ["chat"])]
    user.wait(lambda: user.editor.name == "beam_search.py")
    user.press(panel.query, Qt.Key.Key_Down)
    user.press(panel.query, Qt.Key.Key_Return)
    user.wait(lambda: user.editor.name == "chat.py")
