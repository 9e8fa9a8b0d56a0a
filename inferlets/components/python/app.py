"""Continues a prompt, on Pie's 0.2 interface alone. docs/components.md shows how to build it."""

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import forward, runtime, tokenize
from wit_world.imports import inferlet_core_common as common

KV_PAGE = 0


class Run(exports.Run):
    def run(self) -> None:
        arguments = runtime.get_arguments()
        if len(arguments) != 2 or not arguments[0] or not arguments[1].isdecimal():
            raise Err("expected two arguments: PROMPT and TOKENS")
        model = runtime.get_model(runtime.get_all_models()[0])
        assert model
        queue, tokenizer, size = (
            model.create_queue(),
            tokenize.get_tokenizer(model),
            model.get_kv_page_size(),
        )
        tokens, cached = tokenizer.tokenize(arguments[0]), 0
        end = len(tokens) + int(arguments[1])
        pages = common.allocate_resources(queue, KV_PAGE, end // size + 1)

        while len(tokens) < end:
            last_page, last_slot = divmod(len(tokens) - 1, size)
            step = forward.create_forward_pass(queue)
            forward.input_tokens(
                step, tokens[cached:], list(range(cached, len(tokens)))
            )
            forward.kv_cache(step, pages[: last_page + 1], last_slot + 1)
            forward.output_tokens_top_p(step, [len(tokens) - cached - 1], 0.8, 0.95)
            result = step.execute()
            assert result
            result.pollable().block()
            cached = len(tokens)
            tokens += result.get_tokens() or []
        runtime.set_return(tokenizer.detokenize(tokens))
