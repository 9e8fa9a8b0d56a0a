"""Every example, on the real model, for the property that it is there to show."""

import ast
import itertools
import re
import sqlite3

import jsonschema
import numpy as np
import pytest

from engine.protocol import events
from engine.protocol.commands import CloseInput, LoadModel, SendBlob, SendMessage
from engine.protocol.values import ModelOptions
from inferlets import GALLERY
from tests.engine.api.pie.support import matches
from tests.engine.debug.support import Past
from tests.support import MODEL, Engine, Hosting
from workbench.client.environment import RunEnvironment
from workbench.client.programs import examples, read_program
from workbench.client.tools import Toolbox
from workbench.state.session.session import Session


@pytest.fixture(scope="module")
def quick(quantized_gguf):
    """For what needs no exact logits."""
    with Engine(MODEL) as engine:
        yield engine


def run(engine, name, *arguments, seed=1):
    result = engine.run(read_program(examples()[name]), *map(str, arguments), seed=seed)
    assert result.failure is None, result.failure.traceback or result.failure.message
    return replayed(engine, result)


def replayed(engine, result):
    """Whatever an example is tested for, its replay must also print and return the same."""
    visit = Past(engine, result.events[0].run).visit
    assert (visit.halt.reason, visit.output, visit.value) == ("end", result.output, result.events[-1].value)
    return result


def constant(name, wanted):
    """A literal at the top of an example, or the default of one of its parameters."""
    tree = ast.parse(examples()[name].read_text("utf-8"))
    values = {
        ast.unparse(getattr(node, "target", None) or node.targets[0]): node.value
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign)
    }
    main = tree.body[-1].args
    values |= {each.arg: value for each, value in zip(main.args[::-1], main.defaults[::-1], strict=False)}
    return ast.literal_eval(values[wanted])


def computed(result):
    return sum(len(event.tokens) for event in result.of(events.PassSubmitted))


def viewed(result):
    session = Session()
    session.apply(result.events)
    return session.runs[0]


def assert_nothing_is_computed_twice(result, slack=0):
    """No pass starts before the end of the last one in its context, or in the context that it was forked from."""
    ends = {}
    for event in result.of((events.ContextOpened, events.PassSubmitted)):
        if isinstance(event, events.ContextOpened):
            ends[event.context] = event.length
        else:
            # A page from the prefix cache begins earlier, but none of it is computed.
            assert event.reused or event.position >= ends[event.queue] - slack
            ends[event.queue] = event.position + len(event.tokens)
    assert len(result.of(events.PassSubmitted)) > 2


def widest_batch(engine, result):
    return max(map(len, engine.batches(result)))


def test_the_gallery_lists_every_example_and_each_opens_with_a_few_lines():
    assert sorted(itertools.chain(*GALLERY.values())) == sorted(examples())
    for path in examples().values():
        source = path.read_text("utf-8")
        assert 2 <= len([line for line in ast.get_docstring(ast.parse(source)).splitlines() if line]) <= 3, (
            path.name
        )
        limit = 110 if path.stem == "self_consistency" else 64  # That one also grades its answers.
        assert len(source.splitlines()) <= limit, path.name


def test_completion(engine, reference):
    prompt = reference.encode(constant("completion", "prompt"))
    assert (
        run(engine, "completion", "--max-tokens", 6).output
        == reference.tokenizer.decode(prompt + reference.greedy(prompt, 6)) + "\n"
    )


@pytest.mark.slow
def test_the_hand_written_loop_equals_generate(quick):
    body = f"ctx = inferlet.Context()\nctx.user({constant('decode_loop', 'prompt')!r})\nreturn await ctx.generate(48, 0)"
    assert run(quick, "decode_loop").text == quick.do(body).text != ""


@pytest.mark.slow
def test_chat_prefills_only_the_new_turn(quick):
    number = quick.launch(read_program(examples()["chat"]), "--temperature", "0", "--max-tokens", "20")
    for command in (
        SendMessage(number, "My name is Quentin."),
        SendMessage(number, "What is my name?"),
        CloseInput(number),
    ):
        quick.ask(command)
    result = quick.finish(number)
    assert "Quentin" in result.output.splitlines()[-1]
    assert_nothing_is_computed_twice(result)


@pytest.mark.slow
def test_messaging_answers_texts_and_files_and_sends_the_exchange_back(quick):
    number = quick.launch(read_program(examples()["messaging"]))
    for command in (
        SendMessage(number, "Hi!"),
        SendBlob(number, b"Cats sleep a lot."),
        CloseInput(number),
        CloseInput(number, True),
    ):
        quick.ask(command)
    result = quick.finish(number)
    (blob,), replies = result.of(events.BlobSent), result.of(events.MessageSent)
    assert len(replies) == 2
    assert all(
        text in blob.data.decode() for text in ("> Hi!", "> Cats sleep", *(reply.text for reply in replies))
    )


@pytest.mark.slow
def test_best_of_n_returns_the_likeliest_and_computes_the_prompt_once(quick):
    result = run(quick, "best_of_n")
    scores = [line.split(maxsplit=1) for line in result.output.splitlines()]
    assert (len(scores), widest_batch(quick, result)) == (4, 4)
    assert [str(max(float(score) for score, _ in scores)), repr(result.text)] in [
        [str(float(s)), text] for s, text in scores
    ]
    assert_nothing_is_computed_twice(result)


@pytest.mark.slow
def test_beams_and_their_scores_equal_those_of_transformers(engine, reference):
    inputs = reference.tokenizer(constant("beam_search", "prompt"), return_tensors="pt")
    options = {
        "num_beams": 3,
        "num_return_sequences": 3,
        "length_penalty": 0,
        "max_new_tokens": 12,
        "do_sample": False,
    }
    theirs = reference.model.generate(**inputs, **options, output_scores=True, return_dict_in_generate=True)
    result = run(engine, "beam_search")
    scores, texts = zip(*(line.split(maxsplit=1) for line in result.output.splitlines()), strict=True)
    assert list(texts) == [repr(reference.tokenizer.decode(tokens[-12:])) for tokens in theirs.sequences]
    assert list(map(float, scores)) == pytest.approx(theirs.sequences_scores.tolist(), abs=2e-3)
    assert computed(result) == inputs.input_ids.shape[1] + 3 * 11


@pytest.mark.slow
def test_scores_of_candidates_equal_those_of_transformers(engine, reference):
    prompt, result = reference.encode(constant("score_candidates", "prompt")), run(engine, "score_candidates")
    assert len(result.value) == 4
    for text, score in result.value.items():
        tokens = prompt + reference.encode(f" {text}")
        assert score == pytest.approx(
            reference.logprobs(tokens)[range(len(prompt) - 1, len(tokens) - 1), tokens[len(prompt) :]].sum(),
            abs=1e-3,
        )
    assert_nothing_is_computed_twice(result)


@pytest.mark.slow
def test_a_prefix_tree_computes_each_part_once_and_gives_what_separate_prompts_would(engine, reference):
    result, levels = run(engine, "prefix_tree", "--max-tokens", 2), constant("prefix_tree", "LEVELS")
    preamble = reference.encode(constant("prefix_tree", "preamble"))
    parts = sum(
        2**depth * len(reference.encode(part)) for depth, level in enumerate(levels) for part in level
    )
    assert computed(result) == len(preamble) + parts + 8
    for line, path in zip(result.output.splitlines(), itertools.product(*levels), strict=True):
        tokens = preamble + [token for part in path for token in reference.encode(part)]
        assert (
            line.split()
            == f"{''.join(path)} {reference.tokenizer.decode(reference.greedy(tokens, 2))}".split()
        )


@pytest.mark.slow
def test_tree_of_thought_goes_on_from_its_best_rated_thoughts(quick):
    result = run(quick, "tree_of_thought", "--max-tokens", 12)
    first, second = (
        [line.split("%  ") for line in block.splitlines()]
        for block in result.output.strip("\n").split("\n\n")
    )
    assert (len(first), len(second)) == (3, 6)
    assert result.text in [f"{thought}\n{second[0][1]}" for _, thought in first[:2]]
    assert [int(rating) for rating, _ in second] == sorted(
        (int(rating) for rating, _ in second), reverse=True
    )
    assert_nothing_is_computed_twice(result, slack=1)


@pytest.mark.slow
def test_graph_of_thought_merges_every_draft_into_one(quick):
    result = run(quick, "graph_of_thought", "--max-tokens", 12)
    branches = [
        b"".join(token.piece for token in branch.tokens).decode(errors="replace")
        for branch in viewed(result).tree.branches[1:]
    ]
    thoughts = re.findall(r"^- (.*?)\n(?=- |\Z)", result.output, re.MULTILINE | re.DOTALL)
    assert (len(branches), len(thoughts), thoughts[-1]) == (7, 7, result.text)
    assert all(
        any(thought in merge.split("assistant\n")[0] for merge in branches[4:]) for thought in thoughts[:-1]
    )
    assert_nothing_is_computed_twice(result)


@pytest.mark.slow
def test_skeleton_of_thought_expands_its_points_together(quick):
    result = run(quick, "skeleton_of_thought", "--max-tokens", 12)
    assert (
        len(re.findall(r"^[A-Z][a-z ]+: \w", result.text, re.MULTILINE)) == widest_batch(quick, result) == 3
    )
    assert_nothing_is_computed_twice(result, slack=1)


@pytest.mark.slow
def test_recursion_of_thought_splits_no_deeper_than_asked_and_shares_its_prefix(quick):
    result = run(quick, "recursion_of_thought", "--max-tokens", 12)
    (task, parts), *deeper = (line.split(" -> ") for line in result.output.splitlines())
    assert task == constant("recursion_of_thought", "task")
    assert {task for task, _ in deeper} <= set(parts.split(" + "))
    assert result.text
    assert_nothing_is_computed_twice(result, slack=1)


@pytest.mark.parametrize("temperature", [0, 2])
@pytest.mark.slow
def test_json_fits_its_schema(quick, temperature):
    record = run(quick, "json_schema", "--temperature", temperature).value
    jsonschema.validate(record, constant("json_schema", "SCHEMA"))
    assert temperature or (record["name"], record["age"]) == ("Maria Silva", 34)


@pytest.mark.parametrize("temperature", [0, 2, 5])
@pytest.mark.slow
def test_the_grammars_sql_runs(quick, temperature):
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE books(title, author, year, price)")
    assert database.execute(run(quick, "grammar", "--temperature", temperature).text).description
    database.close()


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_the_detector_separates_marked_from_plain_text(quick, seed):
    scores = run(quick, "watermark", seed=seed).value
    assert scores["marked"] > 4 > 3 > scores["plain"]


@pytest.mark.slow
def test_a_prefix_is_computed_by_one_run_and_later_ones_give_the_same_text(engine, reference):
    def children(result):
        started = [
            e.run
            for e in engine.events
            if isinstance(e, events.RunStarted) and e.parent == result.events[0].run
        ]
        return [engine.finish(number) for number in started]

    first, second = (children(run(engine, "prefix_cache", "--max-tokens", 5)) for _ in range(2))
    engine.do("for name in inferlet.exports(): inferlet.release(name)")
    assert [computed(child) > 100 for child in first + second] == [True, False, False, False]
    prompt = reference.chat(
        ("system", constant("prefix_cache", "MANUAL")), ("user", "Where is the cafe?"), prompt=True
    )
    assert (
        first[1].text.split("] ")[1]
        == second[1].text.split("] ")[1]
        == reference.tokenizer.decode(reference.greedy(prompt, 5))
    )


def assert_greedy_in_fewer_passes(result, reference, prompt):
    tokens = [
        event.choice.token
        for event in result.of(events.TokenChosen)
        if event.context == result.of(events.ContextOpened)[0].context
    ]
    assert reference.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
    assert result.text == reference.tokenizer.decode(tokens, skip_special_tokens=True)
    passes = [
        event
        for event in result.of(events.PassSubmitted)
        if event.model == result.of(events.ContextOpened)[0].model
    ]
    assert len(passes) < 0.9 * len(tokens)


@pytest.mark.slow
def test_ngram_speculation(engine, reference):
    prompt = reference.chat(("user", constant("ngram_speculation", "PROMPT")), prompt=True)
    assert_greedy_in_fewer_passes(run(engine, "ngram_speculation"), reference, prompt)


@pytest.mark.slow
def test_jacobi_decoding(engine, reference):
    assert_greedy_in_fewer_passes(
        run(engine, "jacobi"), reference, reference.encode(constant("jacobi", "prompt"))
    )


@pytest.mark.slow
def test_a_draft_model(exact_gguf, quantized_gguf, reference, quick):
    prompt = reference.chat(("user", constant("draft_model", "prompt")), prompt=True)
    with Engine(exact_gguf, kv_type="f32", kv_tokens=512) as engine:
        engine.ask(LoadModel(str(quantized_gguf), ModelOptions(512), alias="draft"))
        assert_greedy_in_fewer_passes(run(engine, "draft_model"), reference, prompt)
    assert "drafts for itself" in run(quick, "draft_model", "--max-tokens", 4).output


DRAWS = events.TokenChosen, events.LogitsCombined


def assert_logits_under(visible, result, reference, tokens):
    """Each drawn token's distribution is the one that transformers gives under the mask."""
    drawn = [event.choice for event in result.of(DRAWS)]
    tokens = tokens + [choice.token for choice in drawn]
    logits = reference.logits(tokens, None, visible(len(tokens)))[-len(drawn) - 1 :]
    assert drawn
    assert all(
        matches((c.distribution.ids, c.distribution.probs), row)
        for c, row in zip(drawn, logits, strict=False)
    )


@pytest.mark.parametrize(("name", "sink"), [("sliding_window", 0), ("attention_sink", 4)])
@pytest.mark.slow
def test_windows_equal_transformers_under_their_mask_and_their_pages_stay_bounded(
    engine, reference, name, sink
):
    def visible(size):
        return np.tri(size, dtype=bool) & (~np.tri(size, k=-20, dtype=bool) | (np.arange(size) < sink))

    result = run(engine, name, "--window", 20, "--max-tokens", 80)
    assert_logits_under(visible, result, reference, reference.encode(constant(name, "prompt")))
    assert len(result.of(DRAWS)) == 80
    assert max(event.used for event in result.of((events.PagesChanged, events.ResourcesChanged))) == 3 + bool(
        sink
    )


@pytest.mark.slow
def test_a_hierarchical_mask_equals_transformers_and_takes_one_pass(engine, reference):
    def flatten(node, path=()):
        text, children = node
        own = [(token, path) for token in reference.encode(text)]
        return own + [
            entry for index, child in enumerate(children) for entry in flatten(child, (*path, index))
        ]

    tokens, paths = zip(*flatten(constant("hierarchical_mask", "NOTES")), strict=True)

    def visible(size):
        mask = np.tri(size, dtype=bool)
        mask[: len(paths), : len(paths)] &= np.array(
            [[own[: len(other)] == other for other in paths] for own in paths]
        )
        return mask

    result, prompt = (
        run(engine, "hierarchical_mask"),
        [*tokens, *reference.encode(constant("hierarchical_mask", "question"))],
    )
    assert_logits_under(visible, result, reference, prompt)
    assert result.of(events.PassSubmitted)[0].tokens == prompt


@pytest.mark.slow
def test_react_uses_its_tools_and_keeps_its_kv(quick):
    result = run(quick, "react")
    assert (result.text, re.findall(r"-> (\d+)", result.output)) == (str(23 * 37), ["37", "851"])
    assert_nothing_is_computed_twice(result, slack=1)


@pytest.mark.slow
def test_tool_agent_answers_from_its_tools_result(quantized_gguf):
    host = RunEnvironment(tools=Toolbox.from_file(examples()["tool_agent"].with_name("tools") / "example.py"))
    with Hosting(MODEL) as engine:
        result = engine.hosted(host, read_program(examples()["tool_agent"]))
    assert f"{12 * 1609.344:.1f}" in result.text


@pytest.mark.slow
def test_codeact_runs_the_models_code_and_keeps_its_kv(quick):
    result = run(quick, "codeact")
    assert f"-> {sum(n * n for n in range(21))}\n" in result.output
    assert_nothing_is_computed_twice(result, slack=2)


@pytest.mark.slow
def test_every_message_of_the_swarm_arrives_in_order(quick):
    first_event, result = len(quick.events), run(quick, "swarm", "--max-tokens", 8)
    seen = quick.events[first_event:]
    assert not [event for event in seen if isinstance(event, events.MessageDropped)]
    for stage, role in enumerate(["plotter", "writer", "editor", "finished"], 1):
        texts = [
            e.text.split("\n") for e in seen if isinstance(e, events.Broadcast) and e.topic.endswith(role)
        ]
        assert [(lines[0], len(lines)) for lines in texts] == [
            (subject, stage) for subject in constant("swarm", "subjects")
        ]
    assert result.output == "".join("\n".join(lines) + "\n\n" for lines in texts)


@pytest.mark.slow
def test_evolution_raises_the_held_out_reward_and_its_checkpoint_restores_it(quick):
    result = run(quick, "evolution")
    before, after, restored = result.value.values()
    assert after > before + 0.5
    assert restored == pytest.approx(after, abs=0.05)
    curve = [event.y for event in result.of(events.Plotted) if event.name == "held-out reward"]
    assert (curve[0], curve[-1], len(curve)) == (before, after, 9)
