"""Gathers the files, sources and command line that repeat a run. These functions access the disk."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from blake3 import blake3

from engine.protocol.errors import EngineError
from engine.protocol.home import data_dir
from engine.protocol.source import SourceForm, encode_source
from engine.protocol.values import InputFile, ModelInfo, ModelOptions, Program
from workbench.client.environment import read_files
from workbench.client.programs import examples
from workbench.client.settings import Axis, command_line
from workbench.client.uploads import array_file
from workbench.state.session.run_state import RunState
from workbench.state.workspace.documents import load
from workbench.state.workspace.launch_form import quoted

_UTF8 = SourceForm(bom=b"\xef\xbb\xbf")  # The byte order mark overrides any coding line in the source.


def program_of(run: RunState) -> Program:
    """Returns the run's program. A component needs only its digest, since the engine keeps it compiled."""
    if run.component:
        return Program(run.program, b"", run.component.digest)
    return Program(run.program, encode_source(run.source, _UTF8))


def files_of(runs: Iterable[RunState]) -> tuple[list[InputFile], list[str], list[str]]:
    """Reads the runs' files again. Also returns a sentence for each changed file, and each missing one."""
    files, changed, gone = [], [], []
    for old, run in {file: each for each in runs for file in each.files}.items():
        try:
            (file,) = read_files([old.argument], [old.argument], Path(run.provenance.folder))
        except EngineError as error:
            gone.append(str(error))
            continue
        files.append(file)
        if (file.digest or blake3(file.data).hexdigest()) != old.digest:
            changed.append(f"{old.argument} has changed since run #{run.number} read it.")
    return files, changed, gone


def array_files_of(run: RunState) -> list[InputFile]:
    """Returns the array files for a what-if. One that has changed or gone is only named, as the engine may have it."""
    files = []
    for old in (each for each in run.files if each.uploaded):
        files.append(InputFile(old.argument, Path(old.argument).name, b"", old.digest, old.size))
        path = Path(run.provenance.folder) / Path(old.argument).expanduser()
        with suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size == old.size:  # Opening a pipe would block.
                with path.open("rb") as opened:
                    if (file := array_file(old.argument, path, opened)) and file.digest == old.digest:
                        files[-1] = file
    return files


def holds(path: Path, text: str) -> bool:
    try:
        return load(path).text == text
    except (OSError, ValueError):
        return False


def place_sources(run: RunState) -> tuple[Path, bool]:
    """Returns the program's path, and whether it is a copy of since-changed sources. Raises OSError."""
    path = Path(run.provenance.path) if run.provenance.path else None
    if run.component:
        return path or Path(run.program), False
    modules = {each.file: each.source for each in run.modules.values() if each.file.endswith(".py")}
    if path and all(
        holds(path.parent / name, text) for name, text in {path.name: run.source, **modules}.items()
    ):
        return path, False
    sources = {**modules, (name := f"{Path(run.program).stem}.py"): run.source}
    folder = data_dir() / "sources" / blake3(repr(sorted(sources.items())).encode()).hexdigest()[:12]
    for file, text in sources.items():
        # A recording could name any path, so only paths that consist of identifiers are written.
        if file == name or all(map(str.isidentifier, PurePosixPath(file.removesuffix(".py")).parts)):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(encode_source(text, _UTF8))
    return folder / name, True


def _engine_words(models: Iterable[ModelInfo]) -> list[str]:
    words, usual, models = [], ModelOptions(), list(models)
    for model in models:
        words += ["--model", f"{model.name}={model.source}" if len(models) > 1 else model.source]
        for lora in model.options.loras:
            words += ["--lora", f"{lora.name}={lora.path}"]
    for name in ("kv_tokens", "kv_type", "gpu_layers") if models else ():
        if (value := getattr(models[0].options, name)) != getattr(usual, name):
            words += ["--" + name.replace("_", "-"), str(value)]
    templates = {model.options.chat_template for model in models}
    if len(templates) == 1 and (template := templates.pop()):  # The flag holds for every model.
        file = data_dir() / "sources" / f"{blake3(template.encode()).hexdigest()[:12]}.jinja"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(template.encode())
        words += ["--chat-template", str(file)]
    return words


def fixed_arguments(run: RunState) -> list[str]:
    """Returns the arguments that all the runs of its sweep have in common."""
    names = [*(name for name, _ in run.provenance.sweeps if name), *run.provenance.columns]
    flags = {"--" + name.replace("_", "-") for name in names}
    nones = {"--no-" + flag[2:] for flag in flags}
    return [word for word in run.arguments if word.partition("=")[0] not in flags and word not in nones]


def command_for(run: RunState, program: Path, server: list[str], whole_sweep: bool) -> str:
    """Returns a command that repeats the run from any folder. The `server` flags replace the model flags."""
    facts, files = run.provenance, {each.argument for each in run.files}

    def absolute(word: str) -> str:
        return str(Path(facts.folder) / Path(word).expanduser())

    def settled(word: str) -> str:
        flag, _, value = word.partition("=")
        return f"{flag}={absolute(value)}" if value in files else absolute(word) if word in files else word

    sweeps = [Axis(*each) for each in facts.sweeps] if whole_sweep else []
    for index, sweep in enumerate(sweeps):
        if not sweep.name:
            sweeps[index] = Axis("", absolute(sweep.text))
        elif files & set(words := [word for word, _ in sweep.words()]):
            sweeps[index] = Axis(sweep.name, ",".join(quoted(absolute(word)) for word in words))
    example = next((name for name, path in examples().items() if path.resolve() == program), None)
    return command_line(
        example or str(program),
        list(map(settled, fixed_arguments(run) if whole_sweep else run.arguments)),
        seed=run.seed,
        tools=facts.tools,
        sweeps=sweeps,
        options=server or _engine_words(run.models),
    )
