"""How the example self_consistency votes and grades."""

import pytest

from workbench.client.programs import examples

CAPITAL = "What is the capital of France?"
CASES = [
    (CAPITAL, "Paris", ["The capital of France is Paris."], "paris", True),
    (CAPITAL, "Paris", ["Lyon.", "It is PARIS", "The answer is: Paris."], "paris", True),
    (CAPITAL, "Paris", ["Lyon.", "The capital is Lyon", "Paris"], "lyon", False),
    (CAPITAL, "Paris", ["A Parisian would know."], "parisian would know", False),
    (CAPITAL, "Paris", ["Some say Paris. The answer is Lyon."], "lyon", False),
    ("Paris or Rome?", "Rome", ["Rome."], "Rome", True),
    (
        "Is an elephant or a mouse bigger?",
        "elephant",
        ["A mouse is bigger than an elephant."],
        "Mouse",
        False,
    ),
    ("Who wrote Hamlet?", "Hamlet", ["Hamlet is a playwright."], "playwright", False),
    (CAPITAL, "Paris", ["Lyon", "Paris, of course", "Paris"], "paris", True),
    ("Who wrote it?", "Victor Hugo", ["Victor Hugo wrote it in 1862."], "victor hugo in 1862", True),
    ("When?", "5 March 2000", ["1 January 2000"], "1 january 2000", False),
    ("Which?", "A", ["A bird cannot, so (B)."], "B", False),
    ("Which?", "B", ["Answer: B"], "B", True),
    ("Is it?", "no", ["Yes, there is no doubt."], "Yes", False),
    ("Is it?", "No.", ["no, it is not"], "No", True),
    ("How many?", 1200, ["3 times 400 is 1,200.", "1200.0", "7"], 1200, True),
    ("How many?", "2 + 70 = 72\n#### 72", ["72 clips"], 72, True),
    ("How much?", "-4", ["It is 4"], 4, False),
    ("How much?", "7 apples", ["10-3 is 7"], 7, True),
    ("How much?", "7", ["I cannot say", ""], None, False),
]


@pytest.mark.parametrize(("question", "answer", "replies", "vote", "correct"), CASES)
def test_numbers_options_and_words_are_graded(engine, question, answer, replies, vote, correct):
    source = examples()["self_consistency"].read_text("utf-8").replace("def main(", "def example(")
    result = engine.run(f"{source}\nasync def main(): return grade({replies!r}, {question!r}, {answer!r})")
    assert result.value == [vote, correct]
