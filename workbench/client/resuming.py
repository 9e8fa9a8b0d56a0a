"""Decides whether an interrupted sweep may go on, by comparing all that its results depend on."""

import itertools
from collections.abc import Iterable, Sequence

from engine.protocol.errors import EngineError
from engine.protocol.values import ModelInfo
from workbench.client.environment import RunEnvironment
from workbench.client.planning import PlannedRun
from workbench.client.resume_file import ResumeFile, digest
from workbench.client.run_handle import Input, Repeated

MODELS = "the model"


def models_digest(models: Iterable[ModelInfo]) -> str:
    return digest((each.name, each.digest, each.loras, each.options.kv_type) for each in models)


def conditions_of(
    steps: Sequence[PlannedRun], environment: RunEnvironment, models: Iterable[ModelInfo]
) -> dict[str, str]:
    """Returns a digest of each thing that a sweep's results depend on. It reads the tools file."""
    files = {file.argument: file.digest or file.data for step in steps for file in step.launch.supplies.files}
    program, tools = steps[0].launch.program, environment.tools
    return {
        "the program": digest([program.source.removeprefix(b"\xef\xbb\xbf"), program.digest]),
        "an argument or a swept value": digest(step.setting.arguments for step in steps),
        **{f"the file {name}": digest([data]) for name, data in files.items()},
        "a tool": digest([tools.definitions, tools.code()]),
        MODELS: models_digest(models),
    }


def input_so_far(input: Input | None) -> list[tuple[int, str]]:
    read = [each.kept[:] if isinstance(each, Repeated) else list(each) for each in input or ()]
    return [(len(items), digest(items)) for items in read]


def check(
    file: ResumeFile, conditions: dict[str, str], environment: RunEnvironment, input: Input | None
) -> None:
    """Raises EngineError unless the rest of the sweep would fit its finished settings. It may wait for input."""
    for problem in _problems(file, conditions, environment, input):
        raise EngineError(f"The sweep cannot be resumed: {problem}. Run it again from its start.")


def _problems(
    file: ResumeFile, conditions: dict[str, str], environment: RunEnvironment, input: Input | None
) -> Iterable[str]:
    earlier = file.header.conditions
    yield from (
        f"{name} has changed" for name in earlier | conditions if earlier.get(name) != conditions.get(name)
    )
    for name, source in file.modules.items():
        if environment.module(name).source != source:
            yield f"the module {name} has changed"
    for each in file.finished:
        if each.shared:
            yield f"setting {each.index + 1} {each.shared}, which later settings could see"
    for items, (count, wanted) in zip(
        input or (), file.finished[-1].input if file.finished else (), strict=False
    ):
        if digest(items if isinstance(items, list) else itertools.islice(items, count)) != wanted:
            yield "its input has changed"
