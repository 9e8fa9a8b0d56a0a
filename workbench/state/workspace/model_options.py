"""Chooses a model's load options. Flags override the model's saved settings, which override defaults."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from engine.protocol.hub_names import spelled_name, usual_name
from engine.protocol.values import LoraFile, ModelOptions, StoredModel
from workbench.state.workspace.settings import ModelSettings, Settings

_DEFAULTS = asdict(ModelOptions())


def model_key(source: str) -> str:
    """Returns a key that is the same for the usual spellings of one model."""
    source = usual_name(source).removesuffix(":Q8_0")
    is_path = source.startswith(".") or (source.lower().endswith(".gguf") and not spelled_name(source))
    return str(Path(source).absolute()) if is_path else source


def is_named(model: StoredModel, source: str) -> bool:
    names = model.source, *model.aliases
    return model_key(source) == model_key(model.source) or spelled_name(source) in names


def free_name(name: str, taken: Collection[str]) -> str:
    names = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 2))]
    return next(each for each in names if each not in taken)


def with_lora(loras: tuple[LoraFile, ...], path: str, remote: bool = False) -> tuple[LoraFile, ...]:
    """Adds a LoRA file under a unique name, unless it is listed. A `remote` path stays as it was typed."""
    new = replace(LoraFile.at(path.lstrip("~")), path=path) if remote else LoraFile.at(path)
    if any(lora.path == new.path for lora in loras):
        return loras
    return (*loras, replace(new, name=free_name(new.name, [lora.name for lora in loras])))


class OptionsByModel:
    def __init__(self, settings: Settings, flags: ModelOptions, given: Collection[str]) -> None:
        """`given` names the flags that count even where they repeat a default."""
        self._saved = settings.model_settings
        self._overruled: dict[str, dict[str, Any]] = {}  # For each model, these values override the flags.
        self._given: dict[str, tuple[LoraFile, ...]] = {}
        self.fixed = {
            name: value for name, value in asdict(flags).items() if name in given or value != _DEFAULTS[name]
        }

    def of(self, source: str) -> ModelOptions:
        key = model_key(source)
        saved = asdict(self._saved.get(key, ModelSettings()))
        chosen = {name: value for name, value in saved.items() if value is not None}
        chosen["loras"] = tuple(dict.fromkeys([*self._given.get(key, ()), *chosen.get("loras", ())]))
        return ModelOptions(**chosen | self.fixed | self._overruled.get(key, {}))

    def give_loras(self, source: str, loras: tuple[LoraFile, ...]) -> None:
        """Sets the command line's LoRA files. They precede the model's saved ones, and are not saved."""
        self._given[model_key(source)] = loras

    def accept(self, source: str, refused: ModelOptions, offered: ModelOptions) -> None:
        """Saves the options that an offer changes. One that overrides a flag lasts only for this window."""
        changes = {name: value for name, value in asdict(offered).items() if value != getattr(refused, name)}
        self.keep(source, replace(self.of(source), **changes))
        overruled = self._overruled.setdefault(model_key(source), {})
        overruled.update({name: value for name, value in changes.items() if name in self.fixed})

    def keep(self, source: str, options: ModelOptions) -> None:
        """Saves a model's options, except for those that the command line has fixed."""
        key = model_key(source)
        given = self._given.get(key, ())
        options = replace(options, loras=tuple(lora for lora in options.loras if lora not in given))
        changes = {
            name: None if value == _DEFAULTS[name] else value
            for name, value in asdict(options).items()
            if name not in self.fixed and name in ModelSettings.__struct_fields__
        }
        self._saved[key] = replace(self._saved.get(key, ModelSettings()), **changes)
        if self._saved[key] == ModelSettings():
            del self._saved[key]
