"""The script for a machine with a GPU must tell a crash and a hang from a missed target, and report each."""

import subprocess
import sys

import psutil

from benchmarks.gpu.stages import ROOT, Stage, report, run

HANGS = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


def outcome(code, limit=60):
    return run(Stage("It", ("-c", code), 1, {1: "missed a target"}), limit)


def test_the_report_has_each_stages_verdict_and_output():
    results = [outcome(code) for code in ("print('né')", "raise SystemExit(1)", "1 / 0")]
    assert [each.verdict for each in results] == ["passed", "missed a target", "failed with status 1"]
    text = report(results)
    assert "| It | missed a target |" in text
    assert "\nné\n" in text
    assert "ZeroDivisionError" in text
    assert run(Stage("It", ("-c", "print('SKIPPED')"), 1, proof="PASSED"), 60).verdict == "skipped"


def test_a_mistyped_model_is_refused_before_any_stage(tmp_path):
    flags = ["--model", tmp_path / "none.gguf", "--report", tmp_path / "report.md"]
    command = [sys.executable, "-m", "benchmarks.gpu", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Model not found" in done.stderr


def test_a_stage_that_hangs_is_ended_with_its_children():
    limits = (0.5, 5, 50)  # A busy machine may need longer to start the child.
    result = next(each for each in (outcome(HANGS, limit) for limit in limits) if each.output)
    assert result.verdict == "out of time"
    children = [each for each in psutil.process_iter(["status"]) if each.pid == int(result.output)]
    _, alive = psutil.wait_procs([each for each in children if each.info["status"] != "zombie"], 1)
    assert all(each.status() == "zombie" for each in alive)
