"""A guest of the 0.2 world, made from its WIT alone."""

from scripted import Err, run_script, wait  # noqa: F401
from wit_world import exports
from wit_world.imports import evolve, forward, image, kvs, message, poll, runtime, tokenize
from wit_world.imports import inferlet_actor_common as actor
from wit_world.imports import inferlet_adapter_common as adapter
from wit_world.imports import inferlet_core_common as common

PAGE, EMBEDDING, ADAPTER = range(3)
MODULES = [evolve, forward, image, kvs, message, poll, runtime, tokenize, actor, adapter, common]


def build(queue, tokens, pages=None, start=0, positions=None, mask=None, with_adapter=None, seed=None):
    """A pass without outputs, whose inputs go to the slots from `start` on."""
    step, end = forward.create_forward_pass(queue), start + len(tokens)
    forward.input_tokens(step, tokens, list(range(start, end)) if positions is None else positions)
    if pages is not None:
        forward.kv_cache(step, pages[: (end + 15) // 16], (end - 1) % 16 + 1)
    if mask is not None:
        forward.attention_mask(step, mask)
    if with_adapter is not None:
        adapter.set_adapter(step, with_adapter)
    if seed is not None:
        evolve.set_adapter_seed(step, seed)
    return step


def ask(queue, tokens, *arguments, indices=None, **options):
    """Submit a pass that asks for distributions; by default, the one after its last input."""
    step = build(queue, tokens, *arguments, **options)
    forward.output_distributions(step, [len(tokens) - 1] if indices is None else list(indices), 1, None)
    return step.execute()


def tops(result):
    return wait(result).get_distributions()


class Run(exports.Run):
    def run(self):
        names = dict(globals())
        if models := runtime.get_all_models():
            model = runtime.get_model(models[0])
            queue = model.create_queue()
            names.update(model=model, q=queue, allocate=lambda *what: common.allocate_resources(queue, *what))
        runtime.set_return(run_script(runtime.get_arguments(), names))
