import psutil
import pytest
from PySide6.QtWidgets import QMessageBox

from engine.models.prepare import prepare
from engine.protocol.values import ModelOptions
from tests import tiny_models
from tests.model_stores import move_home, stub
from tests.ui.conftest import cells
from workbench.state.model_options import OptionsByModel
from workbench.state.settings import ModelSettings, Settings, SettingsStore


def test_flags_come_before_a_models_settings_and_are_not_kept():
    settings = Settings(model_settings={"a/b": ModelSettings(kv_tokens=64, kv_type="q8_0", threads=3)})
    options = OptionsByModel(settings, ModelOptions(threads=1), given={"kv_type"})
    assert options.of("a/b:Q8_0") == ModelOptions(64, "f16", 1)
    options.keep("a/b", ModelOptions(128, "f16", 1))
    assert settings.model_settings == {"a/b": ModelSettings(128, "q8_0", 3)}


@pytest.fixture
def folder(hub, home, tmp_path, monkeypatch):
    """It holds a GGUF file, and the hub the same model as `us/tiny`."""
    shared = (home / "cache").resolve()
    (home / "cache").unlink()
    (home / "cache").mkdir()
    (shared / "runners").mkdir(exist_ok=True)
    (home / "cache" / "runners").symlink_to(shared / "runners")
    move_home(monkeypatch, home)
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(home))
    monkeypatch.setattr("tests.ui.conftest.OPTIONS", ModelOptions())
    tiny_models.save(tmp_path / "tiny", tiny_models.byte_level())
    folder = tmp_path / "mine"
    stub(folder / "bare.gguf")
    prepare(f"{tmp_path / 'tiny'}:F32", lambda *_, **__: None).rename(folder / "tiny.gguf")
    hub.repositories["us/tiny"] = {"tiny-F32.gguf": (folder / "tiny.gguf").read_bytes()}
    return folder


def test_models_are_found_set_up_loaded_unloaded_and_removed(open_window, folder):
    user = open_window()
    user.wait(lambda: user.session.engine == "ready")
    user.command("Model: Manage models…")
    manager = user.window.commands.manager
    details, table, loaded = manager.details, manager.table, user.session.models

    def press(button):
        user.wait(lambda: button.isVisible() and button.isEnabled())
        button.click()

    def choose(source):
        user.click_row(table, [model.source for model in table.rows].index(str(source)))

    def is_mapped(file):
        return any(each.path == str(file) for each in psutil.Process(user.window.link.pid).memory_maps())

    press(manager.add_folder)
    user.choose_file(folder)
    user.wait(lambda: cells(table, "Model") == ["bare", "tiny"])
    user.wait(lambda: "gives no single block_count" in details.problem.text())
    choose(folder / "tiny.gguf")
    user.wait(lambda: details.facts)
    assert [details.values[name].text() for name in ("Architecture", "Quantization")] == [
        "llama, 2 layers",
        "F32",
    ]
    assert details.template.toPlainText() == tiny_models.TEMPLATE
    details.form.kv_tokens.setValue(496)
    user.pick(details.form.kv_type, "f32")
    details.form.gpu_layers.setValue(2)
    user.wait(lambda: details.facts.pool == 512 * 2 * 2 * 128 * 4)  # cells, layers, heads, K and V, bytes

    press(manager.load)
    model = user.wait(lambda: loaded.get("tiny"))
    assert model.pages == 31
    if model.device == "CPU":
        assert "finds no GPU" in user.banner("model tiny").text.text()
    user.wait(lambda: details.prompt.toPlainText().startswith("<s>[user] Hello!</s>[assistant] Hello."))
    details.template.setPlainText("{% for %}")
    user.wait(lambda: "template is broken (line 1" in details.prompt_note.text())
    details.template.setPlainText(template := "<b>{{ messages[-1].content }}")
    user.wait(lambda: details.prompt.toPlainText() == "<s><b>Why is the sky blue?")
    press(manager.reload)
    user.wait(lambda: user.session.loads == 2 and not user.window.models.loading)
    run = user.run(
        "import inferlet\nasync def main():\n    ctx = inferlet.Context()\n    ctx.user('Hi')\n"
        "    await ctx.generate(max_tokens=1)\n"
    )
    assert b"".join(token.piece for token in run.branches[0].tokens).startswith(b"<s><b>Hi")

    manager.repository.setText("us/tiny")
    user.pick(manager.quantization, "F32")
    press(manager.pull)
    user.wait(lambda: details.source.text() == "us/tiny:F32" and details.facts)
    press(manager.beside)
    user.wait(lambda: list(loaded) == ["tiny", "tiny-2"])
    press(manager.unload)
    press(manager.remove)
    user.wait(lambda: manager.findChild(QMessageBox)).button(QMessageBox.StandardButton.Yes).click()
    user.wait(lambda: cells(table, "State") == ["", "loaded"])

    assert is_mapped(folder / "tiny.gguf")
    choose(folder / "tiny.gguf")
    press(manager.unload)
    user.wait(lambda: not loaded and not is_mapped(folder / "tiny.gguf"))
    user.window.quit()
    assert not manager.isVisible()
    store = SettingsStore()
    assert store.load()[0].model_settings == {
        str(folder / "tiny.gguf"): ModelSettings(496, "f32", None, 2, template)
    }
    store.close()
