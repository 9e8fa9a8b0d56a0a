"""The process in which llama.cpp's converter runs. It needs its own, for it brings its own `gguf` package.

The arguments are the converter's folder, the model's folder and the model's name. A target and a quantization
follow. Without them, the job only checks the model's small files.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from engine.jobs import Report, job_main
from engine.models.architectures import REFUSED, SERVED
from engine.models.file_checks import check_space
from engine.models.llama_converter import guards
from engine.protocol.errors import EngineError

_FILE_TYPES = {"Q8_0": "MOSTLY_Q8_0", "F16": "MOSTLY_F16", "F32": "ALL_F32"}


class Converter:
    """Creating one changes this process for good. Nothing may have imported `gguf` before."""

    def __init__(self, source: Path) -> None:
        os.environ["HF_HUB_OFFLINE"] = "1"
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        # These two import `gguf`, so they must wait for the path.
        from engine.models import saved_model
        from engine.models.llama_converter import corrections

        self._saved, self._corrections = saved_model, corrections
        guards.distrust_repositories()
        self._conversion = import_module("conversion")
        base, load = self._conversion.ModelBase, self._conversion.ModelBase.load_hparams
        # Its guesses are for speech models and classifiers. They open pickles and fetch other repositories.
        base.load_hparams = staticmethod(
            lambda folder, *_, **__: corrections.corrected_config(load(folder, False, guess=False))
        )

    def check(self, folder: Path, name: str) -> None:
        """Raises EngineError if the small files show that the conversion would fail."""
        with self._explained(name):
            kind = self._class_for(folder, name)
            try:
                with mock.patch.object(self._conversion.ModelBase, "index_local_tensors", return_value={}):
                    self._model(kind, folder, name, "F32").set_vocab()
            except EngineError:
                raise
            except Exception:  # Some families need their weights even for this.
                return

    def convert(self, folder: Path, target: Path, name: str, quantization: str, report: Report) -> None:
        with self._explained(name), import_module("torch").inference_mode():
            kind = self._class_for(folder, name)
            parts = [path.name for path in self._saved.weight_files(folder)]
            with mock.patch.object(self._conversion.ModelBase, "get_model_part_names", return_value=parts):
                model = self._model(kind, folder, name, quantization)
            self._corrections.correct_tensors(model)
            model.prepare_tensors()  # This only plans. Each tensor is read as it is written.
            model.prepare_metadata(vocab_only=False)
            self._corrections.correct_settings(model)
            _write(model.gguf_writer, target, f"Converting {name}", report)

    def _class_for(self, folder: Path, name: str) -> Any:
        guards.open_only_data(folder)
        conversion = self._conversion
        config = conversion.ModelBase.load_hparams(folder)
        architecture = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
        if architecture not in conversion.TEXT_MODEL_MAP:
            problem = f"its architecture is {architecture!r}, which this release's llama.cpp does not know"
            raise EngineError(f"Cannot convert {name}: {problem}.")
        kind = conversion.get_model_class(architecture)
        if (target := import_module("gguf").MODEL_ARCH_NAMES[kind.model_arch]) not in SERVED:
            problem = REFUSED.get(target, f"of the architecture {target!r}")
            raise EngineError(f"{name} is {problem}. It would not load, so it was not converted.")
        kind.no_mtp = kind.supports_mtp_export  # We use no draft head, and transformers does not save one.
        return kind

    def _model(self, kind: Any, folder: Path, name: str, quantization: str) -> Any:
        options = {"model_name": name}
        if issubclass(kind, import_module("conversion.mamba").Mamba2Model):  # It would read the file itself.
            options["hparams"] = self._conversion.ModelBase.load_hparams(folder)
        file_type = import_module("gguf").LlamaFileType[_FILE_TYPES[quantization]]
        model = kind(folder, file_type, Path("unused.gguf"), **options)
        model = getattr(model, "impl", model)  # Mistral 3's class only chooses another.
        self._corrections.correct_vocabulary(model, name)
        return model

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except (EngineError, OSError):
            raise
        except Exception as error:
            problem = f"llama.cpp's converter failed ({type(error).__name__}: {str(error)[:300]})"
            raise self._saved.cannot_convert(name, problem) from error


def _write(writer: Any, target: Path, label: str, report: Report) -> None:
    total, done = sum(tensor.nbytes for tensor in writer.tensors[0].values()), 0
    check_space(target.parent, total, label, "PIE_WORKBENCH_HOME")

    def advance(count: int) -> None:
        nonlocal done
        done += count
        report(label, done, total)

    writer.write_header_to_file(path=target)
    writer.write_kv_data_to_file()
    with mock.patch("tqdm.tqdm", return_value=mock.Mock(update=advance)):  # It tells only its own bar.
        writer.write_tensors_to_file(progress=True)
    writer.close()


def _main(report: Report) -> str:
    source, folder, name, *output = sys.argv[1:]
    converter = Converter(Path(source))
    if output:
        converter.convert(Path(folder), Path(output[0]), name, output[1], report)
    else:
        converter.check(Path(folder), name)
    return ""


if __name__ == "__main__":
    job_main(_main)
