"""Kills the application and its engine at random moments. Exits 1 if anything is lost. Needs Linux."""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from benchmarks.kills import disks
from benchmarks.kills.victims import Aim, Fault, require, wait_for
from benchmarks.window import choose_display, scratch_home

if TYPE_CHECKING:
    from benchmarks.kills.scenes import Scene

_PATIENCE, _EXIT_SECONDS = 120, 10
_SCENES = "editing", "job", "serving", "download", "conversion", "build"
_EARLY_SHARE, _START_SECONDS = 0.15, 3.0


def _trial(scene: "Scene", disk: disks.Disk | None, rng: random.Random) -> str:
    """Returns who was killed. A full disk fills before the start, or in the middle of the work."""
    aim, early = rng.choice(get_args(Aim)), bool(disk) and rng.random() < _EARLY_SHARE
    delay = rng.uniform(0, _START_SECONDS if early else scene.seconds) if disk else scene.seconds
    filled_after = rng.uniform(0, delay) if disk and disk.kind == "full" and rng.random() < 0.7 else 0
    spare = rng.choice([0, 0, 1 << 12, 1 << 16, 1 << 20])
    scene.set_up()
    if disk and not filled_after:
        disk.spoil(spare)
    victims = scene.victims = scene.start()

    def over() -> bool:
        return any(each.status is not None for each in victims)

    try:
        begun = early or wait_for(lambda: over() or scene.has_begun(), _PATIENCE)
        require(begun, f"it hangs at its start, after {[each.said[-3:] for each in victims]}")
        if disk and filled_after:
            time.sleep(filled_after)
            disk.spoil(spare)
        wait_for(over, delay - filled_after)
        hit = [each.kill(aim) for each in victims]
        if aim == "engine" and scene.ends:
            wait_for(lambda: all(each.status is not None for each in victims), _EXIT_SECONDS * any(hit))
            require(
                not any(each.status is None for each, own in zip(victims, hit, strict=True) if own),
                "it hangs",
            )
        elif aim == "engine":
            scene.outlive_engine()
    finally:
        late = [each.kill("app") for each in victims]
        scene.wind_down()
        try:
            for each in victims:
                each.bury(_EXIT_SECONDS)
        finally:
            if disk:
                disk.mend()
    scene.check()
    return aim if any(hit) else "app" if any(late) else "nobody"


def _models(folder: Path) -> tuple[Path, Path, Path, Path]:
    from engine.models.convert import convert
    from tests import tiny_families, tiny_models

    sizes = {"small": {}, "large": {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}}
    for name, size in sizes.items():
        tiny_models.save(folder / name, tiny_models.byte_level(), **size)
        convert(folder / name, folder / f"{name}.gguf", name, "Q8_0", lambda *_, **__: None)
    _, hybrid = tiny_families.saved("qwen3_5_text")
    return folder / "small.gguf", hybrid, folder / "large.gguf", folder / "large"


def _play(scene: "Scene", count: int, disk: disks.Disk, rng: random.Random) -> int:
    """Prints its row, and returns its faults. On a sound disk, work that ends before the kill does not count."""
    tally = Counter[str]()
    if scene.name in ("editing", "job"):
        _trial(scene, None, rng)  # so that there is something to lose
    while tally.total() - tally["nobody"] * (disk.kind == "ordinary") < count:
        try:
            tally[_trial(scene, disk, rng)] += 1
        except Fault as fault:
            tally["fault"] += 1
            print(f"{scene.name}, trial {tally.total()}: {fault}", file=sys.stderr, flush=True)
    scene.finish()
    cells = [tally[key] for key in (*get_args(Aim), "nobody", "fault")]
    print(f"| {scene.name} | {' | '.join(map(str, cells))} |", flush=True)
    return tally["fault"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--disk", choices=get_args(disks.Kind), default="ordinary")
    parser.add_argument(
        "--only", nargs="+", choices=_SCENES, default=_SCENES, metavar="SCENE", help=", ".join(_SCENES)
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.disk != "ordinary":
        disks.enter_namespace()
    from tests.local_hub import LocalHub

    choose_display()
    with (
        disks.mounted(options.disk) as disk,
        scratch_home(disk.root),
        tempfile.TemporaryDirectory() as models,
    ):
        hub, rng = LocalHub(), random.Random(options.seed)
        os.environ.update(
            HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(disk.root / "hub"), HF_HUB_DISABLE_PROGRESS_BARS="1"
        )
        from benchmarks.kills import scenes, serving  # huggingface_hub reads those as it is imported

        stage = scenes.Stage(disk.root, disk.kind != "ordinary", *_models(Path(models)), rng, Counter())
        hub.repositories[scenes.REPOSITORY] = {"model-Q8_0.gguf": stage.large.read_bytes()}
        kinds = scenes.Editing, scenes.Job, serving.Serving, scenes.Download, scenes.Conversion, scenes.Build
        chosen = [kind(stage) for kind in kinds if kind.name in options.only]
        each_share = options.count / sum(scene.share for scene in chosen)
        print(
            "| During | App killed | Engine killed | All killed | Ended before | Faults |\n"
            + "|---" * 6
            + "|"
        )
        faults = sum(_play(scene, max(round(scene.share * each_share), 1), disk, rng) for scene in chosen)
        hub.stop()
    print("\nPromised and found: " + "; ".join(f"{count:,} {what}" for what, count in stage.kept.items()))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
