"""lm-eval scores a multiple-choice task through the endpoint as it does through transformers."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from tests.conftest import SHARED_HOME
from tests.support import EXACT_MODEL, MODEL
from tests.workbench.server.support import Server

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Lyon", "Saint-Malo"], 0),
    ("Which animal barks?", ["A cat", "A dog", "An owl"], 1),
    ("What is 7 times 8?", ["15", "78", "56"], 2),
    ("What makes the tides?", ["The pull of the Moon", "Fish", "The wind from the café 🙂"], 0),
    ("Which of these is the coldest?", ["Steam", "Tea", "Ice"], 2),
    ("What do bees make?", ["Milk", "Honey", "Wool"], 1),
]
EVALUATE = """
import json, site, sys
site.addsitedir(sys.argv[1])
import datasets, lm_eval, pyarrow

kind, arguments, questions = json.load(sys.stdin)
rows = [dict(zip(("question", "choices", "answer"), each)) for each in questions]
quiz = datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint="quiz")
task = {
    "task": "quiz",
    "custom_dataset": lambda **_: datasets.DatasetDict(test=quiz),
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
found = lm_eval.simple_evaluate(kind, arguments, [task], batch_size=4, device="cpu", bootstrap_iters=0)
answers = [each for sample in found["samples"]["quiz"] for each in sample["filtered_resps"]]
print(json.dumps([found["results"]["quiz"], answers]))
"""


@pytest.fixture(scope="session")
def packages():
    """Returns a folder with lm-eval and those of its dependencies that this environment lacks."""
    folder = SHARED_HOME / f"lm-eval-0.4.13-{sys.implementation.cache_tag}"
    SHARED_HOME.mkdir(parents=True, exist_ok=True)

    def pip(*arguments):
        command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
        environment = {**os.environ, "PIP_CONSTRAINT": ""}
        return subprocess.run(command, check=True, env=environment, stdout=subprocess.PIPE).stdout

    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=SHARED_HOME) as drafts:
        if not folder.exists():
            report = json.loads(pip("--dry-run", "--report", "-", "lm-eval[api,hf]==0.4.13"))
            lacking = ["{name}=={version}".format_map(each["metadata"]) for each in report["install"]]
            pip("--no-deps", "--no-compile", "--target", draft := Path(drafts, "packages"), *lacking)
            draft.rename(folder)
    return folder


@pytest.mark.slow
def test_local_completions_gives_the_scores_of_the_hf_back_end(packages, exact_gguf, tmp_path):
    def evaluate(kind, **arguments):
        done = subprocess.run(
            [sys.executable, "-c", EVALUATE, packages],
            input=json.dumps([kind, arguments, QUESTIONS]),
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    with Server("--model", EXACT_MODEL, "--kv-type", "f32", "--kv-tokens", 4096, "--threads", 1) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        scores, answers = evaluate("local-completions", model="any", base_url=url, tokenizer_backend="remote")
    expected_scores, expected = evaluate("hf", pretrained=MODEL, dtype="float32")
    assert len(answers) == 3 * len(QUESTIONS)
    assert [value for value, _ in answers] == pytest.approx([value for value, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in answers] == [greedy for _, greedy in expected]
    assert scores == expected_scores
