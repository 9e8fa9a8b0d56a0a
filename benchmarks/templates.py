"""Checks conversations with generated turns against transformers, on vendors' chat templates.

    python -m benchmarks.templates LLAMA_CPP_SOURCE/models/templates

Each template gets a small vocabulary that has its tags as tokens. The answers of a conversation are appended as
drawn tokens, in the text that the model's family writes. After each user's or tool's message, the prompt must have
the tokens that transformers gives for the parsed messages. So must the same chat when it is rebuilt from a request.
Exits 1 if a conversation of a known family is refused or different.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import llama_cpp.llama_cpp as llama
import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.template_families import FAMILIES, TOOLS, Call, Family
from engine.backend.native.vocabulary import Vocabulary
from engine.backend.text.chat import Chat, Conversation
from engine.backend.text.dialect import Message
from engine.backend.text.edits import ChatTokens, common_length
from engine.backend.text.template import ChatError, ChatTemplate
from engine.backend.text.tokenizer import Tokenizer
from engine.models.vocabulary import write_vocabulary

_TAGS = re.compile(
    r"<[|｜][^<>\s'{}]{1,40}>|<[\w:]+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
_TIDE = Call("tide", {"port": "Le Havre", "days": 2}, "aB3dE5gH7")
_NOTE = Call("note", {"text": 'Say "hi"\n  twice, né 中', "urgent": True}, "Zy9Xw8Vu7")


class Turn(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()


def _answer(content: str, reasoning: str, *calls: Call) -> Turn:
    return Turn("assistant", content, reasoning, calls)


_ASK, _MORE = Turn("user", "How high is the tide?"), Turn("user", "And tomorrow?")
_RESULT, _NOTED = Turn("tool", "4.2 metres"), Turn("tool", '{"saved": true}')
_SAID = _answer("It is 4.2 metres.", "That is all I need.")
_CONVERSATIONS = {
    "two answers": [Turn("system", "Be brief."), _ASK, _SAID, _MORE, _answer("Less.", "Hm.\nNeap."), _ASK],
    "a call": [_ASK, _answer("", "I must look.", _TIDE), _RESULT, _SAID, _MORE],
    "calls in turn": [
        *(_ASK, _answer("", "I must look.", _TIDE), _RESULT),
        *(_answer("", "Now a note.", _NOTE), _NOTED, _SAID, _MORE),
    ],
    "words and a call": [_ASK, _answer("Let me see.", "", _TIDE), _RESULT, _SAID, _MORE],
    "two calls at once": [_ASK, _answer("", "Both.", _TIDE, _NOTE), _RESULT, _NOTED, _SAID, _MORE],
}


def tokenizer_of(writer: gguf.GGUFWriter, path: Path) -> Tokenizer:
    """Writes a GGUF file that has only a vocabulary, and loads it."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    options = llama.llama_model_default_params()
    options.vocab_only = True
    return Tokenizer(Vocabulary(llama.llama_model_load_from_file(bytes(path), options), path))


class Model:
    """One template, with our tokenizer and transformers'."""

    def __init__(self, path: Path, folder: Path) -> None:
        source = path.read_text(encoding="utf-8")
        self.family = next((each for each in FAMILIES if fnmatch(path.stem, each.files)), None)
        own = self.family.thinking + self.family.calls([_TIDE]) if self.family else ""
        vocabulary = tokenizers.ByteLevelBPETokenizer()
        corpus = [turn.content for turns in _CONVERSATIONS.values() for turn in turns]
        vocabulary.train_from_iterator(corpus, 400, special_tokens=["<s>", "</s>"], show_progress=False)
        for tag in dict.fromkeys(_TAGS.findall(source + own)):
            is_special = not re.fullmatch(r"</?\w+>", tag)
            vocabulary.add_tokens([tokenizers.AddedToken(tag, special=is_special, normalized=False)])
        vocabulary.save(str(folder / "tokenizer.json"))
        self.theirs: Any = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
        )
        self.theirs.chat_template = source
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
        writer = gguf.GGUFWriter(file := folder / "vocabulary.gguf", "llama")
        write_vocabulary(writer, folder, {"model_type": "llama", "vocab_size": vocabulary.get_vocab_size()})
        self.ours = tokenizer_of(writer, file)
        self.chat = Chat(self.ours, ChatTemplate(source, "<s>", "</s>"))

    def text(self, messages: list[dict[str, Any]], arguments: dict[str, Any], is_open: bool = True) -> str:
        """Returns transformers' rendering. Raises LookupError if there is none to compare with."""
        try:
            options = {"add_generation_prompt": is_open, **arguments}
            if all(message["content"] is not None for message in messages):
                return str(self.theirs.apply_chat_template(messages, tokenize=False, **options))
            # That method removes a content of None, which DeepSeek R1's template needs.
            options |= {"chat_template": self.theirs.chat_template, **self.theirs.special_tokens_map}
            return str(render_jinja_template([messages], **options)[0][0])
        except Exception as error:
            raise LookupError(error) from None

    def generated(
        self, turn: Turn, messages: list[dict[str, Any]], arguments: dict[str, Any]
    ) -> tuple[str, Turn]:
        """Returns the text of an answer, and the turn without any reasoning that the text lacks."""
        prompt = self.text(messages, arguments)
        if self.family:
            text = self.family.generated(prompt, turn.reasoning, turn.content, turn.calls)
        else:  # Other models write what their template does, up to the end of the turn.
            whole = self.text([*messages, _entry(turn, len(messages), None)], arguments, False)
            if not whole.startswith(prompt):
                raise LookupError("the template's answer does not go on from its prompt")
            plain = self.text([*messages, _entry(_SAID, 0, None)], arguments, False)
            text = whole[len(prompt) :].removesuffix(plain.rpartition(_SAID.content)[2])
        return text, turn._replace(reasoning=turn.reasoning if turn.reasoning in text else "")


def _entry(turn: Turn, index: int, family: Family | None) -> dict[str, Any]:
    """Returns a turn as transformers takes it. A call that the model gave no id has the engine's."""
    entry: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.reasoning:
        entry |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    if turn.calls:
        has_ids = family and _TIDE.id in family.calls([_TIDE])
        entry["tool_calls"] = [
            {
                "id": call.id if has_ids else f"c{index:04}{n:04}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for n, call in enumerate(turn.calls)
        ]
    return family.adapted(entry, family.calls(turn.calls)) if family and turn.role == "assistant" else entry


def _differences(model: Model, turns: list[Turn], arguments: dict[str, Any]) -> Iterator[str]:
    """Holds one conversation. Yields a description of each prompt that is not transformers'."""
    conversation, tokens, picked = Conversation(arguments), list[int](), list[int]()
    entries: list[dict[str, Any]] = []
    sent: list[Message] = []
    unanswered: list[dict[str, Any]] = []

    def apply(step: Any, *given: Any) -> None:
        nonlocal conversation
        conversation, edit = step(conversation, ChatTokens(tokens, picked), *given)
        tokens[edit.keep :], picked[edit.keep :] = edit.added, [0] * len(edit.added)

    for index, planned in enumerate(turns):
        if planned.role == "assistant":
            text, turn = model.generated(planned, entries, arguments)
            drawn = model.theirs.encode(text, add_special_tokens=False)
            tokens += drawn
            picked += [1] * len(drawn)
            entries.append(_entry(turn, index, model.family))
            ids = [call["id"] for call in entries[-1].get("tool_calls", ())]
            unanswered = [{"tool_call_id": a, "name": b.name} for a, b in zip(ids, turn.calls, strict=False)]
            calls: Any = tuple({"name": call.name, "arguments": call.arguments} for call in turn.calls)
            sent.append(Message("assistant", turn.content, turn.reasoning, calls, tuple(drawn)))
            continue
        entries.append(_entry(planned, index, None) | (unanswered.pop(0) if unanswered else {}))
        is_due = planned.role != "system" and (index + 1 == len(turns) or turns[index + 1].role != "tool")
        expected = model.text(entries + [_entry(_ASK, 0, None)] * (planned.role == "system"), arguments)
        if "tools" in arguments and not model.family and "tide" not in expected.replace(_ASK.content, ""):
            raise LookupError("the template ignores tools, which the engine then describes itself")
        if is_due and planned.content[-5:-1] not in expected:
            raise LookupError("the template drops the message")
        sent.append(Message(planned.role, planned.content))  # type: ignore[arg-type]
        apply(model.chat.add_messages, sent[-1])
        if not is_due:
            continue
        apply(model.chat.open_answer)
        whole, first = model.chat.add_messages(Conversation(arguments), ChatTokens([], []), *sent)
        _, second = model.chat.open_answer(whole, ChatTokens(first.added, bytes(len(first.added))))
        for way, ours in (("live", tokens), ("rebuilt", first.added[: second.keep] + second.added)):
            if ours != model.theirs.encode(expected, add_special_tokens=False):
                text = model.ours.decode(ours)
                start = max(common_length(text, expected) - 30, 0)
                yield f"{way}: {text[start:][:150]!r} instead of {expected[start:][:150]!r}"


def _verdicts(model: Model, name: str) -> Iterator[str]:
    for (title, turns), thinks in ((pair, each) for pair in _CONVERSATIONS.items() for each in (True, False)):
        if model.family and not model.family.several and any(len(turn.calls) > 1 for turn in turns):
            continue
        has_calls = any(turn.calls for turn in turns)
        if model.family and not model.family.words and any(turn.calls and turn.content for turn in turns):
            continue
        arguments = {"enable_thinking": thinks, "thinking": thinks} | ({"tools": TOOLS} if has_calls else {})
        try:
            detail = next(_differences(model, turns, arguments), "")
            verdict = "different" if detail else "equal"
        except LookupError as error:
            verdict, detail = "no reference", str(error)
        except ChatError as error:
            verdict, detail = "refused", str(error)
        if verdict in ("different", "refused") or (detail and model.family):
            print(f"{name}, {title}, thinking {thinks}: {verdict}: {detail}", file=sys.stderr)
        yield verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    parser.add_argument("--only", default="*", help="a pattern for the files' names")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob(f"{options.only}.jinja"))):
        parser.error(f"{options.folder} has no such templates")
    rows: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for path in paths:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            model = Model(path, Path(folder))
            rows[model.family.name if model.family else "others"].update(
                ["templates", *_verdicts(model, path.stem)]
            )
    others = rows.pop("others", Counter())
    known = sum(rows.values(), Counter())
    columns = "templates", "equal", "different", "refused", "no reference"
    print("family", *columns, sep="\t")
    for name, counts in (*rows.items(), ("all families", known), ("others", others)):
        print(name, *(counts[column] for column in columns), sep="\t")
    return int(known["different"] + known["refused"] > 0)


if __name__ == "__main__":
    sys.exit(main())
