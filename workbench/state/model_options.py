"""The options that a model is loaded with: the command line's, or else its own settings, or else the defaults."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import asdict, replace

from engine.protocol.values import ModelOptions
from workbench.state.settings import ModelSettings, Settings

_DEFAULTS = asdict(ModelOptions())


def model_key(source: str) -> str:
    """The same for the usual spellings of one model."""
    source = source.removesuffix(":Q8_0")
    is_path = source.startswith(".") or source.lower().endswith(".gguf")
    return str(Path(source).absolute()) if is_path else source


class OptionsByModel:
    def __init__(self, settings: Settings, flags: ModelOptions, given: Collection[str]) -> None:
        """`given` names the flags that count even where they repeat a default."""
        self._saved = settings.model_settings
        self.fixed = {
            name: value for name, value in asdict(flags).items() if name in given or value != _DEFAULTS[name]
        }

    def of(self, source: str) -> ModelOptions:
        saved = asdict(self._saved.get(model_key(source), ModelSettings()))
        return ModelOptions(
            **{name: value for name, value in saved.items() if value is not None} | self.fixed
        )

    def keep(self, source: str, options: ModelOptions) -> None:
        """What the command line has fixed is not kept."""
        key = model_key(source)
        changes = {
            name: None if value == _DEFAULTS[name] else value
            for name, value in asdict(options).items()
            if name not in self.fixed and name in ModelSettings.__struct_fields__
        }
        self._saved[key] = replace(self._saved.get(key, ModelSettings()), **changes)
        if self._saved[key] == ModelSettings():
            del self._saved[key]
