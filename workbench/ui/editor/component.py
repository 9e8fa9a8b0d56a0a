"""Writes the outline that the editor shows for a WebAssembly component, which has no source."""

import textwrap

from engine.protocol.values import ComponentInfo


def _comment(text: str) -> str:
    return textwrap.fill(text, 68, initial_indent="# ", subsequent_indent="# ")


def outline(size: int, found: ComponentInfo | str | None) -> str:
    """`found` is what the engine made of it, or why it refused; None while that is not known."""
    what = f"A WebAssembly component of {size / 1e6:,.1f} MB"
    if found is None:
        return _comment(f"{what}. The engine is reading it.")
    if isinstance(found, str):
        return _comment(found)
    names = [name for name in found.imports if not name.startswith("wasi:")]
    return "\n".join(
        [
            _comment(f"{what}, for Pie {found.world}."),
            _comment("Give its arguments under Launch, and press Run. Each run reads the file again."),
            "",
            *(f"import {name}" for name in names),
            "",
            _comment(f"It also imports {len(found.imports) - len(names)} WASI interfaces."),
        ]
    )
