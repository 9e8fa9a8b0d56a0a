"""Models, tokenizers and templates as Pie's guests see them, and that every function can be called."""

import json
import shutil
import uuid
from pathlib import Path

import jinja2
import markupsafe
import minijinja
import pytest
import regex
from blake3 import blake3
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from engine.backend.text.pie_template import appending_template, plain_template
from engine.backend.text.template import ChatTemplate
from engine.protocol import events
from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from tests import tiny_models
from tests.engine.api.pie.support import CURRENT, GUESTS, Guest, assert_tops
from tests.reference import Reference
from tests.support import MODEL, Engine

NAME = MODEL.split("/")[1]
CHAT = [("user", " Hi {{ there }} <b>\n"), ("assistant", 'Say "what"?\\n'), ("user", "Ещё раз")]


def test_the_runtime_and_both_debug_queries(pie):
    other = pie.paused("")
    version, own, models, found, answers = pie("""
        queries = ["ping", "get_instance_count", "get_server_instance_count", "list_running_instances"]
        results = [*map(runtime.debug_query, [*queries, "list_in_memory_programs", "x"]), *map(q.debug_query, ["ping", "x"])]
        traits = [runtime.get_all_models_with_traits(each) for each in ([], model.get_traits(), ["tokenize", "image"])]
        return runtime.get_version(), runtime.get_instance_id(), traits, runtime.get_model("smollm2"), [wait(r).get() for r in results]
    """)
    pie.resume(other)
    digest = blake3(pie.path.read_bytes()).hexdigest()
    assert (version, str(uuid.UUID(own)), models, found) == ("0.2.0", own, [[NAME], [NAME], []], None)
    assert answers[:3] + answers[5:] == ["pong", "2", "0", "Unknown query: x", "pong", "unknown query"]
    assert answers[3].splitlines()[1] == f"Instance ID: {own}, Program Hash: {digest}"
    assert digest in answers[4].splitlines()


def test_an_error_result_fails_the_run_and_output_is_kept(pie):
    result = pie.run("print('so far', flush=True)\nruntime.set_return('unused')\nraise Err('it broke')")
    assert (result.output, result.failure.message, result.events[-1].value) == ("so far\n", "it broke", None)


def test_the_tokenizer(pie, reference):
    text = "<|im_start|>Héllo  12 worlds' 거북이 \n\n  7!<|im_end|>" * 12
    ids, back, half, (ordinary, pieces), special, pattern, stops = pie(
        """
        tokenizer = tokenize.get_tokenizer(model)
        ids, listed = tokenizer.tokenize(text), [tokenizer.get_vocabs(), tokenizer.get_special_tokens()]
        listed = [(ids, [piece.hex() for piece in pieces]) for ids, pieces in listed]
        half = tokenizer.detokenize(tokenizer.tokenize("거")[:1])
        return ids, tokenizer.detokenize(ids), half, *listed, tokenizer.get_split_regex(), model.get_stop_tokens()
        """,
        text=text,
    )
    theirs = reference.tokenizer
    # The model's own file: transformers' class for it leaves out the step that cuts out digits.
    published = Tokenizer.from_pretrained(MODEL)
    assert (ids, back, half) == (published.encode(text).ids, text, "\ufffd")
    spelled = {token: bytes.fromhex(piece).decode() for token, piece in zip(*special, strict=True)}
    assert spelled == {token: added.content for token, added in theirs.added_tokens_decoder.items()}
    assert sorted([*ordinary, *spelled]) == list(range(49152))
    assert all(
        bytes.fromhex(piece).decode(errors="replace") == theirs.decode([token])
        for token, piece in list(zip(ordinary, pieces, strict=True))[::50]
    )
    assert {"<|im_end|>", "<|endoftext|>"} <= set(stops)
    plain = text.replace("<|", "")
    splits = published.pre_tokenizer.pre_tokenize_str(plain)
    assert regex.findall(pattern, plain) == [plain[start:end] for _, (start, end) in splits]
    assert "detokenize: token id 49152" in pie.failure("tokenize.get_tokenizer(model).detokenize([49152])")


def appended(template, turns):
    """As Pie's SDK does it: a message at a time, in MiniJinja."""
    text = ""
    for index, (role, content) in enumerate(turns):
        message = {"role": role, "content": content, "reasoning_content": None, "tool_calls": None}
        last = index == len(turns) - 1
        text += minijinja.render_str(
            template, messages=[message], add_generation_prompt=last, begin_of_sequence=not text
        )
    return text


@pytest.mark.parametrize("turns", [CHAT, [("system", "Be brief."), *CHAT], [*CHAT, ("tool", "42")]])
def test_the_prompt_template_renders_a_message_at_a_time_in_minijinja(pie, reference, turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert appended(pie("return model.get_prompt_template()"), turns) == expected


@pytest.mark.parametrize(
    "stock",
    [
        "{{ bos_token }}{% for m in messages %}<h>{{ m.role }}</h>\n\n{{ m.content.strip() }}<e>{% endfor %}"
        "{% if add_generation_prompt %}<h>assistant</h>\n\n{% endif %}",
        "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('roles must alternate') }}{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% if loop.last and m.role == 'assistant' %}"
        "<think></think>{% endif %}{{ m.content }}\"\\\n{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
    ],
    ids=["headers", "alternating", "rewriting"],
)
def test_other_styles_of_template_append_to_the_same_text(stock):
    messages = [{"role": role, "content": content} for role, content in CHAT]
    (expected,), _ = render_jinja_template(
        [messages], chat_template=stock, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
    )
    template = appending_template(ChatTemplate(stock, "<s>", "</s>"), "<s>")
    assert appended(template, CHAT) == expected
    assert "Be brief." in appended(template, [("system", "Be brief."), *CHAT])


RENDERERS = [minijinja.render_str, lambda source, **values: jinja2.Template(source).render(values)]


@pytest.mark.parametrize("render", RENDERERS, ids=["minijinja", "jinja"])
def test_tool_calls_and_odd_characters_are_rendered(render):
    use = {"name": "add", "arguments": {"a": [1, 2.5, None, True], "b": 'x"\\\r\n\t<{{'}}
    call = {"role": "assistant", "content": "", "tool_calls": [use]}
    assert render(plain_template(bos := "{{ {# {%\r\n{"), messages=[call], begin_of_sequence=True) == (
        f"{bos}Assistant: <tool_call>\n{json.dumps(use)}\n</tool_call>\n"
    )


def test_the_template_has_no_string_literal_for_which_jinja_needs_a_codec(pie):
    tokens = jinja2.Environment().lex(pie("return model.get_prompt_template()"))
    assert {"data", "string"} & {kind for _, kind, _ in tokens} == {"data"}


@pytest.mark.slow
def test_jinja_inside_a_python_component_renders_the_models_template(engine, reference, tmp_path):
    """As in Pie's Python SDK, the build has only the modules that importing Jinja loads."""
    folder = shutil.copytree(GUESTS, tmp_path / "guest")
    for package in (jinja2, markupsafe):
        source = Path(package.__file__).parent
        shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("*.so", "*.pyd", "*.pyc"))
    (folder / "templating.py").write_text("import jinja2\nfrom current import Run")
    guest = Guest(engine, ("templating", *CURRENT[1:]), folder)
    messages = [{"role": role, "content": content} for role, content in [("system", "Be brief."), *CHAT]]
    render = """
        import jinja2
        template = jinja2.Template(source or model.get_prompt_template())
        return template.render(messages=messages, add_generation_prompt=True, begin_of_sequence=True)
        """
    expected = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert guest(render, messages=messages, source=None) == expected
    assert guest.failure(render, messages=messages, source="{{ 'a literal' }}")


def test_several_models_at_once_each_with_its_own_pools(tmp_path, exact_gguf, reference, x):
    tiny_models.save(tmp_path, tiny_models.byte_level())
    with Engine(exact_gguf, kv_tokens=64, kv_type="f32") as engine:
        engine.ask(LoadModel(f"{tmp_path}:F32", ModelOptions(64, "f32"), alias="qwen-3-tiny"))
        ids, pointers, listed, padding, space, large, small = Guest(engine, CURRENT)(
            """
            tiny = runtime.get_model(runtime.get_all_models()[1])
            queues, tokenizer = [q, tiny.create_queue()], tokenize.get_tokenizer(tiny)
            pointers = [common.allocate_resources(queue, PAGE, 4) for queue in queues]
            common.export_resources(q, PAGE, [3], "one")
            results = [ask(queue, tokens, pages) for queue, tokens, pages in zip(queues, (x[:20], [5, 6, 7]), pointers)]
            space = dict(zip(*tokenizer.get_vocabs()))[tokenizer.tokenize(" ")[0]].decode()
            return (
                [each.get_service_id() for each in (model, q, tiny, queues[1])], pointers,
                common.get_all_exported_resources(queues[1], PAGE), tokenizer.detokenize([319]), space, *map(tops, results),
            )
            """,
            x=x,
        )
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert (pointers, listed, padding, space) == ([[0, 1, 2, 3]] * 2, [], "", "Ġ")
    assert_tops(large, reference.logits(x[:20])[-1:])
    assert_tops(small, Reference(tmp_path).logits([5, 6, 7])[-1:])


@pytest.mark.parametrize(
    ("world", "call", "name"),
    [
        ("pie", "image.embed_image(q, [], b'', 0)", "inferlet:image/image#embed-image"),
        ("pie", "actor.GlobalContext('a')", "inferlet:actor/common#[constructor]global-context"),
        ("pie", "actor.Adapter('a')", "inferlet:actor/common#[constructor]adapter"),
        ("pie", "actor.Optimizer('a')", "inferlet:actor/common#[constructor]optimizer"),
        ("old", "input_image.embed_image(q, [], b'', 0)", "pie:inferlet/input-image#embed-image"),
    ],
)
def test_what_is_not_supported_links_and_says_so(request, world, call, name):
    assert (
        request.getfixturevalue(world).failure(call) == f"the inferlet called {name}, which is not supported"
    )


# Wraps every function and method of the generated bindings, and leaves `uncalled` with those not called.
WATCH = """
uncalled = set()
def watch(owner, name, title):
    original = getattr(owner, name)
    uncalled.add(title)
    setattr(owner, name, lambda *arguments: (uncalled.discard(title), original(*arguments))[1])
for module in MODULES:
    for name, item in list(vars(module).items()):
        if getattr(item, "__module__", None) != module.__name__ or name == "Priority":
            continue
        title = f"{module.__name__.split('.')[-1]}.{name}"
        for owner, member in [(item, each) for each in vars(item) if each[0] != "_"] if isinstance(item, type) else [(module, name)]:
            watch(owner, member, title if owner is module else f"{title}.{member}")
"""
SHARED = """
for method in ("name", "description", "traits", "prompt_template", "service_id"):
    getattr(model, f"get_{method}")()
q = rt.get_model(rt.get_all_models()[0]).create_queue()
q.get_service_id(), q.set_priority(priorities.LOW), wait(q.synchronize()).get(), wait(q.debug_query("")).get()
rt.get_version(), rt.get_instance_id(), rt.get_arguments(), rt.get_all_models_with_traits([]), rt.debug_query("")
store.store_set("k", ""), store.store_get("k"), store.store_exists("k"), store.store_list_keys(), store.store_delete("k")
subscription, claim = talk.subscribe("t"), talk.receive()
talk.broadcast("t", ""), wait(subscription).get(), subscription.unsubscribe(), talk.send(""), claim.get()
poll.poll([claim.pollable(), subscription.pollable()]), claim.pollable().ready()
tokenizer.detokenize(tokenizer.tokenize("a")), tokenizer.get_vocabs()
"""


def test_every_function_of_the_0_2_world(small):
    names = "rt, store, talk, priorities, tokenizer = runtime, kvs, message, common.Priority, tokenize.get_tokenizer(model)"
    uncalled = small(f"""{WATCH}{names}{SHARED}
runtime.set_return(""), model.get_stop_tokens(), model.get_kv_page_size(), image.calculate_embed_size(q, 1, 1)
tokenizer.get_split_regex(), tokenizer.get_special_tokens(), message.receive_blob()
pages, vectors, (lora,) = (common.allocate_resources(q, kind, 1) for kind in range(3))
common.export_resources(q, PAGE, pages, "e"), common.import_resources(q, PAGE, "e")
common.get_all_exported_resources(q, PAGE), common.release_exported_resources(q, PAGE, "e")
evolve.initialize_adapter(q, lora, 1, 1, 1, 1, 0.1), evolve.update_adapter(q, lora, [1], [1], 0)
adapter.upload_adapter(q, lora, "", wait(adapter.download_adapter(q, lora, "every function")).get())
step = build(q, [1], pages, mask=[[1]], with_adapter=lora, seed=1)
forward.output_embeddings(step, vectors, [0]), step.execute()
forward.input_embeddings(step, vectors, [0]), forward.sampling_mask(step, []), forward.output_distributions(step, [0], 1, 1)
forward.output_tokens(step, [0], 1), forward.output_tokens_top_k(step, [0], 1, 1), forward.output_tokens_top_p(step, [0], 1, 1)
forward.output_tokens_min_p(step, [0], 1, 1), forward.output_tokens_top_k_top_p(step, [0], 1, 1, 1)
result, blob = wait(step.execute()), common.Blob(b"")
result.get_tokens(), result.get_distributions(), common.deallocate_resources(q, PAGE, pages)
blob.read(0, blob.size()), message.send_blob(blob)
return sorted(uncalled)
""")
    assert [name for name in uncalled if not name.startswith("inferlet_actor")] == ["image.embed_image"]


def test_every_function_of_the_0_1_1_world(old):
    """`forward-with-adapter` needs a LoRA file, so test_lora.py calls it."""
    result = old.run(f"""{WATCH}global q
rt, store, talk, priorities, tokenizer = core, core, core, core.Priority, tokenize.get_tokenizer(q){SHARED}
model.get_version(), model.get_license()
print(core.get_version(), allocate.get_kv_page_size(q), forward.get_all_adapters(q), model.get_traits(), flush=True)
allocate.allocate_kv_pages(q, [7]), allocate.export_kv_pages(q, [7], "e", False), allocate.import_kv_pages(q, [8], "e")
allocate.get_all_exported_kv_pages(q), allocate.unexport_kv_pages(q, "e"), allocate.copy_kv_page(q, 7, 8, 0, 1, 1)
forward_text.forward_text_no_output(q, 1, [7], [1], [0], []), forward.mask_kv_page(q, 7, [True])
wait(forward_text.forward_text(q, 1, [7], [1], [0], [], [0])).get(), by_position(q, [7], 1, [1], [0], 1)
input_image.calculate_embed_size(q, 1, 1)
allocate.deallocate_kv_pages(q, [7])
return sorted(uncalled)
""")
    assert result.failure is None, result.failure.message
    assert (
        result.of(events.MessageSent)[-1].text
        == '["forward.forward_with_adapter", "input_image.embed_image"]'
    )
    assert result.output == "0.1.1 16 [] ['input_text', 'tokenize', 'output_text']\n"
