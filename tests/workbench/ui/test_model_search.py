"""The model manager's page for Hugging Face."""

import psutil
import pytest
from PySide6.QtCore import Qt

from tests.model_stores import header_bytes, move_home
from tests.workbench.ui.conftest import cells
from tests.workbench.ui.test_model_manager import manager_of


@pytest.fixture
def fox(hub, home, tiny, tmp_path, monkeypatch):
    """The hub has two repositories."""
    move_home(monkeypatch, home)
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(home))
    hub.repositories["us/fox"] = {
        "fox-UD-Q4_K_XL.gguf": tiny.read_bytes(),
        "fox-Q4_K_M.gguf": header_bytes(tmp_path, "qwen35"),
        "fox-Q8_0.gguf": header_bytes(tmp_path),
        "<b>fox.gguf": header_bytes(tmp_path, "<i>odd"),
    }
    hub.sizes = {"fox-Q8_0.gguf": 10**15, "fox-Q4_K_M.gguf": 10**6, "fox-UD-Q4_K_XL.gguf": 10**7}
    hub.repositories["us/fox-gated"] = {"fox-Q8_0.gguf": b""}
    hub.gated["us/fox-gated"] = "good"


def search(user, manager, text):
    manager.tabs.setCurrentWidget(page := manager.search)
    page.field.setText(text)
    user.press(page.field, Qt.Key.Key_Return)
    return page


def states(table):
    """Leaves out the models that other tests have converted."""
    return [
        state for model, state in zip(table.rows, cells(table, "State"), strict=True) if "fox" in model.name
    ]


def test_a_model_is_found_judged_before_its_download_and_loaded(open_window, hub, fox):
    user = open_window()
    manager = manager_of(user)
    page = search(user, manager, "fox")
    user.wait(lambda: cells(page.repositories, "Files") == ["GGUF", "GGUF, gated"])
    user.click_row(page.repositories, 1)
    user.wait(lambda: "us/fox-gated is gated" in page.problem.text())
    user.click_row(page.repositories, 0)
    user.wait(lambda: cells(page.files, "Model") == ["<b>fox.gguf", "Q4_K_M", "UD-Q4_K_XL", "Q8_0"])
    assert cells(page.files, "State") == ["unusable", "fits", "fits", "too large"]
    assert page.file.text() == "fox-Q4_K_M.gguf"
    assert page.sheet.values["It cannot"].text().startswith("• hide tokens")
    user.press(page.files, Qt.Key.Key_Up)
    assert "of the architecture '<i>odd'" in page.verdict.text()
    assert (page.verdict.textFormat(), page.load.isEnabled()) == (Qt.TextFormat.PlainText, False)
    assert hub.downloads == []

    user.click_row(page.files, 1)
    page.download.click()
    user.wait(lambda: cells(page.files, "State")[1] == "fits, stored")
    values = manager.details.sheet.values
    user.wait(lambda: "recurrent states" in values["Memory"].text())
    assert values["It cannot"].text().startswith("• hide tokens")

    search(user, manager, f"{hub.url}/us/fox/blob/main/fox-UD-Q4_K_XL.gguf?download=true")
    user.wait(lambda: page.load.isVisible() and page.file.text() == "fox-UD-Q4_K_XL.gguf")
    page.load.click()
    user.wait(lambda: states(manager.table) == ["", "loaded"] and not values["It cannot"].isVisible())
    assert manager.table.isVisible()

    user.window.models.load("hf.co/us/fox:ud-q4_k_xl")
    user.wait(lambda: manager.details.source.text() == "us/fox:UD-Q4_K_XL")
    assert states(manager.table) == ["", "loaded"]


def test_a_silent_hub_blocks_nothing_and_the_search_can_be_stopped(open_window, hub, fox):
    user = open_window()
    manager = manager_of(user)
    hub.answer.clear()
    page = search(user, manager, "fox")
    user.wait(hub.asked.is_set)
    (job,) = [each for each in psutil.Process(user.window.link.pid).children() if "fox" in each.cmdline()]
    listing = user.window.hub.spawn(user.window.models.search())
    user.wait(listing.done)
    assert (listing.result(), page.stop.isVisible()) == (True, True)
    page.stop.click()
    user.wait(lambda: not job.is_running() and page.start.isVisible())
    hub.stop()
    page.start.click()
    user.wait(lambda: "Could not reach Hugging Face" in page.no_repositories.text())
