"""Arrays in the sandbox, against NumPy."""

import json
import random
import textwrap

import numpy as np
import psutil
import pytest
from hypothesis import settings

from engine.protocol import events
from engine.protocol.arrays import with_arrays
from engine.protocol.commands import Stop
from tests.support import Engine, in_main

PRELUDE = "from inferlet import Array\n"


@pytest.fixture(scope="module")
def lab(tiny):
    with Engine(tiny, kv_tokens=512, threads=1) as lab:
        lab.go = lambda body: lab.do(PRELUDE + textwrap.dedent(body))
        yield lab


def returned(result):
    return with_arrays(result.value, result.events[-1].arrays)


def wide(array):
    return array.astype(np.int64) if array.dtype == bool else array


def real(array):
    return array.astype(np.float32)


def log_softmax(array, axis):
    shifted = array - array.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


class Cases:
    """Makes random expressions, each with a function that computes it in NumPy. Many are wrong on purpose."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def shape(self):
        return [self.random.choice([0, *[1, 2, 3, 3] * 5]) for _ in range(self.random.randrange(4))]

    def array(self, shape=None, kind=None, least_axes=0):
        shape = self.shape() + [3] * least_axes if shape is None else shape
        kind = kind or self.random.choice(["float32", "float32", "int64", "bool"])
        values = np.random.default_rng(self.random.getrandbits(32)).integers(-12, 12, shape)
        values = np.asarray({"float32": values / 4, "int64": values // 4, "bool": values > 0}[kind]).astype(
            kind
        )
        text = f"Array({values.ravel().tolist()}, {kind!r}).reshape({shape})"
        return (f"{text}.T", values.T) if self.random.random() < 0.1 else (text, values)

    def axis(self):
        return self.random.choice([0, -1, 0, -1, 1, -2, 2])

    def part(self):
        bound = lambda: self.random.choice([None, None, -4, -1, 0, 1, 2, 5])  # noqa: E731
        match self.random.randrange(9):
            case 0 | 1:
                part = self.random.randrange(-3, 3)
            case 2 | 3:
                part = slice(bound(), bound(), self.random.choice([None, None, 2, -1, -2]))
            case 4:
                part = self.random.choice([None, ...])
            case 5:
                part = [self.random.randrange(-2, 2) for _ in range(self.random.choice([1, 2, 2]))]
            case 6:
                return self.array(self.random.choice([[], [2], [2, 1]]), "int64")
            case _:
                return self.array(self.random.choice([[3], [3], [2], [3, 3], []]), "bool")
        return repr(part), part

    def case(self):
        pick, (text, a) = self.random.choice, self.array(least_axes=1)
        axis, keep = self.axis(), pick([True, False])
        match self.random.randrange(12):
            case 0 | 1:
                number = pick([2, -1.5, True, 0.25])
                (other, b), sign = pick([self.array(), (repr(number), np.asarray(number))]), pick("+-*/<")
                sign = pick(["<", "<=", "==", "!=", ">", ">="]) if sign == "<" else sign
                (left, x), (right, y) = self.random.sample([(text, a), (other, b)], 2)
                return f"({left}) {sign} ({right})", lambda: eval(f"x {sign} y", {"x": wide(x), "y": wide(y)})
            case 2 | 3 | 4:
                parts = [self.part() for _ in range(self.random.randrange(1, 4))]
                return f"{text}[{', '.join(each for each, _ in parts)},]", lambda: a[
                    tuple(p for _, p in parts)
                ]
            case 5:
                other, b = self.array(pick([[3], [3, 2], [2, 3, 1], [1, 3, 3], [2], []]))
                return f"{text} @ {other}", lambda: real(a) @ real(b)
            case 6 | 7:
                name = pick(["sum", "mean", "std", "max", "min", "argmax", "argmin", "norm", "any", "all"])
                axes = pick([None, axis, axis] + [(0, -1)] * (not name.startswith("arg")))

                def reduced():
                    if name in ("mean", "std"):
                        a.max(axes)  # An empty mean is an error, and not NaN.
                    if name == "norm":
                        return np.sqrt((real(a) ** 2).sum(axes, keepdims=keep))
                    return getattr(a, name)(axes, keepdims=keep)

                return f"{text}.{name}({axes}, keepdims={keep})", reduced
            case 8:
                return pick(
                    [
                        (f"{text}.softmax({axis})", lambda: np.exp(log_softmax(real(a), axis))),
                        (f"{text}.log_softmax({axis})", lambda: log_softmax(real(a), axis)),
                        (f"{text}.cumsum({axis})", lambda: a.cumsum(axis)),
                        (f"{text}.topk(2, {axis}).values", lambda: np.sort(a, axis).take([-1, -2], axis)),
                    ][: 3 + bool(a.size)]
                )
            case 9:
                name = pick(["exp", "log", "sqrt", "tanh"])
                return pick(
                    [
                        (f"{text}.{name}()", lambda: getattr(np, name)(real(a))),
                        (f"{text}.sigmoid()", lambda: 1 / (1 + np.exp(-real(a)))),
                        (f"abs(-{text}).relu() ** 2", lambda: real(wide(a) ** 2)),
                        (f"{text}.relu()", lambda: np.maximum(wide(a), 0)),
                        (f"{text}.clip(-1, 0.5)", lambda: a.clip(-1, 0.5)),
                        (f"{text} // 2 + {text} % 3", lambda: wide(a) // 2 + wide(a) % 3),
                        (f"~({text} > 0) | ({text} > 1)", lambda: ~(a > 0) | (a > 1)),
                        (f"Array.where({text} > 0, {text}, -0.5)", lambda: np.where(a > 0, a, -0.5)),
                    ]
                )
            case 10:
                shape, order = (
                    pick([[-1], [3, -1], [-1, 2], [1, a.size], [-1, -1]]),
                    [self.axis(), self.axis()],
                )
                return pick(
                    [
                        (f"{text}.T.reshape({shape})", lambda: a.T.reshape(shape)),
                        (f"{text}.transpose({order})", lambda: a.transpose(order)),
                    ]
                )
        (other, b), name = self.array(pick([list(a.shape), None])), pick(["stack", "concatenate"])
        return f"Array.{name}([{text}, {other}], {axis})", lambda: getattr(np, name)([a, b], axis)


def test_random_expressions_give_what_numpy_gives(lab):
    maker = Cases(0)
    cases = [maker.case() for _ in range(10 * settings().max_examples)]
    result = lab.go(
        f"""
        for text in {[text for text, _ in cases]}:
            try:
                value = eval(text)
                inferlet.log(value=value[None], listed=str(value.tolist()))
            except (ValueError, IndexError) as error:
                inferlet.log(error=str(error))
        """
    )
    assert result.failure is None, result.failure.message
    refused = 0
    for (text, expect), event in zip(cases, result.of(events.Logged), strict=True):
        row = with_arrays(event.row, event.arrays)
        try:
            with np.errstate(all="ignore"):
                expected = np.asarray(expect())
        except (ValueError, IndexError):
            assert "error" in row, text
            refused += 1
            continue
        assert "value" in row, (text, row)
        ours = row["value"][0]
        assert (ours.shape, ours.dtype.kind) == (expected.shape, expected.dtype.kind), text
        np.testing.assert_allclose(real(ours), real(expected), 1e-5, 1e-6, err_msg=text)
        assert row["listed"] == str(ours.tolist()), text
    assert len(cases) / 10 < refused < len(cases) / 2


def test_a_linear_probe_learns_as_in_numpy(lab):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 8))
    y = x @ rng.normal(size=8) > 0
    steps = """
        for _ in range(50):
            error = sigmoid(x @ weights + bias) - y
            weights, bias = weights - 0.5 * (x.T @ error) / len(x), bias - 0.5 * error.mean()
        """
    start = f"x, y, weights, bias = Array({x.tolist()}), Array({y.tolist()}), Array.zeros(8), 0\n"
    body = f"{start}sigmoid = Array.sigmoid{textwrap.dedent(steps)}"
    weights, bias, accuracy = returned(
        lab.go(body + "return weights, bias, ((x @ weights > -bias) == y).mean()")
    )
    scope = {"x": x, "y": y, "weights": np.zeros(8), "bias": 0, "sigmoid": lambda z: 1 / (1 + np.exp(-z))}
    exec(textwrap.dedent(steps), scope)
    np.testing.assert_allclose([*weights, bias], [*scope["weights"], scope["bias"]], atol=1e-5)
    assert accuracy == pytest.approx(((x @ scope["weights"] > -scope["bias"]) == y).mean())


def test_an_array_serves_where_python_wants_numbers(lab):
    result = lab.go(
        """
        import copy
        a = Array([[0.5, 2], [3, 1]])
        inferlet.plot("loss", a.mean())
        ctx = inferlet.Context()
        ctx.extend(Array([5, 9, 7]).topk(2).values), ctx.append(a.argmax())
        source = "async def main(x):\\n    import inferlet\\n    return inferlet.Array(x) * 2"
        return [
            [row.tolist() for row in a], f"{a.mean():.2f} {a.max()}", ["x", "y", "z"][a.argmax()], 3 in a,
            bool(a.any()), round(a.mean(), 1), Array([a[0], a[1] * 2]).tolist(), sum(a).tolist(), ctx.tokens,
            repr(Array(range(10))), copy.deepcopy([a])[0].shape, await inferlet.launch(source, x=a[0]),
        ]
        """
    )
    assert result.value == [
        *([[0.5, 2], [3, 1]], "1.62 3.0", "z", True, True, 1.6, [[0.5, 2], [6, 2]], [3.5, 3], [9, 7, 2]),
        *("<Array int64 [10]: 0, 1, 2, 3, 4, 5, 6, 7, …>", [2, 2], [1, 4]),
    ]
    assert result.of(events.Plotted)[0].y == 1.625


WRONG = {
    "a + Array([1, 2])": "ValueError: arrays of shapes [2, 3] and [2] do not go together",
    "a @ a": "ValueError: arrays of shapes [2, 3] and [2, 3] cannot be multiplied",
    "a[2]": "IndexError: index 2 is out of bounds for axis 0 with size 2; the array has shape [2, 3]",
    "a[:, [3]]": "IndexError: index 3 is out of bounds for axis 1",
    "a[a[0]]": "TypeError: an index must hold ints or bools",
    "a[0.5]": "TypeError: an index must be an int",
    "a[::0]": "ValueError: slice step cannot be zero",
    "a.sum(2)": "IndexError: an array of shape [2, 3] has no axis 2",
    "a.reshape(4)": "ValueError: an array of shape [2, 3] cannot take the shape [4]",
    "a.topk(4)": "ValueError: k must be from 0 to 3",
    "a.item()": "ValueError: an array of shape [2, 3] is not one number",
    "bool(a)": "ValueError: an array of shape [2, 3] is neither true nor false",
    "a & a": "TypeError: &, |, ^ and ~ take arrays of bools",
    "a + 'b'": "TypeError: unsupported operand",
    "Array([1]) // 0": "ValueError: // and % need a positive divisor",
    "(a / 0).astype('int64')": "ValueError: the array has a value that no int64 can hold",
    "Array([[1], [2, 3]])": "ValueError: the lists on axis 1 differ in length",
    "Array(['1'])": "TypeError: an array holds numbers, not str",
    "Array([2**63])": "ValueError: a number is too large for int64",
    "Array([[0] * 3000] * 3000)": "ValueError: an array can be made from 4,194,304 numbers",
    "a[(None,) * 15]": "ValueError: an array can have 16 axes",
    "long[:, None] * long": "ValueError: an array of shape [1000000, 1000000] passes the limit of 268,435,456",
    "a[(i := long.astype('int64'))[:, None], i]": "ValueError: an array of shape [1000000, 1000000] passes",
    "(b := Array.zeros((6000, 4000))) @ b.T": "ValueError: @ on arrays of shapes [6000, 4000] and [4000, 6000] takes",
    "Array.zeros(2**28)": "OutOfResources: the run's arrays, blobs",
    "Array.zeros(2**22 + 1).tolist()": "ValueError: tolist() can give 4,194,304 values",
    "inferlet.log(x=[long] * 9)": "ValueError: the arrays of a row have 36,000,000 bytes; the limit is 32 MiB",
    "a.logits()": "ValueError: a vector of tiny has 128 values, not the shape [2, 3]",
    "inferlet.Logits(a[0])": "ValueError: logits of tiny have the shape [",
}


def test_a_wrong_call_is_an_exception_that_names_the_cause(lab):
    found = lab.go(
        f"""
        a, long, found = Array([[1.0, 2, 3], [4, 5, 6]]), Array.zeros(10**6), []
        for text in {list(WRONG)}:
            try:
                found.append(repr(eval(text)))
            except Exception as error:
                found.append(f"{{type(error).__name__}}: {{error}}")
        return found
        """
    ).value
    assert {text: each[: len(WRONG[text])] for text, each in zip(WRONG, found, strict=True)} == WRONG


def test_memory_goes_back_with_the_last_reference_and_a_part_does_not_hold_the_whole(lab):
    counts = lab.go(
        """
        def fitting(keep):
            kept = []
            try:
                while len(kept) < 4:
                    kept.append(keep(Array.zeros((100, 10**6))))
            except inferlet.OutOfResources:
                pass
            return len(kept)
        return fitting(lambda a: a.T), fitting(lambda a: a[0])
        """
    ).value
    assert counts == [2, 4]


def test_other_runs_go_on_during_a_large_operation_which_takes_no_thread_team(lab):
    engine = psutil.Process(lab.client.pid)
    threads = engine.num_threads()
    echo = lab.launch(in_main("while True:\n    await asyncio.sleep(0.002)\n    print('.')"))
    lab.wait_for(events.Output, echo)
    result = lab.go("a = Array.zeros((2500, 2500))\ninferlet.log(at=1)\na @ a\ninferlet.log(at=2)")
    lab.ask(Stop(echo))
    first, last = (each.seq for each in result.of(events.Logged))
    assert len([each for each in lab.finish(echo).of(events.Output) if first < each.seq < last]) > 3
    assert engine.num_threads() <= threads + 1


def test_rows_and_values_carry_arrays_beside_their_descriptions(lab):
    result = lab.go(
        """
        a = Array([[1.5, 2, 3], [4, 5, 6]])
        inferlet.log(x=a.T, more={7: [a > 2, a.argmax()]}, mean=a.mean(), none=(a / 0).max())
        return a[0]
        """
    )
    (event,), a = result.of(events.Logged), np.array([[1.5, 2, 3], [4, 5, 6]], np.float32)
    described = {"x": "float32 [3, 2]", "more": {"7": ["bool [2, 3]", 5]}, "mean": a.mean(), "none": "inf"}
    assert event.row == described
    row = with_arrays(event.row, event.arrays)
    np.testing.assert_array_equal(row["x"], a.T, strict=True)
    np.testing.assert_array_equal(row["more"]["7"][0], a > 2, strict=True)
    assert event.row == described
    assert json.loads(result.text) == "float32 [3]"
    np.testing.assert_array_equal(returned(result), a[0], strict=True)
    assert "the limit is 32 MiB" in lab.go("return Array.zeros(9 * 10**6)").failure.message


def test_logits_take_biases_and_become_arrays_and_back(lab):
    result = lab.go(
        """
        ctx = inferlet.Context()
        ctx.extend([5, 6, 7])
        logits, ramp = await ctx.logits(), Array(range(ctx.model.vocab_size)) / 100
        biased = ramp + logits.ban([3]) - {4: 2.0, 5: float("-inf")} + 1
        whole = await logits.array()
        return dict(
            whole=whole, biased=await biased.array(), part=await biased[[4, 6]], one=await logits[9],
            mean=await biased.mean(), std=await biased.std(), scaled=await (logits * ramp / ramp.max()).array(),
            logprobs=await logits.logprob(range(10)), greedy=await biased.sample(0),
            again=await inferlet.Logits(whole).logprob(range(10)),
        )
        """
    )
    found = returned(result)
    whole = found["whole"]
    ramp = np.arange(len(whole)) / 100
    np.testing.assert_allclose(
        [found["logprobs"], found["again"]], [log_softmax(whole, 0)[:10]] * 2, atol=1e-5
    )
    biased = whole + ramp + 1
    biased[[3, 4, 5]] += [-np.inf, -2, -np.inf]
    left = biased[biased > -np.inf]
    np.testing.assert_allclose(found["biased"], biased, atol=1e-5)
    np.testing.assert_allclose(found["scaled"], whole * ramp / ramp.max(), atol=1e-5)
    ours = *found["part"], found["one"], found["mean"], found["std"], found["greedy"]
    np.testing.assert_allclose(
        ours, [*biased[[4, 6]], whole[9], left.mean(), left.std(), biased.argmax()], atol=1e-5
    )
    (drawn,) = (each for each in result.of(events.LogitsCombined) if each.choice)
    assert drawn.formula == "array + ban(a, 1 token) - biases(2 tokens) + 1"


def test_a_vector_is_an_array_and_a_row_serves_as_a_vector(lab):
    found = returned(
        lab.go(
            """
            ctx = inferlet.Context()
            ctx.extend([5, 6, 7])
            v = await ctx.hidden(1)
            row = Array.stack([v, 2 * v])[0]
            steered = []
            for each in (v, row, inferlet.Vector(row)):
                fork = ctx.fork()
                fork.steer(0, each, 0.5), fork.append(8)
                steered.append(await (await fork.logits()).array())
            centred = (v - v.mean()) / v.std()
            return dict(
                v=v, centred=centred, kinds=[type(each).__name__ for each in (centred, row, v[:2], v.norm(), v.dot(row))],
                dot=v.dot(row), key={v: 1}[v], truth=bool(v), steered=Array(steered),
                lens=Array([await each.logits().array() for each in (v, row)]),
            )
            """
        )
    )
    v = found["v"]
    np.testing.assert_allclose(found["centred"], (v - v.mean()) / v.std(), atol=1e-5)
    assert found["kinds"] == ["Vector", "Array", "Array", "float", "float"]
    assert (found["dot"], found["key"], found["truth"]) == (pytest.approx(v @ v, 1e-5), 1, True)
    for rows in (found["steered"], found["lens"]):
        assert np.abs(rows - rows[0]).max() < 1e-4 < rows.std()
