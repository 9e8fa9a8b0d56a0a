"""The Chat layout."""

from tests.screenshots.stage import scene
from tests.workbench.ui.chat.conftest import Chatter
from workbench.state.chat.picks import unpack


def with_earlier_chats(stage):
    chatter = Chatter(user := stage.open("Chat"))
    for question in ("What is a KV cache?", "Suggest a name for a sailing boat."):
        chatter.set(max_tokens=8, seed=1)
        chatter.ask(question)
        user.command("Chat: New chat")
    user.command("Chat: Colour tokens")
    return user


@scene(with_earlier_chats)
def chat_light(user):
    chatter = Chatter(user, max_tokens=120, temperature=0.7, seed=3)
    turn = chatter.ask("Why is the sky blue?")
    picks = unpack(turn.picks)
    last_words = [index for index, pick in enumerate(picks) if len(pick.piece) > 4][-4:]
    chatter.press(turn, min(last_words, key=lambda index: picks[index].logprob))  # The rivals open below.


@scene(with_earlier_chats)
def chat_pair_dark(user):
    user.command("Chat: New chat")
    chatter = Chatter(user, max_tokens=140, temperature=0.3, seed=2)
    chatter.settings.pair.click()
    chatter.settings.sides.setCurrentIndex(1)
    chatter.set(temperature=1.0)
    chatter.ask("Give me three tips for a long walk.")
