"""The fields for one model's settings."""

from collections.abc import Collection
from typing import cast, get_args

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QGridLayout, QWidget

from engine.protocol.values import MAX_GPU_LAYERS, MAX_KV_TOKENS, MAX_THREADS, KvType, LoraFile, ModelOptions
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import choices, plain_label, spinner


class OptionsForm(QWidget):
    edited = Signal()

    def __init__(self, fixed: Collection[str]) -> None:
        """`fixed` names the options that the command line has set."""
        super().__init__()
        pool_help = (
            "Tokens that the KV pool holds, for all runs together. 0 chooses by the model and the memory"
        )
        self.kv_tokens = spinner(pool_help, 0, MAX_KV_TOKENS, 0, 1024, zero="automatic")
        self.kv_type = choices("Precision of the KV pool", get_args(KvType), self.edited.emit)
        layers_help = "Layers on the GPU, if there is one. A number that does not fit is refused"
        self.gpu_layers = spinner(layers_help, -1, MAX_GPU_LAYERS, -1, zero="as many as fit")
        self.threads = spinner("CPU threads", 0, MAX_THREADS, 0, zero="one per core")
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setVerticalSpacing(GAP // 2)
        fields = (
            ("kv_tokens", "Pool size, tokens", self.kv_tokens),
            ("kv_type", "KV type", self.kv_type),
            ("gpu_layers", "GPU layers", self.gpu_layers),
            ("threads", "Threads", self.threads),
        )
        for index, (name, title, field) in enumerate(fields):
            if name in fixed:
                title = f"--{name.replace('_', '-')}"
                field.setEnabled(False)
                field.setToolTip(f"{title} sets this for every model, until the window closes")
            grid.addWidget(plain_label(title, "muted"), 0, index)
            grid.addWidget(field, 1, index)
            grid.setColumnStretch(index, 1)
        for box in (self.kv_tokens, self.gpu_layers, self.threads):
            box.valueChanged.connect(lambda _: self.edited.emit())

    def show_options(self, options: ModelOptions) -> None:
        self.blockSignals(True)
        self.kv_tokens.setValue(options.kv_tokens or 0)
        self.kv_type.setCurrentText(options.kv_type)
        self.gpu_layers.setValue(-1 if options.gpu_layers is None else options.gpu_layers)
        self.threads.setValue(options.threads or 0)
        self.blockSignals(False)

    def options(self, chat_template: str | None, loras: tuple[LoraFile, ...]) -> ModelOptions:
        layers = int(self.gpu_layers.value())
        return ModelOptions(
            int(self.kv_tokens.value()) or None,
            cast(KvType, self.kv_type.currentText()),
            int(self.threads.value()) or None,
            None if layers < 0 else layers,
            chat_template,
            loras,
        )
