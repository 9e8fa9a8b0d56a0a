import textwrap

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QMenu

from workbench.ui.panels.chat_settings import ChatSettingsPanel
from workbench.ui.panels.chats import ChatsPanel


class Chatter:
    """Uses the Chat layout of a real window, with the pointer and the keys."""

    def __init__(self, user, **samplers):
        user.fill_laptop_screen()
        user.command("View: Chat layout")
        self.user, self.window, self.wait = user, user.window, user.wait
        self.view, self.transcript = user.window.chat, user.window.chat.transcript
        self.settings, self.panel = user.window.panel(ChatSettingsPanel), user.window.panel(ChatsPanel)
        self.set(**samplers)

    @property
    def path(self):
        return self.view.chat.path()

    @property
    def texts(self):
        return [turn.content for turn in self.path]

    def set(self, **samplers):
        for name, value in samplers.items():
            self.settings.samplers.boxes[name].setValue(value)

    def answer_with(self, path, source):
        path.write_text(textwrap.dedent(source))
        self.settings.program.show_path(str(path))

    def send(self, text):
        self.view.field.insertPlainText(text)
        self.user.press(self.view.field, Qt.Key.Key_Return)

    def settle(self):
        """Returns the last turn, once it is written."""
        self.wait(lambda: not self.view.busy and not self.user.session.live)
        self.window.hub.changed.emit()
        return self.path[-1]

    def ask(self, text):
        self.send(text)
        return self.settle()

    def card(self, turn):
        self.transcript.reveal(turn.id)
        return self.transcript.card_of(turn.id).card

    def reads(self, turn):
        """All the text that is drawn for a turn."""
        card = self.card(turn)
        lines = [placed.line.text for part in card.parts for placed in part.prose.lines]
        return "\n".join([*lines, *(item.text for item in card.items if item.text)])

    def press(self, turn, target):
        """Clicks one of a turn's buttons, or one of its tokens."""
        self.card(turn)
        box = self.transcript.rect_of(turn, target)
        assert self.transcript.viewport().rect().contains(box.center()), target
        assert not box.isNull(), target
        self.user.click(self.transcript.viewport(), box.center())

    def more(self, turn, text):
        self.press(turn, "more")
        menu = self.user.dialog(QMenu)
        (action,) = [each for each in menu.actions() if each.text() == text]
        assert action.isEnabled()
        self.user.click(menu, menu.actionGeometry(action).center())

    def edit(self, turn, text, button):
        self.press(turn, "edit")
        self.transcript.editor.content.setPlainText(text)
        self.user.click(getattr(self.transcript.editor, button))
        return self.settle()

    def titles(self):
        return [self.panel.list.item(row).text() for row in range(self.panel.list.count())]

    def computed(self, turn):
        """How many tokens of the prompt the engine computed for a turn, by its own events."""
        tokens = self.window.answers.run_of(turn).tree.branches[0].tokens
        return sum(not token.reused for token in tokens[: turn.speed.prompt] if not token.rewound)
