"""Works out what the launch form shows of its table, before anything runs."""

from pathlib import Path
from typing import NamedTuple

from engine.protocol.errors import EngineError
from engine.protocol.values import Parameter, Signature
from workbench.client.sweep_tables import listed, read_table
from workbench.state.workspace.launch_form import LaunchForm


class TablePreview(NamedTuple):
    rows: int = 0  # It is 0 if the sweep cannot run.
    parameters: frozenset[str] = frozenset()  # The table's columns set these.
    note: str = ""
    problem: str = ""


def preview(form: LaunchForm, parameters: list[Parameter], folder: Path) -> TablePreview:
    """Reads the table, and checks every row."""
    names, notes = frozenset[str](), list[str]()
    try:
        table = read_table(form.table.strip(), folder)
        matched = table.match(Signature(parameters=parameters))
        names = frozenset(each.name for each in matched.values())
        if others := [name for name in table.columns if name not in matched]:
            notes.append(f"Only in Results: {listed(others)}.")
        form.settings(parameters, folder, notes.append)
    except (EngineError, ValueError) as error:
        return TablePreview(0, names, "", str(error))
    return TablePreview(len(table.rows), names, " ".join(notes))
