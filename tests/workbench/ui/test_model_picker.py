from tests.model_stores import in_ollama, move_home, stub


def test_the_picker_offers_other_tools_models(open_window, home, tmp_path, monkeypatch, quantized_gguf):
    move_home(monkeypatch, home)
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(home))  # whose cache has the runner
    (home / ".lmstudio" / "models").mkdir(parents=True)
    (home / ".lmstudio" / "models" / "small.gguf").symlink_to(quantized_gguf)
    theirs = stub(tmp_path / "oss.gguf", "gptoss").read_bytes()
    in_ollama(home / "ollama", "registry.ollama.ai/library/gpt-oss/20b", model=theirs)
    user = open_window()
    user.wait(lambda: user.window.models.stored)
    picker = user.window.commands.picker
    picker.menu().aboutToShow.emit()
    places = {menu.title(): menu.actions() for menu in picker.menu().findChildren(type(picker.menu()))}
    (refused,), (small,) = places["Ollama"], places["LM Studio"]
    assert (refused.text(), refused.isEnabled()) == (
        "gpt-oss:20b (in a layout that only Ollama can load)",
        False,
    )
    small.trigger()
    user.wait(lambda: picker.text() == "small")
