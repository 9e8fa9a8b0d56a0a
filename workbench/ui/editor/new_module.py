"""Carries out File > New module, which makes an empty module beside the current program."""

import asyncio
import keyword
import sys
from pathlib import Path

from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.widgets.basic import ask_text, confirm

_TITLE = "New module"


def _objection(folder: Path, name: str) -> str:
    """Returns why a program in `folder` could not import a new module of this name, or "" if it could."""
    parts = name.split(".")
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return "Python cannot import that name. Use letters, digits and _, and begin with a letter."
    if parts[0] == "inferlet" or parts[0] in sys.stdlib_module_names:
        return f"The name {parts[0]} is taken by {'the SDK' if parts[0] == 'inferlet' else 'the standard library'}."
    for count in range(1, len(parts) + 1):
        if folder.joinpath(*parts[:count]).with_suffix(".py").exists():
            return f"{'/'.join(parts[:count])}.py is there already."
    return f"The package {name} is there already." if folder.joinpath(*parts, "__init__.py").exists() else ""


def _create(folder: Path, name: str) -> Path:
    """Each part of a dotted name before the last becomes a package."""
    *packages, last = name.split(".")
    for package in packages:
        if not (folder := folder / package).is_dir():
            folder.mkdir()
            (folder / "__init__.py").touch()
    (path := folder / f"{last}.py").touch(exist_ok=False)
    return path


async def new_module(editors: Editors, tab: Tab) -> None:
    if not tab.path or tab.example:
        what = f"a copy of {tab.name}" if tab.example else "this program"
        why = f"A module lies beside the program that imports it. Save {what} in a folder of your own first."
        if not (await confirm(editors, _TITLE, why, "Save…", harmless=True) and await editors.save_as(tab)):
            return
    assert tab.path
    folder, name, objection = tab.path.parent, "", ""
    while True:
        label = f"{objection}\n\nName of the module, as the program will import it:".lstrip()
        if not (typed := await ask_text(editors, f"{_TITLE} beside {tab.name}", label, name)):
            return
        name = typed.removesuffix(".py").replace("/", ".")
        try:
            if not (objection := await asyncio.to_thread(_objection, folder, name)):
                path = await asyncio.to_thread(_create, folder, name)
                break
        except OSError as error:
            objection = f"The file cannot be made: {error.strerror}."
    editors.activateWindow()
    await editors.open(path)
