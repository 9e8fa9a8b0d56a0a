"""The benchmark's work as a Pie 0.2 component, with the calls that Pie's own SDKs make for each token."""

from collections.abc import Iterator

from wit_world import exports
from wit_world.imports import forward, message, poll, runtime, tokenize
from wit_world.imports import inferlet_core_common as common

PROMPT = "Once upon a time, in a village at the edge of a great forest,"


def _steps() -> Iterator[int]:
    """As many as each message says."""
    while True:
        count = message.receive()
        count.pollable().block()
        yield from range(int(count.get() or 0))


class Run(exports.Run):
    def run(self) -> None:
        model = runtime.get_model(runtime.get_all_models()[0])
        assert model
        queue, size = model.create_queue(), model.get_kv_page_size()
        tokens, cached = tokenize.get_tokenizer(model).tokenize(PROMPT), 0
        pages: list[int] = []
        for _ in _steps():
            positions = list(range(cached, cached := cached + len(tokens)))
            if missing := -(-cached // size) - len(pages):
                pages += common.allocate_resources(queue, 0, missing)
            step = forward.create_forward_pass(queue)
            forward.input_tokens(step, tokens, positions)
            forward.kv_cache(step, pages, (cached - 1) % size + 1)
            forward.attention_mask(step, [[position + 1] for position in positions])
            forward.output_tokens_top_p(step, [len(tokens) - 1], 0.8, 0.95)
            result = step.execute()
            assert result
            poll.poll([result.pollable()])
            result.get_distributions()
            tokens = result.get_tokens() or []
