"""A guest of the 0.1.1 world, made from its WIT alone. Its last message is its value."""

from scripted import run_script, wait
from wit_world import exports
from wit_world.imports import (
    allocate,
    core,
    forward,
    forward_text,
    input_image,
    input_text,
    output_text,
    poll,
    tokenize,
)

MODULES = [allocate, core, forward, forward_text, input_image, input_text, output_text, poll, tokenize]


def by_position(queue, pages, length, tokens, positions, outputs):
    """`forward` on fresh embeds, and the distributions after its last `outputs` inputs."""
    inputs, results = list(range(len(tokens))), list(range(5000, 5000 + outputs))
    allocate.allocate_embeds(queue, inputs + results)
    input_text.embed_text(queue, inputs, tokens, positions)
    forward.forward(queue, (length - 1) % 16 + 1, pages, inputs, results)
    result = output_text.get_next_token_distribution(queue, results)
    allocate.deallocate_embeds(queue, inputs + results)
    return wait(result).get()


class Run(exports.Run):
    def run(self):
        model = core.get_model(core.get_all_models()[0])
        core.send(run_script(core.get_arguments(), {**globals(), "model": model, "q": model.create_queue()}))
