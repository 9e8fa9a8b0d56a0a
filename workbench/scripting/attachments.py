"""Hands a run the data frames, arrays and large lists among its parameters, as temporary files."""

import io
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from engine.protocol.errors import EngineError
from engine.protocol.values import Parameter
from workbench.client.arguments import DATA_KINDS
from workbench.client.plain_values import is_frame, plain

_LONGEST_WORD = 2000  # Shorter JSON goes among the arguments, where a recording keeps it.


class Attachments:
    def __init__(self) -> None:
        self.folders: dict[str, Path] = {}  # The key is a file's word, which is a path within the folder.
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def attach(self, parameter: Parameter, value: Any) -> Any:
        """Returns what `typed` can take: a small value as it is, or else the name of its new file."""
        if parameter.kind not in DATA_KINDS or _is_word(value):
            return value
        try:
            if not parameter.many:
                return self._item(parameter, value)
            if isinstance(value, Mapping) or is_frame(value) or not isinstance(value, Iterable):
                raise ValueError(f"it must be a list, not a {type(value).__name__}")
            return [each if _is_word(each) else self._item(parameter, each) for each in value]
        except (ValueError, TypeError, OSError) as error:
            raise EngineError(f"{parameter.name} cannot be passed: {str(error).rstrip('.')}.") from None

    def _item(self, parameter: Parameter, value: Any) -> Any:
        name, kind = parameter.name, parameter.kind
        if kind == "array" or (kind == "file" and is_numeric(value)):
            return self._add(name, ".npy", _npy(value))
        if kind == "file" and isinstance(value, bytes):
            return self._add(name, ".bin", value)
        if kind == "file" and isinstance(value, Mapping) and value and all(map(is_numeric, value.values())):
            from safetensors.numpy import save

            return self._add(name, ".safetensors", save({key: _numpy(each) for key, each in value.items()}))
        data = _shaped(value, parameter.shape)
        if not isinstance(data, list | dict):
            return value  # `typed` says what is wanted.
        text = json.dumps(data, ensure_ascii=False).encode(errors="backslashreplace")
        return data if kind == "json" and len(text) <= _LONGEST_WORD else self._add(name, ".json", text)

    def _add(self, name: str, suffix: str, data: bytes) -> str:
        """The word follows from the content, so that a sweep can be resumed."""
        word = f"{blake3(data).hexdigest(6)}/{name}{suffix}"
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix="pie-workbench-", ignore_cleanup_errors=True
        )
        self.folders[word] = folder = Path(self._folder.name)
        (folder / word).parent.mkdir(exist_ok=True)
        (folder / word).write_bytes(data)
        return word


def _is_word(value: Any) -> bool:
    return value is None or isinstance(value, str | os.PathLike)


def _shaped(value: Any, shape: str) -> Any:
    """A data frame gives rows of lists, or a dict of columns, where the annotation asks for that."""
    if shape.startswith("dict") and not is_frame(value) and hasattr(type(value), "to_dict"):
        value = value.to_dict()
    data = plain(value)
    if is_frame(value) and shape.startswith(("list[list", "list[tuple")):
        return [list(row.values()) for row in data]
    if is_frame(value) and shape.startswith("dict"):
        return {name: [row[name] for row in data] for name in (data[0] if data else map(str, value.columns))}
    return data


def is_numeric(value: Any) -> bool:
    """Whether it is an array or a tensor of numbers."""
    if not (hasattr(type(value), "dtype") and getattr(value, "ndim", 0) > 0):
        return False
    return getattr(value.dtype, "kind", "f") in "biuf"


def _numpy(value: Any) -> Any:
    import numpy as np  # A script that passes no array starts sooner without it.

    if hasattr(type(value), "requires_grad"):  # It is a torch tensor, and NumPy lacks some of its types.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("its rows differ in length") from None
    if array.dtype == object:  # A frame has columns of several types, or missing values.
        cells = plain(array.ravel())
        if any(isinstance(each, str | list | dict) for each in cells):
            raise ValueError("an array holds only real numbers or truths, one in each cell")
        array = np.array([np.nan if each is None else each for each in cells]).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        raise ValueError("an array holds only real numbers or truths")
    return np.asarray(array, order="C")


def _npy(value: Any) -> bytes:
    import numpy as np

    np.save(file := io.BytesIO(), _numpy(value), allow_pickle=False)
    return file.getvalue()
