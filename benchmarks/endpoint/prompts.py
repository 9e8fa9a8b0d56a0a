"""What the clients ask. Each number has its own texts, so no cache knows them from an earlier round."""

from benchmarks.endpoint.clients import Message

_TOPICS = [
    "bread baking",
    "sailing",
    "photography",
    "gardening",
    "chess",
    "astronomy",
    "cycling",
    "pottery",
    "beekeeping",
    "bird watching",
    "woodworking",
    "rock climbing",
    "watercolour painting",
    "playing the piano",
    "running",
    "knitting",
    "camping",
    "calligraphy",
    "fishing",
    "swimming",
    "making cheese",
    "public speaking",
    "repairing bicycles",
]
_ASKERS = [
    "a teacher",
    "a student",
    "a nurse",
    "a retired engineer",
    "a lawyer",
    "a farmer",
    "a bus driver",
    "a librarian",
    "an architect",
    "a cook",
    "a programmer",
    "a dentist",
    "a journalist",
    "an electrician",
    "a musician",
    "an accountant",
    "a pilot",
    "a plumber",
    "a translator",
]
_TURNS = (
    "I would like to take up {}. Where should I begin?",
    "What equipment do I need at first, and what can wait until later?",
    "How much time should I set aside each week?",
    "Which mistakes do beginners make most often, and how can I avoid them?",
    "Can you suggest a simple plan for my first month?",
    "I have a small budget. How can I keep the costs down?",
    "Is it better to learn alone, or to join a club or a class?",
    "How will I know that I am making progress?",
    "What should I do when I lose my motivation for a while?",
    "Thank you. Please sum up your most important advice on {} in a short list.",
    "One more thing: which book about {} would you give to a friend who is a beginner?",
)


def question(number: int) -> list[Message]:
    asker, topic = _ASKERS[number % len(_ASKERS)], _TOPICS[number % len(_TOPICS)]
    return [
        {
            "role": "user",
            "content": f"I am {asker} and new to {topic}. Explain in detail how to get good at it.",
        }
    ]


def turn(conversation: int, index: int) -> Message:
    return {"role": "user", "content": _TURNS[index].format(_TOPICS[conversation % len(_TOPICS)])}


def long_question(number: int, sentences: int) -> list[Message]:
    notes = " ".join(
        f"Note {number}.{index} is on {_TOPICS[index % len(_TOPICS)]}." for index in range(sentences)
    )
    return [{"role": "user", "content": f"{notes} Sum these up."}]
