"""Keeps llama.cpp's converter from running a repository's code and from opening pickles. It asks for both."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.protocol.errors import EngineError

_DATA = (".json", ".jinja", ".txt", ".model", ".md", ".safetensors")


def distrust_repositories() -> None:
    """From now on, transformers uses only its own classes, whatever its caller allows."""
    from transformers import AutoConfig, AutoTokenizer

    def distrusting(load: Callable[..., Any]) -> Any:
        refusal = {"trust_remote_code": False, "local_files_only": True}
        return staticmethod(lambda *arguments, **options: load(*arguments, **options | refusal))

    for loader in (AutoConfig, AutoTokenizer):
        loader.from_pretrained = distrusting(loader.from_pretrained)  # type: ignore[method-assign]


def open_only_data(folder: Path) -> None:
    """From now on, no Python code in this process can open the folder's programs or pickles."""
    folder = folder.absolute()
    # A model may have been saved at the top of a project, above the libraries and the cache that we use.
    libraries = [path for each in sys.path if folder in (path := Path(each).absolute()).parents]

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        path = Path(os.fsdecode(arguments[0])).absolute()
        inside = folder in path.parents and not any(library in path.parents for library in libraries)
        if inside and path.suffix not in _DATA and path.is_file():
            raise EngineError(
                f"Cannot convert this model without {path}. A repository's code and pickles are never "
                "opened. Use a GGUF file of this model."
            )

    sys.addaudithook(check)
