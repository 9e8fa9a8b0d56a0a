"""Components in the window."""

import shutil

from benchmarks.components import python_component, python_example
from tests.engine.api.pie.support import CURRENT, GUESTS
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.launch import LaunchPanel


def type_arguments(user, text):
    user.wait(lambda: user.window.panel(LaunchPanel).fields.get("arguments")).setPlainText(text)


def test_a_component_opens_runs_shows_its_distributions_and_is_never_overwritten(
    open_window, exact_gguf, tmp_path
):
    path = shutil.copy(python_example(), tmp_path / "story.WASM")
    user = open_window(exact_gguf, [path])
    user.wait(lambda: "import inferlet:core/forward" in user.editor.text)
    type_arguments(user, "'Once upon a' 6")
    run = user.run()
    assert (run.status, run.tree.generated) == ("finished", 6)
    assert "⇒ Once upon a" in user.console.log.toPlainText()
    user.click_token(token := run.tree.branches[0].tokens[3])
    assert user.window.panel(DistributionPanel).token is token

    text = user.editor.text
    user.qtbot.keyClicks(user.editor, "x\t")
    assert (user.editor.text, user.window.commands.actions["File: Save"].isEnabled()) == (text, False)
    user.window.quit()
    again = open_window()
    assert again.editor.is_component
    assert path.read_bytes() == python_example().read_bytes()


def test_what_is_wrong_with_a_component_or_its_arguments_is_said(open_window, exact_gguf, tmp_path):
    (path := tmp_path / "a.wasm").write_bytes(b"\0asm\1\0\0\0")
    user = open_window(exact_gguf, [path])
    user.wait(lambda: "core WebAssembly module" in user.editor.text)
    shutil.copy(python_example(), path)
    type_arguments(user, "it's")
    user.command("Run: Run")
    user.wait(lambda: "no closing quotation" in user.banner("run").text.text())


def test_a_file_goes_to_a_run_as_a_blob_and_a_blob_can_be_saved(open_window, exact_gguf, tmp_path):
    (tmp_path / "in").write_bytes(b"\0\xff!")
    user = open_window(exact_gguf, [python_component(GUESTS, *CURRENT)])
    type_arguments(user, "'message.send_blob(wait(message.receive_blob()).get())' {}")
    user.start_run()
    user.wait(lambda: "waiting for a blob" in user.console.input.placeholderText())
    user.click(user.console.attach)
    user.choose_file(tmp_path / "in")
    log = user.console.log
    user.wait(lambda: "Finished" in log.toPlainText())
    assert "› a blob of 3 bytes\n← a blob of 3 bytes  Save…\n" in log.toPlainText()
    link = log.document().find("ve…")
    link.setPosition(link.selectionStart())
    log.setTextCursor(link)
    user.click(log.viewport(), log.cursorRect(link).center())
    user.choose_file(tmp_path / "out")
    user.wait((tmp_path / "out").exists)
    assert (tmp_path / "out").read_bytes() == b"\0\xff!"
