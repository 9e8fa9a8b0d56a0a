"""Shows the facts in a model's header, with its memory estimate and what it cannot do."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFormLayout, QWidget

from engine.protocol.features import Feature, spelled_lacks
from engine.protocol.values import ModelFacts, spelled_size
from workbench.state.spelling import counted
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import plain_label

_FACTS = ("Architecture", "Size", "Quantization", "Trained context", "Memory", "It cannot")


def _spelled(facts: ModelFacts, lacks: tuple[Feature, ...]) -> list[str]:
    parts = {
        "weights": facts.size,
        f"a full pool of {counted(facts.pool_tokens, 'token')}": facts.pool,
        counted(facts.states, "recurrent state"): facts.state_memory,
        "work": facts.working,
        "libraries": facts.libraries,
    }
    shares = ", ".join(f"{spelled_size(size)} for {name}" for name, size in parts.items() if size)
    return [
        f"{facts.architecture}, {counted(facts.layers, 'layer')}" + ", hybrid" * bool(facts.states),
        spelled_size(facts.size),
        facts.quantization or "not stated",
        f"{facts.trained_context:,} tokens" if facts.trained_context else "not stated",
        f"up to {spelled_size(facts.memory)} ({shares})",
        "\n".join(f"• {words}" for words in spelled_lacks(lacks)),
    ]


class Sheet(QWidget):
    def __init__(self, *left_out: str) -> None:
        super().__init__()
        self.values = {name: plain_label(wrap=True) for name in _FACTS}
        self._left_out = left_out
        self._rows = rows = QFormLayout(self)
        rows.setContentsMargins(0, 0, 0, 0)
        rows.setVerticalSpacing(GAP)
        rows.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        for name, value in self.values.items():
            title = plain_label(name, "muted")
            for label in (title, value):
                label.setAlignment(Qt.AlignmentFlag.AlignTop)
            rows.addRow(title, value)

    def show_facts(self, facts: ModelFacts | None, lacks: tuple[Feature, ...] = ()) -> None:
        """`lacks` is what loading the model has shown, which may be more than its header does."""
        self.setVisible(facts is not None)
        if facts:
            texts = _spelled(facts, lacks or facts.lacks)
            for (name, label), text in zip(self.values.items(), texts, strict=True):
                label.setText(text)
                self._rows.setRowVisible(label, bool(text) and name not in self._left_out)
