"""What programs may rely on. `public.txt` lists it; all other names are private."""

import ast
import hashlib
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

import workbench
from engine.protocol import events
from workbench.cli import main as cli

ROOT = Path(__file__).parents[1]


def called(owner, function):
    """A line for the function and for each parameter, with its place if it can be given by position."""
    name = f"{owner}.{function.name}".removesuffix(".__init__")
    placed = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    yield name
    yield from (
        f"{name}({at}: {arg})" for at, arg in enumerate(a for a in placed if a not in ("self", "cls"))
    )
    yield from (f"{name}({each.arg}=)" for each in function.args.kwonlyargs)


def defined(owner, nodes, wanted):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and wanted(node.name):
            is_setter = any(ast.unparse(each).endswith(".setter") for each in node.decorator_list)
            yield from () if is_setter else called(owner, node)
        elif isinstance(node, ast.ClassDef) and wanted(node.name):
            yield from defined(
                f"{owner}.{node.name}", node.body, lambda name: name[0] != "_" or name == "__init__"
            )
        elif isinstance(node, ast.AnnAssign) and wanted(ast.unparse(node.target)):
            yield f"{owner}.{ast.unparse(node.target)}"


def package(name, folder, names):
    yield from (f"{name}.{each}" for each in names)
    for file in folder.glob("*.py"):
        yield from defined(name, ast.parse(file.read_text("utf-8")).body, names.__contains__)


def flags(capsys, *command):
    with mock.patch.object(sys, "argv", ["pie-workbench", *command, "--help"]), pytest.raises(SystemExit):
        cli.main()
    text = capsys.readouterr().out
    words = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M) + re.findall(r"^    ([a-z][\w-]+)", text, re.M)
    return [" ".join(["pie-workbench", *command, word]) for word in words]


def fields(kind):
    tag = kind.__struct_config__.tag
    return [f"event {tag}", *(f"event {tag}.{name}" for name in inspect.get_annotations(kind))]


def wit(file):
    """Pie's interfaces are not ours to change at all."""
    words = re.sub(r"//.*", "", file.read_text("utf-8")).split()
    return (
        f"wit {file.relative_to(ROOT).as_posix()} {hashlib.sha256(''.join(words).encode()).hexdigest()[:12]}"
    )


def test_nothing_public_has_gone_and_nothing_has_become_public_unlisted(capsys):
    sdk = ROOT / "inferlets" / "sdk" / "inferlet"
    found = {
        *package(
            "inferlet", sdk, ast.literal_eval(ast.parse((sdk / "__init__.py").read_bytes()).body[-1].value)
        ),
        *package("workbench", ROOT / "workbench" / "scripting", workbench.__all__),
        *(line for command in ([], *([name] for name in cli._COMMANDS)) for line in flags(capsys, *command)),
        *(line for kind in events.Event.__subclasses__() for line in fields(kind)),
        *map(wit, (ROOT / "engine" / "api" / "wit").glob("pie-*/**/*.wit")),
    }
    listed = set(Path(__file__).with_name("public.txt").read_text("utf-8").splitlines())
    inherited = {line.replace("inferlet.Array.", "inferlet.Vector.") for line in found}
    assert sorted(listed - found - inherited) == [], "programs may rely on these"
    assert sorted(found - listed) == [], "add these to public.txt, or make them private"
