"""GBNF grammars allow what llama.cpp's own grammar sampler allows."""

import random

import llama_cpp.llama_cpp as llama
import numpy as np
import pytest

from engine.backend.text import gbnf, gbnf_to_lark
from tests.engine.backend.constraints import applied

GAP = 'root ::= item "\\n"\nitem ::= number | "(" item ")"\nnumber ::= [0-9]+ gap\ngap ::= [ \\n]*\n'
DATA = r"""
root ::= list
list ::= "[" gap (entry ("," gap entry)*)? "]" gap
entry ::= list | text | [0-9]{1,3} gap | "none" gap
text ::= "'" ([^'\\] | "\\" .)* "'" gap
gap ::= | " " | "\n" [ \t]{0,4}
"""
SAMPLES = {
    GAP: (["7\n", "7 \n\n", "((12\n))\n"], ["7", "(7)\n\n"]),
    DATA: (["[]", "['é\\\n', [12 ,none]]\n\t"], ["[1234]", "['a]"]),
    # A longer option begins with a shorter one.
    'root ::= ("ab" | "abcd") tail\ntail ::= "ce" | "(" tail ")"': (["abce", "abcdce"], ["abcd"]),
    'root ::= word "s" | "(" root ")"\nword ::= [a-z]+': (["cats", "(ss)"], ["cat", "s"]),
    'root ::= "/*" body "*/" root?\nbody ::= .*': (["/*a*\n*/", "/**//*/*/"], ["/*a*"]),
    # Lark has other rules for names.
    'root ::= start 1st aB a-b A-B\nstart ::= "s"\n1st ::= "1"\naB ::= "x"\na-b ::= "y"\nA-B ::= "z"': (
        ["s1xyz"],
        ["s1xxx"],
    ),
    r'root ::= "\u00e9\x7f\U0001F600" [a&&b~~\-/\[^] [^\x00-\xff] "x"{0} "y"{2,} "z"?+': (
        ["é\x7f😀&中yy", "é\x7f😀-Āyyyzz"],
        ["é\x7f😀c中yy", "é\x7f😀aÿyy", "é\x7f😀a中xyy"],
    ),
    '# start: a comment\r\nroot ::= (\r\n"a" | # why\r\n"\nstart: ") []? [z-a]?\r\n': (
        ["a", "\nstart: "],
        ["az"],
    ),
}


def differences(words, grammar, rng, walks=3, steps=16):
    """Returns the texts after which the two allow other ASCII characters next, or differ about stopping.

    Returns None if llama.cpp refuses the grammar.
    """
    tokenizer, found = words.tokenizer, []
    pieces, stop = tokenizer.pieces, tokenizer.stop_ids[0]
    plain = np.array([each.isascii() and each[:1] != b"" and b"\0" not in each for each in pieces])
    plain[list(tokenizer.special)] = False
    plain[stop] = True
    firsts = np.array([-1 if token == stop else (each or b"\0")[0] for token, each in enumerate(pieces)])
    for _ in range(walks):
        if not (stage := llama.llama_sampler_init_grammar(words.theirs, grammar.encode(), b"root")):
            return None
        matcher, tokens = words.grammars.matcher("grammar", grammar), []
        for _ in range(steps):
            ours, theirs = (
                matcher.allowed() & plain,
                np.isfinite(applied(stage, np.zeros(len(pieces)))) & plain,
            )
            # Where only one text can follow, llguidance allows only the tokenizer's way of writing it.
            forced = len(set(firsts[theirs])) == 1
            if (ours & ~theirs).any() or (ours.any() != theirs.any() if forced else (ours != theirs).any()):
                found.append(tokenizer.decode(tokens))
                break
            if not (going := sorted(set(firsts[ours]) - {-1})):
                break
            signs = [each for each in going if not chr(each).isalnum()]
            first = rng.choice(rng.choice([going, signs or going]))
            tokens.append(token := int(rng.choice(np.flatnonzero(ours & (firsts == first)))))
            matcher.consume(token)
            llama.llama_sampler_accept(stage, token)
        llama.llama_sampler_free(stage)
    return found


def random_grammar(rng):
    """Its few characters overlap in every way. `a` and `b` have no recursion, and `c` begins with a character."""

    def part(names, depth):
        kind = rng.randrange(6 if depth else 3)
        if kind < 3:
            return rng.choice([*names, *names, '"x"', '"xy"', '"yxy"', '" "', "[xy]", "[y ]", '""'])
        parts = [part(names, depth - 1) for _ in range(rng.randint(2, 3))]
        repeat = rng.choice(["*", "+", "?", "{2}", "{1,3}"])
        return [f"({' '.join(parts)})", f"({' | '.join(parts)})", f"({parts[0]} [xy ]){repeat}"][kind - 3]

    rules = {"a": part([], 2), "b": part(["a"], 2), "root": " ".join(part([*"abc"], 2) for _ in range(2))}
    rules["c"] = f'"y" {part(["a"], 1)} | [x(] {part([*"ab"], 2)} c {part(["b"], 1)}'
    return "".join(f"{name} ::= {body}\n" for name, body in rules.items())


@pytest.mark.parametrize("grammar", SAMPLES, ids=range(len(SAMPLES)))
@pytest.mark.parametrize("analysed", [True, False])
def test_a_grammar_allows_its_texts_and_can_end_after_them(words, grammar, analysed, monkeypatch):
    if not analysed:
        monkeypatch.setattr(gbnf_to_lark, "_MOST_STEPS", 0)
    good, bad = SAMPLES[grammar]
    assert [text for text in good + bad if words.accepts("grammar", grammar, text)] == good
    assert not differences(words, grammar, random.Random(0))


@pytest.mark.parametrize("count", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_random_grammars_allow_what_llama_cpp_allows(words, count):
    rng = random.Random(count)
    found = {(grammar := random_grammar(rng)): differences(words, grammar, rng) for _ in range(count)}
    assert {grammar: texts for grammar, texts in found.items() if texts != []} == {}


def test_free_text_stays_one_terminal_because_that_keeps_masks_fast(words):
    written = gbnf_to_lark.to_lark(gbnf.parse(DATA + 'root ::= list "\\n"', words.tokenizer))
    free = [line for line in written.splitlines() if "10ffff" in line and not line.startswith("R")]
    assert [(line[0], "*" in line) for line in free] == [("T", True)]


def test_a_recursive_grammar_can_list_thousands_of_words(words):
    listed = " | ".join(f'"w{number}."' for number in range(2500))
    assert words.accepts("grammar", f'root ::= "[" (word | root)* "]"\nword ::= {listed}', "[w7.[w2499.]]")


def test_a_grammar_can_name_tokens_as_in_llama_cpp(words):
    bos, (x,), (y,) = words.tokenizer.bos, *map(words.tokenizer.encode, "xy")
    grammar = f'root ::= [a-z]* <s> !<[{x}]> <not-a-token> "!"'
    texts = [["abc", bos, y, "<not-a-token>!"], ["abc", bos, x, "<not-a-token>!"], ["abc<s>y<not-a-token>!"]]
    assert [words.accepts("grammar", grammar, text) for text in texts] == [True, False, False]


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('main ::= "a"', "the rule root is not defined"),
        ("root ::= other", "the rule other is not defined"),
        ('root ::= "a"\n\nb ::= ("b"', r"line 3: expected `\)`"),
        ('root ::= "a', "line 1: '\"' is out of place"),
        (r"root ::= [\d]", "an escape that GBNF does not know"),
        (r'root ::= "\ud800"', "is not a character"),
        ('root ::= "a"{3,2}', "the wrong way round"),
        ("root ::= !<nothing>", "not one token of this model"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_bad_grammar_is_refused_with_the_reason(words, grammar, message):
    with pytest.raises(ValueError, match=f"^grammar is not valid: .*{message}"):
        words.grammars.matcher("grammar", grammar)
