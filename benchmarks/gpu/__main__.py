"""Runs the logit tests on this machine's GPU and then a short benchmark, and writes a report.

Exits 0 if every stage has passed, 2 if there is no GPU, and 1 otherwise.
"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.gpu.stages import NO_GPU, PASSED, ROOT, Result, Stage, report, run
from engine.models.sources import parse_source
from engine.protocol.errors import EngineError

_ON_THE_CPU = "no GPU"
_ROWS = {"stream": 2, "batches": 2, "prefill": 1, "vocabulary": 4, "adapters": 2}  # Each has its weight.


def _stages(model: str) -> list[Stage]:
    """A stage leaves its spare time to the later ones. No row needs llama-server, which takes minutes to build."""
    # Collecting the other files' tests would take a good part of the time.
    marked = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in file.read_bytes()]
    files = [file.relative_to(ROOT).as_posix() for file in marked]
    tests = "-m", "pytest", *files, "-m", "gpu", "-v", "--no-header", "--tb=short"
    benchmark = "-m", "benchmarks", "--model", model, "--rounds", "3", "--only"
    return [
        Stage("Devices", ("-m", "benchmarks.gpu.describe", model), 5, {NO_GPU: _ON_THE_CPU}),
        Stage("Logit tests", tests, 12, proof="PASSED"),
        *(
            Stage(f"Benchmark: {row}", (*benchmark, row), weight, {1: "missed a target"})
            for row, weight in _ROWS.items()
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the benchmark")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=570, help="for all stages; default: %(default)s")
    parser.add_argument("--without-gpu", action="store_true", help="go on if there is no GPU")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    try:
        parse_source(options.model)
    except EngineError as error:
        parser.error(str(error))
    try:
        options.report.write_text(report([]), encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write {options.report}: {error.strerror}")

    model = str(path.resolve()) if (path := Path(options.model)).exists() else options.model
    end, stages = time.monotonic() + options.seconds, _stages(model)
    results: list[Result] = []
    for index, stage in enumerate(stages):
        share = stage.weight / sum(each.weight for each in stages[index:])
        print(f"{stage.title}: ", end="", flush=True)
        results.append(result := run(stage, share * (end - time.monotonic())))
        print(f"{result.verdict} ({result.seconds:.0f} s)", flush=True)
        if result.verdict.startswith("failed"):
            print(" ", *result.output.splitlines()[-1:], flush=True)
        options.report.write_text(report(results), encoding="utf-8")  # The machine may be taken away.
        if result.verdict == _ON_THE_CPU and not options.without_gpu:
            print("llama.cpp finds no GPU. `pie-workbench doctor` checks the build and the devices.")
            return 2
    print(f"The report is in {options.report}.")
    return int(any(each.verdict != PASSED for each in results))


if __name__ == "__main__":
    sys.exit(main())
