"""Pie's two worlds. A ValueError or Exhausted ends the calling run, with the call's name and the reason."""

from importlib import resources
from pathlib import Path

from engine.api.pie import adapters, common, forward, messages, old, runtime, tokenizer
from engine.sandbox.signatures import read_signatures

WIT = Path(str(resources.files("engine") / "api" / "wit"))

INTERFACES = [
    common.interface,
    runtime.interface,
    runtime.store,
    forward.interface,
    tokenizer.interface,
    messages.interface,
    *adapters.INTERFACES,
    *old.INTERFACES,
]

SIGNATURES = read_signatures(file.read_text("utf-8") for file in sorted(WIT.glob("pie-*/**/*.wit")))
for _interface in INTERFACES:
    _interface.signatures = SIGNATURES[_interface.name]
