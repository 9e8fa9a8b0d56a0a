"""Self-consistency: sample several answers to each question, and take a vote.

The file needs the columns `question` and `answer`. Sweep temperature and
samples, then group the results by both: the mean of `correct` is the accuracy.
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
SYSTEM = "Work it out briefly, and end with the number."


def last_number(text: object) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", str(text).replace(",", ""))
    return float(numbers[-1]) if numbers else None


async def main(
    questions: inferlet.File | None = None,
    samples: int = 5,
    temperature: float = 0.7,
    max_tokens: int = 48,
) -> dict[str, float]:
    base = inferlet.Context()
    base.system(SYSTEM)  # computed once, for all questions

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
        votes = Counter(n for n in map(last_number, texts) if n is not None)
        vote = votes.most_common(1)[0][0] if votes else None
        correct = vote is not None and vote == last_number(row["answer"])
        inferlet.log(
            question=row["question"],
            answer=row["answer"],
            vote=vote,
            correct=correct,
        )
        return correct

    results = await inferlet.map(solve, questions.rows() if questions else SUMS, 16)
    return {"accuracy": sum(results) / max(len(results), 1)}
