"""A linear probe: at which layer can a label be read off the last token's state?

The file's columns are `text` and `label`. Every fourth text of a label is held
out. All layers' probes are trained at once, on arrays that stay in the engine.
"""

import inferlet
from inferlet import Array

CITIES = """Paris France Rome Italy Tokyo Japan Cairo Egypt Madrid Spain Lima Peru
Berlin Germany Delhi India Athens Greece Moscow Russia Toronto Canada Oslo Norway
Beijing China Nairobi Kenya Dublin Ireland Havana Cuba Warsaw Poland Tehran Iran
Sydney Australia Lisbon Portugal Bangkok Thailand Vienna Austria Lagos Nigeria
Stockholm Sweden"""
NAMES = CITIES.split()
CLAIMS = [
    {"text": f"{NAMES[at]} is a city in {NAMES[at + to]}", "label": to == 1}
    for at in range(0, len(NAMES), 2)
    for to in (1, -7)
]


async def state(text: str) -> Array:
    with inferlet.Context() as ctx:
        ctx.fill(text)
        return await ctx.read("resid_post", positions=-1)


async def main(texts: inferlet.File | None = None, steps: int = 100) -> list[float]:
    rows = texts.rows() if texts else CLAIMS
    if not all({"text", "label"} <= set(row) for row in rows):
        raise ValueError("the file needs the columns text and label")
    rows = sorted(rows, key=lambda row: str(row["label"]))
    labels = [str(row["label"]) for row in rows]
    names = sorted(set(labels))
    if len(names) < 2 or min(map(labels.count, names)) < 4:
        raise ValueError("a probe needs two labels or more, with four texts each")
    held = Array([at % 4 == 3 for at in range(len(rows))])
    y = Array([[label == name for name in names] for label in labels])
    states = await inferlet.map(state, [str(row["text"]) for row in rows])
    x = Array.stack(states, 1)  # [layer, text, width]
    # Nothing is learnt from the held-out texts, not even the mean and the scale.
    x -= x[:, ~held].mean(1, keepdims=True)
    x /= (x[:, ~held].std(1, keepdims=True) + 1e-6) * x.shape[2] ** 0.5
    seen, wanted = x[:, ~held], y[~held]
    weights = Array.zeros((len(x), x.shape[2], len(names)))
    bias = Array.zeros((len(x), 1, len(names)))
    for _ in range(steps):  # gradient descent on the cross-entropy
        error = ((seen @ weights + bias).softmax() - wanted) / len(wanted)
        weights -= 2 * seen.transpose(0, 2, 1) @ error
        bias -= 2 * error.sum(1, keepdims=True)

    logprobs = (x @ weights + bias).log_softmax()
    right = logprobs.argmax(-1) == y.argmax(-1)
    train, test = right[:, ~held].mean(1), right[:, held].mean(1)
    loss = -(logprobs * y).sum(-1)[:, held].mean(1)
    for i in range(len(x)):
        inferlet.log(layer=i, train=train[i], loss=loss[i], held_out=test[i])
    return list(test.tolist())
