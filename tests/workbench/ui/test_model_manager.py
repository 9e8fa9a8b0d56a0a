import shutil

import psutil
import pytest
from PySide6.QtWidgets import QFileDialog, QMessageBox

from engine.models.convert import convert
from engine.protocol.values import LoraFile, ModelOptions
from tests import mock_device, tiny_models
from tests.lora_files import save_peft
from tests.model_stores import move_home, put, stub
from tests.support import in_main
from tests.workbench.ui.conftest import cells, text_of
from workbench.state.workspace.model_options import OptionsByModel
from workbench.state.workspace.settings import ModelSettings, Settings, SettingsStore


def test_flags_come_before_a_models_settings_and_are_not_kept():
    settings = Settings(model_settings={"a/b": ModelSettings(kv_tokens=64, kv_type="q8_0", threads=3)})
    options = OptionsByModel(settings, ModelOptions(threads=1), given={"kv_type"})
    assert options.of("a/b:Q8_0") == ModelOptions(64, "f16", 1)
    options.keep("a/b", ModelOptions(128, "f16", 1))
    assert settings.model_settings == {"a/b": ModelSettings(128, "q8_0", 3)}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Beside the safetensors that it was made from."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_models.save(folder, tiny_models.byte_level())
    convert(folder, folder / "tiny.gguf", "tiny", "F32", lambda *_: None)
    return folder / "tiny.gguf"


def manager_of(user):
    user.wait(lambda: user.session.engine == "ready")
    user.command("Model: Manage models…")
    return user.window.commands.manager


def saved_settings(user):
    user.window.quit()
    store = SettingsStore()
    settings, _ = store.load()
    store.close()
    return settings.model_settings


@pytest.fixture
def folder(hub, home, tiny, tmp_path, monkeypatch):
    """It holds a GGUF file, and the hub the same model as `us/tiny`."""
    shared = (home / "cache").resolve()
    (home / "cache").unlink()
    (home / "cache").mkdir()
    (shared / "runners").mkdir(exist_ok=True)
    (home / "cache" / "runners").symlink_to(shared / "runners")
    move_home(monkeypatch, home)
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(home))
    monkeypatch.setattr("tests.workbench.ui.conftest.OPTIONS", ModelOptions())
    folder = tmp_path / "mine"
    stub(folder / "bare.gguf")
    shutil.copy(tiny, folder)
    hub.repositories["us/tiny"] = {"tiny-F32.gguf": (folder / "tiny.gguf").read_bytes()}
    return folder


def test_models_are_found_set_up_loaded_unloaded_and_removed(open_window, folder):
    user = open_window()
    manager = manager_of(user)
    details, table, loaded = manager.details, manager.table, user.session.models

    def press(button):
        user.wait(lambda: button.isVisible() and button.isEnabled())
        button.click()

    def choose(source):
        user.click_row(table, [model.source for model in table.rows].index(str(source)))

    def is_mapped(file):
        return any(each.path == str(file) for each in psutil.Process(user.window.link.pid).memory_maps())

    manager.folders.menu().actions()[0].trigger()
    user.choose_file(folder)
    user.wait(lambda: cells(table, "Model") == ["bare", "tiny"])
    user.wait(lambda: "gives no block_count" in details.problem.text())
    choose(folder / "tiny.gguf")
    user.wait(lambda: details.facts)
    assert [details.sheet.values[name].text() for name in ("Architecture", "Quantization")] == [
        "llama, 2 layers",
        "F32",
    ]
    assert details.template.toPlainText() == tiny_models.TEMPLATE
    assert details.form.kv_tokens.text() == "automatic"
    assert "a full pool of 16,384 tokens" in details.sheet.values["Memory"].text()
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
    assert b"".join(token.piece for token in run.tree.branches[0].tokens).startswith(b"<s><b>Hi")

    manager.tabs.setCurrentWidget(manager.search)
    manager.search.field.setText("us/tiny")
    press(manager.search.start)
    press(manager.search.download)
    user.wait(lambda: manager.message.text() == "us/tiny:F32 is ready to load.")
    manager.tabs.setCurrentIndex(0)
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
    (drop,) = [
        each for each in manager.folders.menu().actions() if each.text() == f"Stop looking in {folder}"
    ]
    drop.trigger()
    user.wait(lambda: not table.rows)
    assert (folder / "tiny.gguf").exists()
    assert saved_settings(user) == {str(folder / "tiny.gguf"): ModelSettings(496, "f32", None, 2, template)}
    assert not manager.isVisible()


def test_a_dropped_model_loads_in_the_window_and_is_shown_first_in_the_manager(open_window, folder, tiny):
    user = open_window()
    peft = put(folder / "peft" / "adapter_config.json", "{}").parent
    user.drop(user.editor.viewport(), peft)
    user.wait(lambda: "peft is a LoRA adapter, not a model" in user.banner("model").text.text())
    user.drop(user.editor.viewport(), (folder / "tiny.gguf").rename(folder / "田中 x.GGUF"))
    user.wait(lambda: list(user.session.models) == ["田中 x"])

    manager = manager_of(user)
    details = manager.details
    user.wait(lambda: details.facts)
    user.drop(details.template.viewport(), stub(folder / "eyes.gguf", "clip"))
    user.wait(lambda: "multimodal projector" in details.problem.text())
    user.drop(manager.table.viewport(), tiny.parent)
    user.wait(manager.convert.isVisible)
    user.drop(manager, tiny)
    user.wait(lambda: details.source.text() == str(tiny) and details.facts)
    assert list(user.session.models) == ["田中 x"]
    manager.load.click()
    user.wait(lambda: list(user.session.models) == ["tiny"])
    assert saved_settings(user) == {}


def test_lora_files_are_named_kept_and_checked_at_the_next_load(open_window, folder, tiny):
    user = open_window(tiny)
    user.wait(lambda: user.session.models)
    manager = manager_of(user)
    loras = manager.details.loras
    user.wait(loras.isVisible)

    def add(button, path):
        button.click()
        user.choose_file(path)
        user.wait(lambda: not loras.findChildren(QFileDialog))

    save_peft(tiny.parent, peft := folder / "pirate")
    broken = put(folder / "pirate.gguf", "no")
    add(loras.add_file, peft / "adapter_config.json")
    add(loras.add_folder, peft)
    add(loras.add_file, broken)
    assert cells(loras.table, "In an inferlet") == [
        'ctx.use_adapter("pirate")',
        'ctx.use_adapter("pirate-2")',
    ]
    user.wait(manager.reload.isEnabled)
    manager.reload.click()
    user.wait(lambda: str(broken) in manager.message.text())
    assert user.session.models["tiny"].loras == ()

    user.click_row(loras.table, 1)
    loras.remove.click()
    user.window.models.load(str(tiny))  # as the picker does
    user.wait(lambda: [list(dict(model.loras)) for model in user.session.models.values()] == [["pirate"]])
    (call,) = cells(loras.table, "In an inferlet")
    body = "ctx = inferlet.Context()\n{}\nctx.fill('One, two')\nawait ctx.generate(4, 0)"
    plain, adapted = (user.run(in_main(body.format(line))) for line in ("", call))
    assert adapted.status == "finished"
    assert text_of(adapted.tree.branches[0].tokens) != text_of(plain.tree.branches[0].tokens)
    assert saved_settings(user) == {str(tiny): ModelSettings(loras=(LoraFile("pirate", str(peft)),))}


def offers_of(row):
    return {each.text(): each for each in row.buttons if each.isVisible()}


@pytest.fixture(scope="module")
def small_gpu():
    """The tiny model, with the default pool, needs a little more."""
    with mock_device.worker(free=65_000_000) as address:
        yield (address,)


def test_a_model_that_does_not_fit_is_offered_with_less_even_against_a_flag(
    open_window, folder, tiny, small_gpu
):
    second = shutil.copy(tiny, folder / "second.gguf")
    user = open_window(tiny, flags=ModelOptions(gpu_layers=999, workers=small_gpu), second=second)
    models, loaded = user.window.models, user.session.models

    def take(offer, row):
        user.wait(lambda: not models.loading and offers_of(row()))[f"Load with {offer}"].click()

    banner = user.banner("model")
    assert "has 65 MB free" in banner.text.text()
    assert list(user.wait(lambda: offers_of(banner.offers))) == [
        "Load with a pool of 8,192 tokens",
        "Load with 2 GPU layers",
        "Load with the CPU alone",
    ]
    take("2 GPU layers", lambda: user.banner("model").offers)
    take("the CPU alone", lambda: user.banner("model").offers)
    devices = {"tiny": f"worker {small_gpu[0]}, 2 of 3 layers", "second": "CPU"}
    user.wait(lambda: not models.loading and len(loaded) == 2)
    assert {name: model.device for name, model in loaded.items()} == devices

    psutil.Process(user.window.link.pid).kill()
    user.banner("engine").button.click()
    user.wait(lambda: {name: model.device for name, model in loaded.items()} == devices)

    manager = manager_of(user)
    user.drop(manager, third := folder / "tiny.gguf")
    user.wait(lambda: manager.details.source.text() == str(third) and manager.load.isEnabled())
    manager.load.click()
    take("a pool of 8,192 tokens", lambda: manager.offers)
    user.wait(lambda: [model.pages * model.page_size for model in loaded.values()] == [8192])
    user.wait(lambda: manager.state.text() == f"Loaded as tiny, on worker {small_gpu[0]}.")
    assert (manager.details.form.kv_tokens.value(), manager.message.isVisible()) == (8192, False)
    assert saved_settings(user) == {str(third): ModelSettings(kv_tokens=8192)}


def test_a_model_that_was_fitted_says_what_it_gave_up(open_window, folder, tiny, small_gpu):
    user = open_window(tiny, flags=ModelOptions(16000, workers=small_gpu))
    assert "1 of its 3 layers" in user.banner("model tiny").text.text()
    user.wait(lambda: f"worker {small_gpu[0]}, 2 of 3 layers" in user.window.statusBar().summary.text())
    state = manager_of(user).state
    user.wait(lambda: "2 of 3 layers" in state.text() and "has 65 MB free" in state.text())
