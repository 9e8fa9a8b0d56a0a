"""The Write layout, the model manager, the manual and a remote engine."""

from PySide6.QtCore import Qt

from engine.protocol.values import ModelOptions
from tests.screenshots.stage import OPTIONS, generated, run_example, scene, start_example
from tests.support import MODEL
from tests.workbench.server.support import Cable, Server
from workbench.client.programs import examples
from workbench.remote.addresses import Target
from workbench.ui.help.window import ManualWindow


def writing(stage):
    return stage.open("Write")


@scene(writing)
def write_light(user):
    user.click_token(generated(run_example(user, "completion"))[0])


def editing(stage):
    return stage.open("Write", files=[examples()["grammar"]])


def with_default_options(stage):
    """The manager would show an option that the window was given as fixed."""
    return stage.open("Write", options=ModelOptions())


@scene(editing)
def writing_dark(user):
    user.click_token(generated(run_example(user, "grammar"))[0])
    editor, completer = user.editor, user.window.assistance.completer
    editor.setFocus()
    assert editor.find("user(question)")
    editor.insertPlainText("user(questoin)")  # The editor marks the undefined name.
    user.press(editor, Qt.Key.Key_End)
    user.qtbot.keyClicks(editor, "\rctx.f")
    user.wait(lambda: completer.list.isVisible() and completer.details.isVisible())
    user.wait(lambda: editor.problems and not user.window.assistance.checks.waiting)


@scene(with_default_options)
def manager_dark(user):
    user.command("Model: Manage models…")
    manager = user.window.commands.manager
    user.wait(lambda: manager.details.facts)
    manager.details.tabs.setCurrentIndex(1)
    user.wait(manager.details.prompt.toPlainText)
    return manager


@scene(with_default_options)
def help_light(user):
    user.command("Help: SDK reference")
    manual = user.dialog(ManualWindow)
    manual.resize(user.window.size())
    manual.start_search()
    user.qtbot.keyClicks(manual.query, "heal")
    return manual


def connected(stage):
    server = stage.stack.enter_context(Server("--model", MODEL, "--threads", OPTIONS.threads))
    cable = stage.stack.enter_context(Cable(server.port))
    user = stage.open("Write", None, place=Target(cable.url, "ada"))
    user.cable = cable
    return user


@scene(connected)
def remote_dark(user):
    run = start_example(user, "chat", seed=2)
    user.wait(lambda: run.status == "waiting")
    user.window.hub.message_entered.emit(run, "Why is the sky blue?")
    user.wait(lambda: run.tree.generated > 24)
    user.cable.pull()
    user.banner("engine")
