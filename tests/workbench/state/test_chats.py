"""A chat's tree, its file, its Markdown and its tokens."""

import ast
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT as REPOSITORY
from workbench.client.chat import Message, ToolCall
from workbench.state.chat import export, markdown
from workbench.state.chat.picks import Candidate, Pick, Places, pack, unpack
from workbench.state.chat.reply import with_rival
from workbench.state.chat.setup import Responder
from workbench.state.chat.store import Change, ChatStore, Damaged, StoreError
from workbench.state.chat.tree import ROOT, Chat, Origin, Turn


def chat_of(*texts):
    chat, last = Chat(), ROOT
    for number, text in enumerate(texts):
        last = chat.add(Turn(parent=last, role=("user", "assistant")[number % 2], content=text)).id
    return chat


def texts(chat):
    return [turn.content for turn in chat.path()]


@pytest.fixture
def store(tmp_path):
    return ChatStore(tmp_path / "chats.sqlite")


def test_ids_go_only_to_their_own_model_and_every_call_gets_a_result():
    chat = chat_of("Hi")
    calls = [ToolCall("f"), ToolCall("g")]
    turn = Turn(
        parent=chat.path()[0].id, role="assistant", tool_calls=calls, ids=[5], origin=Origin("m", "abc")
    )
    result = chat.add(Turn(parent=chat.add(turn).id, role="tool", content="1"))
    assert chat.pending_calls(result.id) == calls[1:]
    last = chat.add(Turn(parent=result.id, role="user", content="Well?"))
    assert [each.role for each in chat.messages(last.id)] == ["user", "assistant", "tool", "tool", "user"]
    assert [chat.messages(last.id, digest)[1].ids for digest in ("abc", "other")] == [[5], None]


def test_a_question_whose_answer_failed_joins_the_next():
    chat = chat_of("One", "", "Two")
    assert chat.messages(chat.path()[-1].id) == [Message("user", "One\n\nTwo")]


def test_the_turns_of_a_pair_keep_their_sides(store):
    chat = chat_of("Hi", "old")
    question, old = chat.path()

    def answer(text):
        return Turn(parent=question.id, role="assistant", content=text)

    def sides(chat):
        return [chat.turns[column[0]].content for column in chat.rows()[1]]

    chat.toggle_pair(new := chat.add(answer("new")))
    assert sides(chat) == ["old", "new"]
    chat.choose(left := chat.show_instead(old, answer("left")))
    chat.show_instead(new, answer("right"))
    assert sides(chat) == ["left", "right"]
    chat.turn_to(left, -1)
    chat.choose(chat.partner(new))
    store.write(Change.take(chat))
    assert sides(store.read(chat.head.id)) == ["new", "right"]


def test_the_users_samplers_overrule_the_models_and_the_models_the_usual_ones():
    settings = Responder(samplers={"top_k": 5}, thinking="off").settings({"temperature": 0.6, "top_k": 20})
    assert settings == {
        "max_tokens": 4096,
        "temperature": 0.6,
        "top_k": 5,
        "top_p": 0.95,
        "thinking_budget": 0,
    }


def test_a_turn_that_one_window_deletes_stays_if_another_has_gone_on_from_it(store):
    store.write(Change.take(one := chat_of("a", "b")))
    for order in (1, -1):
        two = store.read(one.head.id)
        three = store.read(one.head.id)
        two.remove(two.path()[1])
        three.add(Turn(parent=three.path()[-1].id, role="user", content="more"))
        for chat in (two, three)[::order]:
            store.write(Change.take(chat))
        assert texts(store.read(one.head.id)) == texts(three)
    one.head.draft = "mine"
    one.merge(store.read(one.head.id))
    assert (texts(one), one.head.draft) == (["a", "b", "more", "more"], "mine")


def test_a_kill_in_the_middle_of_a_save_leaves_the_last_one(store):
    store.write(Change.take(chat := chat_of("a", "b")))
    killed = (
        "import os, sys, pathlib; from workbench.state.chat.store import ChatStore\n"
        "with ChatStore(pathlib.Path(sys.argv[1]))._transaction(True) as db:\n"
        "    db.execute('PRAGMA cache_size = 1'); db.execute('UPDATE turns SET body = zeroblob(9999999)'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", killed, store.path], cwd=REPOSITORY).returncode == 9
    assert store.path.stat().st_size > 1e6  # Half of the change has reached the file.
    assert texts(store.read(chat.head.id)) == ["a", "b"]


@pytest.mark.parametrize("harm", ["page", "cut"])
def test_a_damaged_file_is_kept_and_its_readable_turns_are_recovered(store, harm):
    chats = [chat_of(*(f"{number} {place} " + "x" * 300 for place in range(4))) for number in range(30)]
    for chat in chats:
        store.write(Change.take(chat))
    data = store.path.read_bytes()
    page = data.index(b"15 0 xxx") // 4096 * 4096
    damaged = data[:page] + b"\xff" * 4096 + data[page + 4096 :] if harm == "page" else data[:-4096]
    store.path.write_bytes(damaged)
    with pytest.raises(Damaged):
        store.entries("needle")
    assert store.repair().read_bytes() == damaged
    assert store.repair() is None
    left = [text for entry in store.entries() for text in texts(store.read(entry.id))]
    assert 120 - 5 <= len(left) <= 120  # A page holds five such turns.
    assert set(left) <= {text for chat in chats for text in texts(chat)}


def test_a_damaged_turn_keeps_its_text_and_a_newer_format_is_left_alone(store):
    store.write(Change.take(chat := chat_of("a", "b", "c")))
    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        db.execute("UPDATE turns SET body = '{', picks = x'00' WHERE text = 'b'")
        assert texts(read := store.read(chat.head.id)) == ["a", "b", "c"]
        assert unpack(read.path()[1].picks) == []
        db.execute("PRAGMA user_version = 2")
    before = store.path.read_bytes()
    with pytest.raises(StoreError, match="format 2"):
        store.write(Change.take(chat_of("d")))
    assert store.path.read_bytes() == before


def test_markdown_keeps_tags_and_addresses_as_text_and_knows_where_each_span_is():
    text = "<script>x</script> [a](http://b.invalid/c) *d* <http://e.invalid>\n\n> - `f`\n\n[g]: h"
    spans = [span for passage in markdown.parse(text) for block in passage.blocks for span in block.spans]
    shown = "<script>x</script> a (http://b.invalid/c) d http://e.invalidf[g]: h"
    assert "".join(span.text for span in spans) == shown
    assert [text[span.offset :][: len(span.text)] for span in spans if span.offset is not None] == [
        span.text for span in spans if span.text not in (" (", ")")
    ]
    assert "deep" in markdown.parse(">" * 200 + " deep")[0].blocks[0].spans[0].text


def test_markdown_keeps_the_marks_of_products_and_of_pythons_names():
    (block,) = markdown.parse("2*3*4, a**2+b**2, __init__, *one*, _two_ 和**三**个")[0].blocks
    assert "".join(span.text for span in block.spans) == "2*3*4, a**2+b**2, __init__, one, two 和三个"
    assert [span.text for span in block.spans if span.styles] == ["one", "two", "三"]


def test_tokens_are_found_in_the_text_around_markers_and_split_characters():
    pieces = [b"<think>", b"think", b"</think>", b"\n\n", b"A", b" \xc3", b"\xa9t\xc3\xa9", b" <tool"]
    picks = [Pick(number, piece) for number, piece in enumerate(pieces)]
    places = Places(picks, "think", "A été")
    assert (places.reasoning, places.content, places.needed) == ([1] * 5, [4, 5, 6, 6, 6], 7)
    turn = Turn(parent=ROOT, role="assistant", reasoning="think", content="A été", picks=pack(picks))
    other = with_rival(turn, 5, Candidate(99, b" b", 0.1))
    assert (other.reasoning, other.content, other.ids) == ("think", "A", [0, 1, 2, 3, 4, 99])


def test_exports_keep_any_text_as_text():
    nasty = "``` <img src=x>\n````\n![a](b) ''' \"\"\"\n)\nimport os"
    chat = chat_of(nasty, nasty)
    html = MarkdownIt().render(export.as_markdown(chat).decode())
    assert ("<img" in html, html.count("<pre>")) == (False, 2)
    source = export.as_inferlet([Message("user", nasty)], {"stop": [nasty]}, {}, None, False)
    constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    assert constants == [nasty, nasty]
