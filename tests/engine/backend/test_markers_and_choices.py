"""A grammar's markers, and the tokens of `choices`, in a SentencePiece vocabulary."""

import json

import numpy as np
import pytest

from engine.backend.text import lark
from engine.models.convert import convert
from tests import tiny_models
from tests.engine.backend.constraints import Words
from tests.engine.backend.test_tokenizers import SPACED, TIGHT, Pair, sentencepiece
from tests.support import Engine

SPECIAL, ADDED, PLAIN = "[INST]", "<think>", "</think>"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    Pair(folder := tmp_path_factory.mktemp("markers"), sentencepiece("legacy"))
    return Words(folder / "vocabulary.gguf")


def written(words, *parts):
    """Returns the parts, in which each special or added token is its id."""
    return [each for part in parts for each in words.tokenizer.split_added(part)]


@pytest.mark.parametrize("marker", [SPECIAL, ADDED, PLAIN, "<|end|>", f"\n{ADDED}{PLAIN}", f"{ADDED}\n"])
@pytest.mark.parametrize(
    "grammar",
    [
        "start: /(.|\\n)*/ {} answer",
        "start: TEXT {} answer\nTEXT: /(?s:.*)/",
        "start: thought {} answer  // a <comment>\nthought: /(?s:.*)/",
        "start: /(.|\\n)/* {} answer",
        "start: (/(.|\\n)+/)? {} answer",
        "start: TEXT end answer\nend: {}\nTEXT: ~/(?s:.*)<never>(?s:.*)/",
    ],
    ids=range(6),
)
def test_free_text_ends_at_a_marker_whether_or_not_that_is_a_token(words, grammar, marker):
    grammar = grammar.format(marker if marker == PLAIN else lark.marker(marker)) + '\nanswer: "yes" | "no"'
    for thought in ("", "the <other> </thin\né"):
        assert words.accepts("grammar", grammar, written(words, thought, marker, "yes"))
        assert not words.accepts("grammar", grammar, written(words, thought, marker, "maybe"))
        assert not words.accepts("grammar", grammar, written(words, thought, "yes"))


@pytest.mark.parametrize("marker", [SPECIAL, ADDED])
def test_a_marker_that_is_a_token_is_not_matched_by_its_letters(words, marker):
    grammar, letters = f"start: {lark.marker(marker)}", [marker[:3], marker[3:]]
    assert [words.accepts("grammar", grammar, it) for it in (written(words, marker), letters)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "text", ["/(?s:.*)/", '"[INST]"', "TEXT\nTEXT: ~/a/", 'TEXT\nTEXT: ~("a" | "b")+', "%json {}"]
)
def test_text_never_matches_a_special_token(words, text):
    allowed = words.grammars.matcher("grammar", f"start: {text}").allowed()
    assert allowed.any()
    assert set(np.flatnonzero(allowed)) & words.tokenizer.special <= set(words.tokenizer.stop_ids)


def test_angle_brackets_in_literals_regexes_and_json_are_no_markers(words):
    grammar = f'start: "<a>" /<b>\\/<c>/ {lark.json_value({"const": "<d> ~"})} {lark.literal(chr(127))} "x"~2'
    assert words.accepts("grammar", grammar, '<a><b>/<c>"<d> ~"\x7fxx')


def paths(words, matcher_of, drawn=()):
    """Returns every list of tokens that can be drawn before a stop token."""
    matcher = matcher_of()
    for token in drawn:
        matcher.consume(token)
    allowed = np.flatnonzero(matcher.allowed()).tolist()
    going = [token for token in allowed if token not in words.tokenizer.stop_ids]
    ended = [list(drawn)] * (going != allowed)
    return ended + [path for token in going for path in paths(words, matcher_of, (*drawn, token))]


@pytest.mark.parametrize("options", [{"spaced": True}, {"lead": " "}])
def test_choices_have_only_the_tokens_that_the_tokenizer_gives_them(words, options):
    choices = ["the", "the other", "other", "é"]
    expected = [sentencepiece("legacy").encode(choice).ids for choice in choices]
    found = paths(words, lambda: words.grammars.matcher("choices", json.dumps(choices), **options))
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    ("kind", "constraint", "text"),
    [
        ("regex", "(?i)the|other", "the"),
        ("json_schema", '{"type": "boolean"}', "true"),
        ("grammar", 'start: "the"+', "thethe"),
        ("grammar", 'root ::= "(" root? ")"', "(())"),
    ],
)
def test_any_constraint_takes_a_lead_and_may_have_the_space_that_is_due(words, kind, constraint, text):
    def verdicts(**options):
        return [words.accepts(kind, constraint, lead + text, **options) for lead in ("", " ", "  ", "a ")]

    assert verdicts() == [True, False, False, False]
    assert verdicts(spaced=True) == [True, True, False, False]
    assert verdicts(lead="a ", spaced=True) == [False, False, False, True]


@pytest.mark.parametrize(("kind", "constraint"), [("regex", " ?the"), ("choices", '[" the", "other"]')])
def test_a_space_that_the_constraint_has_itself_stays_in_the_text(words, kind, constraint):
    assert not words.grammars.matcher(kind, constraint, spaced=True).spaced
    verdicts = [words.accepts(kind, constraint, text, spaced=True) for text in (" the", "  the")]
    assert verdicts == [True, False]


@pytest.mark.parametrize(
    ("form", "template"), [("legacy", TIGHT), ("first", SPACED)], ids=["Phi-3", "Mistral"]
)
def test_choices_and_score_take_the_templates_tokens_and_the_string_has_no_space(
    tmp_path, monkeypatch, form, template
):
    monkeypatch.setattr(tiny_models, "TEMPLATE", template)
    theirs = tiny_models.save(tmp_path, sentencepiece(form))
    convert(tmp_path, path := tmp_path / "a.gguf", "tiny", "F32", lambda *_: None)
    messages = [{"role": "user", "content": "her"}, {"role": "assistant", "content": "the other"}]
    prompt, whole = (theirs.apply_chat_template(messages[:count], return_dict=False) for count in (1, 2))
    expected = whole[len(prompt) : -1]
    assert theirs.convert_ids_to_tokens(expected[0]) == "▁the"
    with Engine(path, kv_tokens=256, threads=1) as engine:
        result = engine.do(f"""
            ctx = inferlet.Context()
            ctx.user("her")
            chosen = await ctx.fork().generate(choices=["the other"])
            others = [
                await ctx.fork().generate(choices=["the other"], drafter=lambda _: [{expected}]),
                "".join([text async for text in ctx.fork().stream(choices=["the other"])]),
                await ctx.fork().generate(regex="the other", logit_bias={{{expected[0]}: 100}}),
            ]
            return chosen, chosen.ids, chosen.logprobs, await ctx.score("the other"), others
        """)
    text, ids, logprobs, scores, others = result.value
    assert (text, ids, others) == ("the other", expected, ["the other"] * 3)
    assert logprobs == pytest.approx(scores, abs=1e-2)
