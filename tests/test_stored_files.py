"""Source files and settings on disk."""

import os

import pytest

from workbench.state.workspace import documents
from workbench.state.workspace.settings import Settings, SettingsStore

TEXT = "x = 'é'\n\ty = 2\n"


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
        lambda text: ("# coding: cp1252\n" + text).encode("cp1252"),
    ],
)
def test_saving_keeps_the_files_form_mode_and_link(tmp_path, form):
    target, link = tmp_path / "target.py", tmp_path / "link.py"
    target.write_bytes(form(TEXT))
    target.chmod(0o750)
    link.symlink_to(target)
    stored = documents.load(link)
    documents.save(link, stored.text + "z = 'ü'\n", stored.form, stored.digest)
    assert target.read_bytes() == form(TEXT + "z = 'ü'\n")
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o750)


def test_a_save_that_fails_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path, original = tmp_path / "a.py", b"# coding: latin-1\nx = 1\n"
    path.write_bytes(original)
    stored = documents.load(path)
    with pytest.raises(ValueError, match="line 3 holds '中', which iso-8859-1 cannot store"):
        documents.save(path, stored.text + "中", stored.form, stored.digest)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        documents.save(path, "new", stored.form, stored.digest)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [original]


def test_a_line_is_followed_through_edits():
    old, new = "a\nb\nc\nd", "new\na\nc\nd!"
    assert [documents.moved_line(old, new, line) for line in (1, 2, 3, 4)] == [2, None, 3, 4]


@pytest.mark.parametrize(
    ("content", "reason"), [("{", "could not be read"), ('{"version": 99}', "format 99")]
)
def test_unusable_settings_are_set_aside_not_overwritten(home, content, reason):
    (home / "config").mkdir()
    (home / "config" / "window.json").write_text(content)
    settings, note = SettingsStore().load()
    (kept,) = (home / "config").glob("*.json")
    assert (settings, kept.read_text()) == (Settings(), content)
    assert reason in note
    assert kept.name in note
