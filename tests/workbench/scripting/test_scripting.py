"""`workbench.Engine`, as scripts and notebooks use it."""

import asyncio
import gc
import re
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

from tests.support import MODEL, PATIENCE, ROOT, alive, wait_until
from workbench import Engine, EngineError, RunFailed


@pytest.fixture(scope="module")
def engine(quantized_gguf):
    with Engine(MODEL, kv_tokens=2048, threads=1) as engine:
        yield engine


@pytest.fixture
def write(tmp_path):
    def write(parameters, body):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        head = f"import asyncio, inferlet, random\nasync def main({parameters}):\n"
        path.write_text(head + textwrap.indent(textwrap.dedent(body).strip(), "    "))
        return path

    return write


def test_importing_is_light():
    code = "import sys, workbench; print(*sys.modules); workbench.Engine; print(*sys.modules)"
    before, after = map(
        str.split, subprocess.check_output([sys.executable, "-P", "-c", code], text=True).splitlines()
    )
    assert "engine" not in before
    assert "workbench.scripting" in after
    assert not {"torch", "llama_cpp", "PySide6", "numpy", "workbench.state.session"} & set(after)


def test_an_example_runs_by_its_name(engine):
    run = engine.run("completion.py", max_tokens=1)
    assert (run.status, run.output.strip(), run.rows) == (
        "finished",
        "Travel guide. The capital of France is Paris",
        [],
    )


def test_values_of_every_type_arrive(engine, write, tmp_path):
    (tmp_path / "data.txt").write_text("inside")
    program = write(
        "text: str, texts: list[str], numbers: list[float], empty: list[int] = [1], n: int | None = 1,"
        "on: bool = True, maybe: bool | None = None, file: inferlet.File | None = None, program: int = 0",
        "return [text, texts, numbers, empty, n, on, maybe, file.text(), program]",
    )
    plain = {"text": "--n=3", "texts": ["--on", "a,b", ""], "numbers": np.array([-1, 0.1]), "empty": ()}
    run = engine.run(
        program, **plain, n=None, on=False, maybe=None, file=tmp_path / "data.txt", program=np.int64(4)
    )
    assert run.value == ["--n=3", ["--on", "a,b", ""], [-1, 0.1], [], None, False, None, "inside", 4]


def test_a_text_that_looks_like_a_number_stays_a_text(engine, write):
    assert engine.run(write("", "return '42'")).value == "42"
    assert engine.run(write("", "return 42")).value == 42


def test_parameters_named_like_our_keywords_can_be_reached(engine, write):
    program = write("seed: int = 0, tools: str = '', sweep: int = 0", "return [seed, tools, sweep]")
    run = engine.run(program, seed=5, tools="saw", sweep=2)
    assert (run.value, run.seed) == ([5, "saw", 2], 5)
    run = engine.run(program, {"seed": 1}, seed=2)
    assert (run.value, run.seed) == ([1, "", 0], 2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n": 1, "m": 1}, "main has no parameter m"),
        ({"n": "1"}, "n must be a whole number, not '1'"),
        ({"n": None}, "n must be a whole number, not None"),
        ({}, "missing --n"),
        ({"n": 1, "seed": -1}, "seed must be a whole number"),
        ({"sweep": {"n": 3}}, "a list for each name"),
        ({"sweep": {"n": [1, 1.5]}}, "not 1.5"),
    ],
)
def test_a_wrong_call_runs_nothing(engine, write, values, message):
    with pytest.raises(EngineError, match=message) as caught:
        engine.run(write("n: int", "inferlet.log(n=n)"), **values)
    assert not isinstance(caught.value, RunFailed)
    assert engine.last_run.rows == []


def test_a_failure_keeps_the_rows_and_an_unfed_run_does_not_hang(engine, write):
    with pytest.raises(RunFailed, match=r"(?s)line 4.*EOFError") as caught:
        engine.run(write("", "inferlet.log(a=[1])\nawait inferlet.receive()"))
    assert (caught.value.run.status, caught.value.run.rows) == ("failed", [{"a": [1]}])


def test_a_sweep_shares_its_seed_and_input_and_outlives_a_failure(engine, write):
    program = write("n: int", "return {'q': 6 // n, 'word': await inferlet.receive(), 'r': random.random()}")
    run = engine.start(program, sweep={"n": [2, 0, 3]})
    run.send("hi")
    with pytest.raises(RunFailed, match=r"(?s)1 of 3 settings failed. With \{'n': 0\}.*ZeroDivisionError"):
        run.wait(PATIENCE)
    same = {"word": "hi", "r": run.value[0]["r"]}
    assert run.rows == [{"n": 2, "q": 3, **same}, {"n": 3, "q": 2, **same}]
    assert [each.status for each in run.runs] == ["finished", "failed", "finished"]
    assert engine.run(write("", "return random.random()"), seed=run.seed).value == same["r"]


def test_a_conversation_streams_both_ways(engine, write):
    body = """
    print("ready")
    inferlet.send((await inferlet.receive()).upper())
    inferlet.send_blob((await inferlet.receive_blob())[::-1])
    inferlet.log(done=True)
    await asyncio.sleep(999)
    """
    seen = []
    for kind, value in (run := engine.start(write("", body))):
        seen += [(kind, value)] * (kind != "output")
        if kind == "output" and "ready" in value:
            run.send("hi")
        elif kind == "message":
            run.send(b"ab")
        elif kind == "row":
            run.stop()
    assert seen == [("message", "HI"), ("blob", b"ba"), ("row", {"done": True})]
    assert (run.status, run.output, run.messages) == ("stopped", "ready\n", ["HI", b"ba"])


def test_runs_overlap_in_an_event_loop_and_each_has_its_own_tools(engine, write):
    program = write("n: int", "inferlet.log(n=n)\nreturn await inferlet.call('meet')")
    both = threading.Barrier(2, timeout=PATIENCE)

    def start(n):
        return engine.start(program, n=n, tools={"meet": lambda: [n, both.wait() < 2]})

    async def notebook():
        runs = await asyncio.gather(start(1), start(2))
        assert [(run.value, run.rows) for run in runs] == [([n, True], [{"n": n}]) for n in (1, 2)]
        assert [item async for item in runs[0]] == [("row", {"n": 1})]
        assert engine.run(write("", "return 1")).value == 1
        async for _ in (endless := engine.start(write("", "inferlet.log(a=1)\nawait asyncio.sleep(999)"))):
            break
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endless, 0.05)
        assert endless.wait(PATIENCE).status == "stopped"

    asyncio.run(notebook())


def test_ctrl_c_stops_a_sweep_and_keeps_its_rows_and_the_engine(engine, write):
    program = write("n: int", "inferlet.log(a=n)\nawait inferlet.call('press')\nawait asyncio.sleep(999)")
    with pytest.raises(KeyboardInterrupt):
        engine.run(program, sweep={"n": [1, 2]}, tools={"press": lambda: signal.raise_signal(signal.SIGINT)})
    assert (engine.last_run.wait(PATIENCE).status, engine.last_run.rows) == ("stopped", [{"n": 1, "a": 1}])
    assert engine.run(write("", "return 1")).value == 1


def test_several_models_and_a_dead_engine(write, quantized_gguf):
    before = set(psutil.Process().children())
    with Engine(quantized_gguf, f"draft={MODEL}", kv_tokens=64, threads=1) as engine:
        run = engine.start(
            write("", "inferlet.log(name=inferlet.model('draft').name)\nawait asyncio.sleep(999)")
        )
        next(iter(run))
        (child,) = set(psutil.Process().children()) - before
        child.kill()
        with pytest.raises(RunFailed, match="stopped unexpectedly"):
            run.wait(PATIENCE)
        assert run.rows == [{"name": "draft"}]
    with pytest.raises(EngineError, match="was closed"):
        engine.run("completion")


@pytest.mark.slow
def test_an_engine_that_fails_to_load_or_is_forgotten_leaves_no_process(write, quantized_gguf):
    before = set(psutil.Process().children())
    with pytest.raises(EngineError, match="Model not found"):
        Engine("absent.gguf")
    assert Engine(MODEL, kv_tokens=64, threads=1).start(write("", "return 1")).wait(PATIENCE).value == 1
    wait_until(lambda: not any(map(alive, set(psutil.Process().children()) - before)))


@pytest.mark.slow
def test_memory_does_not_grow_with_tokens(engine, write):
    body = """
    ctx = inferlet.Context()
    ctx.fill("1, 2, 3,")
    await inferlet.map(lambda _: ctx.fork().generate(1), range(n))
    """
    program = write("n: int", body)
    engine.run(program, n=8)
    tracemalloc.start()
    try:
        run = engine.run(program, n=2000)
        gc.collect()
        assert (run.status, tracemalloc.get_traced_memory()[0] < 200_000) == ("finished", True)
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_the_manuals_scripts_run(tmp_path, quantized_gguf):
    page = (ROOT / "docs" / "scripting.md").read_text("utf-8")
    (tmp_path / "sums.csv").write_text("question,answer\nWhat is 1 + 1?,2\n")
    script = "\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL))
    (tmp_path / "manual.py").write_text(re.sub(r'(?<=Instruct")', ", threads=1", script))
    done = subprocess.run(
        [sys.executable, "manual.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "temperature" in done.stdout


def test_a_chat_template_comes_from_a_file(quantized_gguf, write, tmp_path):
    (file := tmp_path / "t.jinja").write_bytes("é\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    program = write("", "ctx = inferlet.Context()\nctx.user('Hi')\nreturn ctx.model.detokenize(ctx.tokens)")
    with Engine(MODEL, kv_tokens=256, threads=1, chat_template=file) as engine:
        assert engine.run(program).value == "é\nHi"
    with pytest.raises(EngineError, match=r"Cannot read the chat template file .*gone\.jinja"):
        Engine(MODEL, chat_template=tmp_path / "gone.jinja")
