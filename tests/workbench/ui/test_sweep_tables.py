"""The launch form sweeps over a table's rows."""

import psutil
from PySide6.QtWidgets import QLabel

from tests.workbench.ui.test_experiments import copied, finish, form_of, open_file, repeat, shown, sweep
from tests.workbench.ui.test_resuming import take_offer
from workbench.ui.panels.results import ResultsPanel

SUMS = """async def main(question, expected: int, bias: int = 0):
    answer = sum(map(int, question.split("+"))) + bias
    return {"correct": answer == expected}
"""
TABLE = "topic;Question;expected\nsmall;1+1;2\nsmall;2+2;5\nlarge;30+30;60\nlarge;40+40;80\n"


def begin(user, folder, table):
    (folder / "sums.py").write_text(SUMS)
    (folder / "sums.csv").write_text(table, encoding="utf-8-sig")
    open_file(user, folder / "sums.py")
    form = form_of(user, "question")
    form.table_file.edit.setText("sums.csv")
    return form


def means(panel):
    """Leaves out the confidence interval."""
    return [line[:3] for line in shown(panel)]


def test_a_table_in_the_form_gives_an_accuracy(open_window, tiny, tmp_path):
    user = open_window(tiny)
    form = begin(user, tmp_path, TABLE.replace(";60", ";sixty"))
    user.wait(lambda: "sums.csv, row 3 (topic 'large'): expected must be a whole" in form.problem.text())
    user.command("Run: Run")
    finish(user)
    assert ("row 3" in form.problem.text(), user.session.runs) == (True, [])

    (tmp_path / "sums.csv").write_text(TABLE)
    user.drop(form.table_file, tmp_path / "sums.csv")
    user.wait(lambda: form.detail.text() == "sweep of 4 runs")
    assert (form.problem.text(), form.table_note.text()) == ("", "Only in Results: topic.")
    assert [isinstance(field, QLabel) for field in form.fields.values()] == [True, True, False]
    user.start_run()
    finish(user)
    panel = user.show(ResultsPanel)
    assert shown(panel)[:3] == [
        ["topic", "question", "expected", "correct"],
        ["small", "1+1", "2", "true"],
        ["small", "2+2", "5", "false"],
    ]
    user.click(panel.means)
    assert means(panel) == [["setting", "rows", "mean correct"], ["all rows", "4", "0.75"]]
    user.click(panel.means)

    sweep(user, bias="0, 1")
    assert form.detail.text() == "sweep of 2 × 4 = 8 runs"
    user.start_run()
    finish(user)
    user.click(panel.means)
    assert means(panel) == [["bias", "rows", "mean correct"], ["0", "4", "0.75"], ["1", "4", "0.25"]]
    words = copied(user, "Run: Copy its sweep as command")
    assert psutil.WINDOWS or words[words.index("--sweep") :][:4] == [
        *("--sweep", "bias=0, 1", "--sweep", str(tmp_path / "sums.csv"))
    ]
    assert "--" not in words

    form.table_file.edit.clear()
    assert not any(isinstance(field, QLabel) for field in form.fields.values())
    assert form.detail.text() == "sweep of 2 runs"


def test_a_changed_table_is_not_resumed_and_runs_again_only_after_a_question(open_window, tiny, tmp_path):
    user = open_window(tiny)
    begin(user, tmp_path, TABLE.replace("2+2", "two")).copies.setValue(2)
    user.start_run()
    finish(user)
    assert "row 2 of sums.csv: " in user.banner("sweep").text.text()
    take_offer(user, "sweep", "Resume")
    user.wait(lambda: len(user.session.runs) == 16)
    finish(user)
    assert [run.provenance.kept for run in user.session.runs[8:]] == [True] * 6 + [False] * 2

    (tmp_path / "sums.csv").write_text(TABLE)
    take_offer(user, "sweep", "Resume")
    assert "its table has changed" in user.banner("run").text.text()
    run = repeat(user, "table has changed")
    assert [each.status for each in run.series] == ["finished"] * 8
    panel = user.show(ResultsPanel)
    user.click(panel.means)
    assert [line[1:] for line in means(panel)] == [["rows", "mean correct"], ["4", "0.75"], ["4", "0.75"]]
