"""`--chat-template`, among the options that the commands share."""

import argparse
from types import SimpleNamespace

import pytest

from workbench.options import add_engine_options, loads
from workbench.state.workspace import reproduction


def parsed(*words):
    add_engine_options(parser := argparse.ArgumentParser(), "")
    return loads(parser.parse_args(map(str, words)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_model_gets_the_files_text(tmp_path, encoding):
    (file := tmp_path / "t.jinja").write_bytes("é\r\n{{ a }}".encode(encoding))
    found = parsed("--model", "a", "--model", "b", "--chat-template", file)
    assert [load.options.chat_template for load in found] == ["é\n{{ a }}"] * 2


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "Cannot read the chat template file"), (b"\xe9", "not UTF-8"), (b" ", "is empty")],
)
def test_an_unusable_file_is_refused_by_name(tmp_path, capsys, data, message):
    file = tmp_path / "t.jinja"
    if data:
        file.write_bytes(data)
    with pytest.raises(SystemExit):
        parsed("--chat-template", file)
    error = capsys.readouterr().err
    assert message in error
    assert "t.jinja" in error


def test_a_copied_command_keeps_the_template(tmp_path, monkeypatch):
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(tmp_path))
    (file := tmp_path / "t.jinja").write_text("{{ a }}")
    (load,) = parsed("--model", "a", "--chat-template", file)
    file.unlink()
    assert parsed(*reproduction._engine_words([SimpleNamespace(source="a", options=load.options)])) == [load]
