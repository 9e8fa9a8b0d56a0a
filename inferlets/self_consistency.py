"""Self-consistency: sample several answers to each question, and take a vote.

The file's columns are `question` and `answer`: a number, letter, yes/no or words.
Sweep temperature and samples, then group by both: mean `correct` is the accuracy.
"""

import asyncio
import re
from collections import Counter
from typing import Any

import inferlet

SUMS = [
    {"question": f"What is {a} + {a * 7 % 10}?", "answer": a + a * 7 % 10}
    for a in range(1, 13)
]
SYSTEM = "Work it out briefly, and end with the {}."
NUMBER = r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?"
OPTIONS = [r"\b[A-H]\b(?! [a-z]{3})", r"(?i)\b(?:yes|no|true|false)\b"]
FILLERS = {"a", "an", "the", "is", "are", "was", "were", "it", "s", "so"}


def conclusion(text: object) -> str:
    """What follows the last "The answer is", or else the whole text."""
    return re.split(r"(?i)answer is:?|answer:|####", str(text))[-1].strip()


def words(text: str) -> list[str]:
    found = re.findall(r"\w+", text.casefold())
    return [word for word in found if word not in FILLERS] or found


def is_number(answer: object) -> bool:
    """A unit may follow it."""
    return bool(re.fullmatch(rf"\W*{NUMBER}\W*[a-z]*\W*", conclusion(answer)))


def grade(texts: list[str], question: str, answer: object) -> tuple[Any, bool]:
    """The commonest answer, and whether it is right.

    The vote knows the right answer's kind, but never its value.
    """
    right, asked = conclusion(answer), words(question)
    offered = re.findall(r"(\w+)(?= or\b)|(?<=\bor )(\w+)", " ".join(asked))
    either = rf"(?i)\b(?:{'|'.join(map(''.join, offered))})\b"
    patterns = [*OPTIONS, either] if offered else OPTIONS
    options = [each for each in patterns if re.fullmatch(each, right.strip("()."))]

    def ballot(text: str) -> Any:
        if is_number(answer):
            numbers = re.findall(NUMBER, text)
            return float(numbers[-1].replace(",", "")) if numbers else None
        if options:
            found = re.search(options[0], conclusion(text))
            return found and found[0].capitalize()
        said = words(conclusion(text))
        return (
            " ".join([word for word in said if word not in asked] or said) or None
        )

    def agrees(cast: Any, short: Any) -> bool:
        """Words agree with fewer words that they contain."""
        return f" {short} " in f" {cast} "

    cast = [each for each in map(ballot, texts) if each is not None]
    votes = Counter({each: sum(agrees(c, each) for c in cast) for each in cast})
    vote = votes.most_common(1)[0][0] if votes else None
    return vote, vote is not None and agrees(vote, ballot(right))


async def main(
    questions: inferlet.File | None = None,
    samples: int = 5,
    temperature: float = 0.7,
    max_tokens: int = 48,
) -> dict[str, float]:
    rows = questions.rows() if questions else SUMS
    kind = "number" if all(is_number(row["answer"]) for row in rows) else "answer"
    base = inferlet.Context()
    base.system(SYSTEM.format(kind))  # computed once, for all questions

    async def solve(row: dict[str, Any]) -> bool:
        with base.fork() as ctx:
            ctx.user(str(row["question"]))
            ctx.assistant(open=True)
            texts = await asyncio.gather(
                *(
                    ctx.fork().generate(max_tokens, temperature)
                    for _ in range(samples)
                )
            )
        vote, correct = grade([*texts], str(row["question"]), row["answer"])
        inferlet.log(
            question=row["question"],
            answer=row["answer"],
            vote=vote,
            correct=correct,
        )
        return correct

    results = await inferlet.map(solve, rows, 16)
    return {"accuracy": sum(results) / max(len(results), 1)}
