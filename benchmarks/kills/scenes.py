"""What the product is doing when it is killed, and what must be there afterwards."""

import csv
import hashlib
import itertools
import json
import math
import os
import random
import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import safetensors.numpy

from benchmarks.kills.typist import PROGRAM
from benchmarks.kills.victims import Victim, require
from engine.models import hf_cache
from engine.models.fetch_and_convert import prepare
from engine.models.sources import converted_dir, parse_source, ready_file
from engine.protocol.home import cache_dir
from engine.runtime.shared.checkpoints import checkpoint_path
from engine.sandbox.runner import runner_path
from workbench.recordings import library
from workbench.recordings.format import RecordingError, read_batch, read_contents
from workbench.state.workspace.settings import SettingsStore

REPOSITORY = "made-up/model"
_GRACE_SECONDS = 2
_JOB = """
import hashlib, inferlet

async def main(name: str):
    adapter = inferlet.Adapter(rank=8, population=2)
    for number in range(400):
        adapter.update([number, number + 1], [0.0, 1.0])
        await adapter.save("latest")
        digest = hashlib.sha256(await adapter.save(f"{name}-{number}")).hexdigest()
        inferlet.log(number=number, digest=digest, text='a "b",\\n' * 20, **{f"column {number // 7}": 1})
"""


class Stage(NamedTuple):
    root: Path  # on the disk under test
    troubled: bool
    small: Path  # This is a GGUF file.
    hybrid: Path  # This one has recurrent layers.
    large: Path  # This one takes a while to fetch or convert.
    folder: Path  # The large one was converted from this.
    rng: random.Random
    kept: Counter[str]  # what has been promised, and was there


class Scene(ABC):
    name: str
    share: int  # of a hundred trials
    seconds: float  # about how long its work lasts
    ends = True  # by itself, and when its engine dies

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.victims: list[Victim] = []
        self._numbers = itertools.count()

    def set_up(self) -> None:
        """While the disk is sound."""
        self.own = self.stage.root / f"{self.name}{next(self._numbers)}"

    @abstractmethod
    def start(self) -> list[Victim]: ...

    @abstractmethod
    def has_begun(self) -> bool: ...

    @abstractmethod
    def check(self) -> None:
        """Once the victims have ended, and the disk is sound again. Raises Fault."""

    def outlive_engine(self) -> None:
        """Runs between the kill of its engine and its own, unless it `ends`. May raise Fault."""
        time.sleep(self.stage.rng.uniform(0.2, 1))

    def wind_down(self) -> None:  # noqa: B027
        """Runs after the kills, also in a trial that has found a fault."""

    def finish(self) -> None:  # noqa: B027
        """After the last trial."""


def _events_in(path: Path) -> int:
    return sum(map(len, itertools.takewhile(bool, (read_batch(path, n) or [] for n in itertools.count(1)))))


def check_recording(path: Path, finished: bool) -> None:
    try:
        contents = read_contents(path)
    except RecordingError as error:
        require(not finished, f"a finished recording is lost: {error}")
        return
    require(contents.whole or not finished, f"{path.name} was finished, and is now cut off")
    require(_events_in(path) == contents.events, f"{path.name} lacks events that it lists")
    ended = contents.runs and all(run.status for run in contents.runs)
    require(ended or not contents.whole, f"{path.name} passes for whole")


class Editing(Scene):
    """Half the time, two windows share the home. Each starts with what those before it have left."""

    name, share, seconds, ends = "editing", 32, 5.0, False

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._edits, self._recordings = set[str](), set[Path]()

    def set_up(self) -> None:
        super().set_up()
        self._files = [Path(f"{self.own}{twin}.py") for twin in "ab"[: self.stage.rng.choice([1, 2])]]
        for path in self._files:
            path.write_text(PROGRAM)

    def start(self) -> list[Victim]:
        models = self.stage.small, self.stage.hybrid
        return [
            Victim("benchmarks.kills.typist", self.stage.rng.choice(models), path) for path in self._files
        ]

    def has_begun(self) -> bool:
        return all(any(kind == "typed" for kind, *_ in each.said) for each in self.victims)

    def check(self) -> None:
        for victim, path in zip(self.victims, self._files, strict=True):
            self._note_promises(victim, path.read_text())
        with closing(SettingsStore()) as store:
            settings, trouble = store.load()
        require(not trouble, trouble or "")
        texts = [path.read_text() for path in self.stage.root.glob(f"{self.name}*.py")]
        require(all(text.endswith(PROGRAM) for text in texts), "a source file is cut short")
        lost = self._edits.difference(
            *(text.split("\n") for text in texts + [t.text or "" for t in settings.tabs])
        )
        self._edits -= lost
        typed = ((line, each.killed_at - moment) for each in self.victims for _, line, moment in each.said)
        oldest = max((age for line, age in typed if line in lost), default=math.inf)
        require(not lost, f"{len(lost)} edits are lost, up to {oldest:.1f} s old: {sorted(lost)[:5]}")
        for path in {*library.folder().glob("*.pierec"), *self._recordings}:
            check_recording(path, path in self._recordings)
        self.stage.kept["edits"], self.stage.kept["window recordings"] = (
            len(self._edits),
            len(self._recordings),
        )

    def _note_promises(self, victim: Victim, stored: str) -> None:
        """A window that has said that it cannot keep unsaved text promises only what it has saved."""
        errors = {kind: text for kind, text, _ in victim.said if kind.endswith(" error")}
        for kind in ("bug error", "model error"):
            require(kind not in errors, errors.get(kind, ""))
        require(victim.status == -9, f"the window ended by itself:\n{victim.complaints}")
        warned = self.stage.troubled and "autosave error" in errors
        for kind, subject, moment in victim.said:
            require(kind != "outdated", f"{subject} came back older than its file")
            if kind == "typed" and moment < victim.killed_at - _GRACE_SECONDS and not warned:
                self._edits.add(subject)
            elif kind == "saved":
                require(subject in stored.split("\n"), f"the saved line {subject} is lost")
                self.stage.kept["saves"] += 1
                if subject.startswith("#"):
                    self._edits.add(subject)
            elif kind == "asked":
                require("has changed on disk" in subject, f"it asks: {subject}")
                self.stage.kept["texts that came back with a question"] += 1
            elif kind == "recorded":
                self._recordings.add(Path(subject))


class Job(Scene):
    """`run` writes rows and a recording, and its inferlet saves checkpoints."""

    name, share, seconds = "job", 24, 1.5

    def set_up(self) -> None:
        super().set_up()
        self.own.mkdir()
        (self.own / "job.py").write_text(_JOB)
        self._table = self.own / self.stage.rng.choice(["rows.csv", "rows.jsonl"])
        self._had_latest = checkpoint_path("latest").exists()

    def start(self) -> list[Victim]:
        files = "--output", self._table, "--record", self.own / "job.pierec"
        return [_run(self.own / "job.py", self.stage.small, "--json", *files, "--", "--name", self.own.name)]

    def has_begun(self) -> bool:
        return bool(self._shown())

    def _shown(self) -> list[str]:
        """`run` prints a row once it is in the file."""
        return [event["row"]["digest"] for event in self.victims[0].said if "row" in event]

    def _written(self) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), self._table.open(newline="") as file:
            return list(
                csv.DictReader(file, strict=True) if self._table.suffix == ".csv" else map(json.loads, file)
            )
        return []

    def check(self) -> None:
        shown, rows = self._shown(), self._written()
        require([row["digest"] for row in rows[: len(shown)]] == shown, "a written row is lost")
        require(not any(None in (*row, *row.values()) for row in rows), "a row is cut short")
        for number, row in enumerate(rows):
            data = checkpoint_path(f"{self.own.name}-{number}").read_bytes()
            require(hashlib.sha256(data).hexdigest() == row["digest"], "a saved checkpoint has changed")
        latest = checkpoint_path("latest")
        require(latest.exists() or not (rows or self._had_latest), "the checkpoint `latest` is lost")
        for path in latest.parent.glob("*.safetensors"):
            safetensors.numpy.load_file(path)
            if path != latest:
                path.unlink()
        check_recording(self.own / "job.pierec", self.victims[0].status == 0 and not self.stage.troubled)
        self.stage.kept["rows, each with its checkpoint"] += len(rows)
        shutil.rmtree(self.own)


def _run(program: object, model: Path, *arguments: object) -> Victim:
    return Victim("workbench", "run", program, "--model", model, "--threads=1", "--kv-tokens=256", *arguments)


def _holds(folder: Path, pattern: str) -> bool:
    with suppress(FileNotFoundError):  # a temporary folder has gone meanwhile
        return any(folder.rglob(pattern))
    return False


class _Pull(Scene):
    """Half the time, two pull the same model. The next pull must end in the very same file."""

    source: str

    def start(self) -> list[Victim]:
        return [
            Victim("workbench", "models", "pull", self.source) for _ in range(self.stage.rng.choice([1, 2]))
        ]

    def check(self) -> None:
        whole = self.stage.large.read_bytes()
        for path in (*hf_cache.root().rglob("*.gguf"), *converted_dir().rglob("*.gguf")):
            require(path.read_bytes() == whole, f"{path.name} passes for whole")
        path = ready_file(parse_source(self.source)) or prepare(self.source, lambda *_, **__: None)
        require(path.read_bytes() == whole, "the next pull gives another file")
        self.stage.kept["models"] += 1
        for folder in (hf_cache.root(), converted_dir()):
            shutil.rmtree(folder, ignore_errors=True)


class Download(_Pull):
    name, share, seconds, source = "download", 12, 0.3, REPOSITORY

    def has_begun(self) -> bool:
        return _holds(hf_cache.root(), "*.resume")


class Conversion(_Pull):
    name, share, seconds = "conversion", 10, 0.8

    def set_up(self) -> None:
        self.source = str(self.stage.folder)

    def has_begun(self) -> bool:
        return _holds(converted_dir(), "*.lock")


class Build(Scene):
    """Each build starts among the remains of those before it, and the last is left to finish."""

    name, share, seconds = "build", 4, 40.0

    def set_up(self) -> None:
        self._home = self.stage.root / "newcomer"
        self._runner = self._home / "cache" / runner_path().relative_to(cache_dir())
        self._runner.with_suffix(".lock").unlink(missing_ok=True)

    def start(self) -> list[Victim]:
        with mock.patch.dict(os.environ, PIE_WORKBENCH_HOME=str(self._home)):
            return [_run("completion", self.stage.small, "--", "--max-tokens=1")]

    def has_begun(self) -> bool:
        return self._runner.with_suffix(".lock").exists()

    def check(self) -> None:
        if self._runner.exists():
            stamp = self._runner.stat().st_mtime_ns
            self.finish()
            require(self._runner.stat().st_mtime_ns == stamp, "half a sandbox passed for whole")
            self._runner.unlink()

    def finish(self) -> None:
        (victim,) = self.start()
        victim.bury(600)
        require(victim.status == 0, f"the sandbox no longer builds:\n{victim.complaints}")
        self.stage.kept["sandboxes"] += 1
